"""The public Python API, which the `kgcover` package exports: functions and result types."""

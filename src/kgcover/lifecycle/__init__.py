"""The gate, the history and the retention of releases."""

"""The kgcover command-line interface."""

"""Entry point for `python -m kgcover`."""

from kgcover.cli.main import main

if __name__ == "__main__":
    main()

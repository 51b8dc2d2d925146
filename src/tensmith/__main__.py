"""Lets `python -m tensmith` stand in for the `tensmith` command."""

from tensmith.cli import main

if __name__ == "__main__":
    main(prog_name="tensmith")

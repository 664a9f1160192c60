"""The `jaxtrust` command: argument parsing and printing only."""

from jaxtrust.cli._main import main

__all__ = ["main"]

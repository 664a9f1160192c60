"""The `jaxtrust` command: argument parsing and printing only."""

from jaxtrust.cli._app import main

__all__ = ["main"]

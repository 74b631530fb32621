"""The command line: the only code that exits or handles signals."""

from detector.cli.commands import main

__all__ = ["main"]

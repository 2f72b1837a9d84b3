"""The `npujax` command."""

from npujax.cli.commands import main

__all__ = ["main"]

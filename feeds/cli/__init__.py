"""The `feeds` command."""

from feeds.cli.app import main

__all__ = ["main"]

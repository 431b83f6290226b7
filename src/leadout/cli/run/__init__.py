"""`leadout run`: answers one prompt."""

from leadout.cli.run.command import run

__all__ = ["run"]

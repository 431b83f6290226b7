"""`leadout batch`: answers every row of a prompt file, and resumes after a kill."""

from leadout.cli.batch.command import batch

__all__ = ["batch"]

"""`leadout chat`: holds a conversation, on a terminal or from a pipe."""

from leadout.cli.chat.command import chat

__all__ = ["chat"]

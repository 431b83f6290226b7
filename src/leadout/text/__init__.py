"""Text to tokens and back: the tokenizer, chat templates and the streaming detokenizer."""

from leadout.text.stream import TextStream
from leadout.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]

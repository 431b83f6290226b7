"""Finds earlier occurrences of a text's last tokens, at the speed of Python's string search."""

from array import array
from collections.abc import Sequence

from leadout.speculation.drafters.protocol import Draft

LONGEST_MATCH = 64  # a longer one says no more about the next token


def as_text(tokens: Sequence[int]) -> str:
    """One character per token."""
    return array("I", tokens).tobytes().decode("utf-32-le", "surrogatepass")


def longest_suffix(text: str, within: str) -> str:
    """The longest end of `text` that occurs in `within`."""
    found, too_long = 0, min(len(text), LONGEST_MATCH) + 1
    while too_long - found > 1:
        length = min(2 * found + 1, (found + too_long) // 2)  # most matches are short
        if text[-length:] in within:
            found = length
        else:
            too_long = length
    return text[len(text) - found :]


def continuation(guesses: str, matched: float) -> Draft:
    """A chain of `guesses`. Each that holds makes the match one longer, and the next surer."""
    lengths = (matched + offset for offset in range(len(guesses)))
    return Draft([ord(guess) for guess in guesses], [length / (length + 3) for length in lengths])

"""Drafts by continuing an earlier occurrence of a text's last tokens."""

from collections.abc import Sequence

from leadout.cache.tokens import Ids
from leadout.kernels import _drafting
from leadout.speculation.drafters.protocol import Draft


def longest_match(text: Sequence[int], within: Ids, start: int | None = None) -> tuple[int, int]:
    """The end and the length of the longest suffix of `text` that occurs in `within`. Of several
    occurrences it takes the first that ends at `start` or later, or else the last."""
    suffix = text[-_drafting.LONGEST_MATCH :]
    return _drafting.longest_match(suffix, within, len(within) if start is None else start)


def continuation(tokens: Sequence[int], matched: float) -> Draft:
    """A chain of `tokens`. Each that is accepted makes the match one longer, and the next surer."""
    lengths = (matched + offset for offset in range(len(tokens)))
    return Draft(tokens, [length / (length + 3) for length in lengths])

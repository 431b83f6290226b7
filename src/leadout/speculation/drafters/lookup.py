"""Drafts by continuing an earlier occurrence of the text's last tokens."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from leadout.cache.tokens import Ids, Tokens
from leadout.kernels import _drafting
from leadout.kernels._drafting import LONGEST_MATCH, LookupIndex
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query

# For HistoryDrafter.
KEPT_TOKENS = 1 << 16  # a search of this many takes well under a millisecond
END = -1  # between two answers
SHORTEST_MATCH = 2  # in so much text, any single token has been seen


class LookupDrafter(DeclaredDrafter):
    """Searches the prompt and the answer. A query gets the longest match as one chain. In a tree,
    every match votes for the token after it."""

    def in_tree(self, state: dict[str, Any], source: Sequence[int]) -> LookupIndex:
        if "index" not in state:
            state["index"] = LookupIndex(source)
        index: LookupIndex = state["index"]
        return index

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        return [self._continue(query) for query in queries]

    def _continue(self, query: Query) -> Draft:
        text = Tokens.of(query.tokens).array()
        if query.source:
            text = np.append(np.array(query.source, np.int32), text)
        end, length = longest_match(text[-LONGEST_MATCH:].tolist(), text[:-1])
        if not length:
            return Draft()
        following = text[end : end + query.limit].tolist()
        # A match that runs into the end of the text is a repeating pattern.
        following *= query.limit // len(following) + 1
        return continuation(following[: query.limit], length)


def longest_match(text: Sequence[int], within: Ids, start: int | None = None) -> tuple[int, int]:
    """The end and the length of the longest suffix of `text` that occurs in `within`. Of several
    occurrences it takes the first that ends at `start` or later, or else the last."""
    suffix = text[-LONGEST_MATCH:]
    return _drafting.longest_match(suffix, within, len(within) if start is None else start)


def continuation(tokens: Sequence[int], matched: float) -> Draft:
    """A chain of `tokens`. Each extends the match, so the next gets a higher confidence."""
    lengths = (matched + offset for offset in range(len(tokens)))
    return Draft(tokens, [length / (length + 3) for length in lengths])


class HistoryDrafter(DeclaredDrafter):
    """Searches the answers to earlier requests, where clients may share their texts."""

    def __init__(self) -> None:
        self._answers = np.empty(0, np.int32)

    def remember(self, answer: Sequence[int]) -> None:
        self._answers = np.append(self._answers, np.array([*answer, END], np.int32))[-KEPT_TOKENS:]

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        return [self._continue(query) for query in queries]

    def _continue(self, query: Query) -> Draft:
        end, length = longest_match(query.tokens, self._answers)
        if length < SHORTEST_MATCH:
            return Draft()
        following = self._answers[end : end + query.limit].tolist()
        return continuation([*takewhile(lambda token: token != END, following)], length)

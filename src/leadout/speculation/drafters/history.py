"""Lookup in the answers to earlier requests, for operators whose clients may share their texts."""

from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from leadout.speculation.drafters.matching import continuation, longest_match
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query

KEPT_TOKENS = 1 << 16  # a search of this many takes well under a millisecond
END = -1  # between two answers
SHORTEST_MATCH = 2  # in so much text, any single token has been seen


class HistoryDrafter(DeclaredDrafter):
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

"""Lookup in the answers to earlier requests, for operators whose clients may share their texts."""

from collections.abc import Sequence

from leadout.speculation.drafters.matching import (
    LONGEST_MATCH,
    as_text,
    continuation,
    longest_suffix,
)
from leadout.speculation.drafters.protocol import Draft, Query

KEPT_TOKENS = 1 << 16  # a search of this many takes well under a millisecond
END = chr(0x10FFFF)  # between two answers; no vocabulary reaches it
SHORTEST_MATCH = 2  # in so much text, any single token has been seen


class HistoryDrafter:
    def __init__(self) -> None:
        self._answers = ""

    def remember(self, answer: Sequence[int]) -> None:
        self._answers = (self._answers + as_text(answer) + END)[-KEPT_TOKENS:]

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        return [self._continue(query) for query in queries]

    def _continue(self, query: Query) -> Draft:
        match = longest_suffix(as_text(query.tokens[-LONGEST_MATCH:]), self._answers)
        if len(match) < SHORTEST_MATCH:
            return Draft()
        start = self._answers.rindex(match) + len(match)
        following = self._answers[start : start + query.limit].partition(END)[0]
        return continuation(following, len(match))

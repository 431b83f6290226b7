"""Drafts from the caller's prediction of the answer, and finds its place again after an edit."""

from collections.abc import Sequence

import numpy as np

from leadout.kernels._drafting import LONGEST_MATCH
from leadout.speculation.drafters.lookup import continuation, longest_match
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query

ANCHOR_LENGTH = 4  # a match this long is unlikely to be chance
# Added to a match's length, since callers expect their prediction to hold.
HEAD_START = 2


class PredictionDrafter(DeclaredDrafter):
    """Serves one sequence."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self._prediction = np.array(prediction, np.int32)
        self._anchor = 0  # where the answer last agreed with the prediction

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        return [self._continue(query) for query in queries]

    def _continue(self, query: Query) -> Draft:
        answer = query.tokens[max(query.prompt_length, len(query.tokens) - LONGEST_MATCH) :]
        # Edits move forward, so a match after the anchor is preferred to one before it.
        end, length = longest_match(answer, self._prediction[:-1], self._anchor)
        if not length:  # the start, or an insertion
            return self._from(self._anchor, query, 0.5 if answer else HEAD_START)
        is_ahead = end >= self._anchor
        if length >= ANCHOR_LENGTH and not query.drafted:
            self._anchor = end
        in_place = is_ahead and end - self._anchor <= query.limit
        return self._from(end, query, length + HEAD_START * in_place)

    def _from(self, start: int, query: Query, matched: float) -> Draft:
        return continuation(self._prediction[start : start + query.limit].tolist(), matched)

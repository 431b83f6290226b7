"""Drafts from the caller's guess at the answer, and finds its place again after a difference."""

from collections.abc import Sequence

from leadout.speculation.drafters.matching import as_text, continuation, longest_suffix
from leadout.speculation.drafters.protocol import Draft, Query

ANCHOR_LENGTH = 4  # a match this long is no accident
HEAD_START = 2  # callers expect their prediction to hold, so a match counts for this much more


class PredictionDrafter:
    """Serves one request."""

    def __init__(self, prediction: Sequence[int]) -> None:
        self._prediction = as_text(prediction)
        self._anchor = 0  # where the answer last agreed with the prediction

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        return [self._continue(query) for query in queries]

    def _continue(self, query: Query) -> Draft:
        answer, prediction = as_text(query.tokens[query.prompt_length :]), self._prediction
        match = longest_suffix(answer, prediction[:-1])
        if not match:  # the start, or an insertion
            guesses = prediction[self._anchor : self._anchor + query.limit]
            return continuation(guesses, 0.5 if answer else HEAD_START)
        # Edits move forward, so a match past the anchor comes before one behind it.
        start = prediction.find(match, max(0, self._anchor - len(match)), -1)
        end = (start if start >= 0 else prediction.rindex(match, 0, -1)) + len(match)
        if len(match) >= ANCHOR_LENGTH and not query.drafted:
            self._anchor = end
        in_place = start >= 0 and end - self._anchor <= query.limit
        return continuation(prediction[end : end + query.limit], len(match) + HEAD_START * in_place)

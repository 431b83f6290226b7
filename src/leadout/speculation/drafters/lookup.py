"""Continues the longest earlier match in the prompt and the answer."""

from collections.abc import Sequence

from leadout.speculation.drafters.matching import as_text, continuation, longest_suffix
from leadout.speculation.drafters.protocol import Draft, Query


class LookupDrafter:
    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        return [self._continue(query) for query in queries]

    def _continue(self, query: Query) -> Draft:
        text = as_text(query.source) + as_text(query.tokens)
        match = longest_suffix(text, text[:-1])
        if not match:
            return Draft()
        start = text.rindex(match, 0, -1) + len(match)
        following = text[start : start + query.limit]
        # A match that runs into the end of the text is a repeating pattern.
        following *= query.limit // len(following) + 1
        return continuation(following[: query.limit], len(match))

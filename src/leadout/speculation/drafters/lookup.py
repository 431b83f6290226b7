"""Continues the longest earlier match in the prompt and the answer."""

from collections.abc import Sequence

import numpy as np

from leadout.cache.tokens import Tokens
from leadout.speculation.drafters.matching import LONGEST_MATCH, continuation, longest_match
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query


class LookupDrafter(DeclaredDrafter):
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

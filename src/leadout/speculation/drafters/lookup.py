"""Continues the longest earlier match in the prompt and the answer."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leadout.cache.tokens import Tokens
from leadout.kernels._drafting import LONGEST_MATCH, LookupIndex
from leadout.speculation.drafters.matching import continuation, longest_match
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query


class LookupDrafter(DeclaredDrafter):
    """A query gets one chain. In a tree, every earlier match votes for the token after it."""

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

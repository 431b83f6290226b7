"""A random drafter is never right. This lets one do all its work, and then changes its drafts."""

import numpy as np

from leadout import Draft
from leadout.speculation.drafters.guesses import queue_of
from leadout.speculation.drafters.protocol import DeclaredDrafter, PendingDraft


class Steered(DeclaredDrafter):
    """At each position of `answer`, the right token gets the rank `rank_at(position)`, or is left
    out for None. Pending tokens are overwritten on the GPU, so the step still waits only once."""

    def __init__(self, drafter, rank_at, confidence=0.6):
        self._drafter, self._rank_at, self._confidence = drafter, rank_at, confidence
        self.answer = ()
        if drafter:
            for name in ("reads", "block", "queue_device", "cache_bytes", "missing", "prefill"):
                setattr(self, name, getattr(drafter, name))

    def propose(self, queries):
        drafts = self._drafter.propose(queries) if self._drafter else [None] * len(queries)
        return [*map(self._steered, queries, drafts)]

    def _steered(self, query, draft):
        start = len(query.tokens) - query.prompt_length
        if not isinstance(draft, PendingDraft):
            if start >= len(self.answer):
                return Draft()
            return Draft([self.answer[start] ^ (self._rank_at(start) != 0)], [self._confidence])
        for position, tokens in zip(range(start, len(self.answer)), draft.levels, strict=False):
            if (rank := self._rank_at(position)) is not None and rank < len(tokens):
                with self.queue_device.driver as driver:
                    address = queue_of(query).pending.address(tokens[rank])
                    driver.write(address, np.array([self.answer[position]], np.int32))
        return draft

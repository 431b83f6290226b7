"""The drafter for a head that drafts a block of tokens in one pass.

Its cache has a row for each committed token but the last, made from the target's hidden states at
that token. The pass gives logits for each depth, and a tree is grown from those, likeliest node
first.
"""

import copy
import heapq
from collections.abc import Sequence
from typing import Any, Protocol, Self

import numpy as np

from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.cache.paged import PagedCache
from leadout.cache.sequence_caches import DrafterCache
from leadout.cache.tokens import Path, Tokens
from leadout.kernels import Device, Floats, Rows
from leadout.logits import DeviceRow, SparseLogits
from leadout.model import Span
from leadout.speculation.drafters.guesses import pending_drafts, queue_of
from leadout.speculation.drafters.head import all_rows, target_states
from leadout.speculation.drafters.protocol import (
    DeclaredDrafter,
    Draft,
    Query,
    Reads,
    split_drafts,
)

SPARE_EXPANSIONS = 8  # nodes that get children, beyond those of one whole chain
# A node less likely than this gets no children, which could hardly pay for their rows.
LEAST_CONFIDENCE = 0.04
# A sampled draft cannot be dropped without bias, so a sampled chain stops at a higher confidence.
LEAST_DRAWN_CONFIDENCE = 0.15


class Block(Protocol):
    """One pass's predictions for the tokens after the committed text."""

    def logits(self, query: Query, depth: int, previous: int) -> tuple[SparseLogits, float]:
        """The logits after `depth` drafts and the token `previous`, and the head's own estimate of
        the acceptance rate there, which is 1 if it has none."""


class BlockHead(Protocol):
    drafts: int  # in a block
    cache_bytes_per_token: int

    def new_cache(self) -> PagedCache: ...

    def extend(self, spans: Sequence[Span], states: Floats) -> None:
        """Add cache rows from the target's hidden states, which are concatenated by layer."""

    def forward(self, caches: Sequence[PagedCache], queries: Sequence[Query]) -> Sequence[Block]:
        """A block after each query's committed text, whose last token its cache lacks."""

    def queue_rows(self, spans: Sequence[Span], states: Rows) -> None:
        """On a GPU, an `extend` that does not wait."""

    def queue(
        self, caches: Sequence[PagedCache], queries: Sequence[Query]
    ) -> Sequence[Sequence[DeviceRow]]:
        """Likewise for `forward`. A block is then its logits for each depth."""


class _BlockCache(DrafterCache):
    def __init__(self, head: BlockHead) -> None:
        self.cache, self.text = head.new_cache(), Tokens.of(())
        self.block: Block | None = None
        # Whether `block` scored the whole vocabulary, for a rule that reads q.
        self._needs_probs = False

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.cache, twin.block = self.cache.fork(), None
        return twin

    def missing(self, text: Tokens) -> int:
        return max(len(text) - 1 - min(len(self.cache), text.shared_length(self.text)), 0)

    def follow(self, text: Tokens, needs_probs: bool) -> None:
        if not text.equals(self.text) or needs_probs != self._needs_probs:
            self.cache.keep(len(text) - 1 - self.missing(text))
            self.text, self.block, self._needs_probs = text, None, needs_probs


class BlockDrafter(DeclaredDrafter):
    def __init__(
        self,
        head: BlockHead,
        layers: Sequence[int],
        columns: Sequence[int],
        queue_device: Device | None,
    ) -> None:
        """`columns` are the indices of `layers` among the target's tapped layers."""
        self._head, self._columns, self.queue_device = head, columns, queue_device
        self.reads, self.block = Reads(hidden_layers=layers), head.drafts

    def cache_bytes(self, tokens: int) -> int:
        return tokens * self._head.cache_bytes_per_token

    def missing(self, text: Tokens, state: dict[str, Any]) -> int:
        return int(state["head"].missing(text)) if "head" in state else len(text) - 1

    def prefill(self, query: Query) -> None:
        self._extend({self._cache(query): query})

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        caches = [self._cache(query) for query in queries]
        if queue_of(queries[0]):
            return self._queue(dict(zip(caches, queries, strict=True)), queries)
        due = {c: query for c, query in zip(caches, queries, strict=True) if c.block is None}
        while self._extend(due):
            pass
        if ready := {c: query for c, query in due.items() if not c.missing(c.text)}:
            blocks = self._head.forward([c.cache for c in ready], [*ready.values()])
            for cache, block in zip(ready, blocks, strict=True):
                cache.block = block
        return [
            self._tree(query, cache.block) if cache.block else Draft()
            for query, cache in zip(queries, caches, strict=True)
        ]

    def _queue(self, due: dict[_BlockCache, Query], queries: Sequence[Query]) -> list[Draft]:
        """A whole block is drafted at once, so a query after some drafts gets none."""
        due = {cache: query for cache, query in due.items() if not query.drafted}
        while self._extend(due):
            pass
        ready = {
            cache.cache: query for cache, query in due.items() if not cache.missing(cache.text)
        }
        blocks = self._head.queue([*ready], [*ready.values()]) if ready else []
        rows = dict(zip(map(id, ready.values()), blocks, strict=True))
        return pending_drafts(queries, [rows.get(id(q), [])[: q.limit] for q in queries])

    def _cache(self, query: Query) -> _BlockCache:
        if "head" not in query.state:
            query.state["head"] = _BlockCache(self._head)
        cache: _BlockCache = query.state["head"]
        cache.follow(split_drafts(query)[0], query._needs_probs)
        return cache

    def _extend(self, sequences: dict[_BlockCache, Query]) -> bool:
        """Prefill a chunk of each. Returns whether any had one."""
        spans, states, queued = [], list[Rows](), False
        for own, query in sequences.items():
            start = len(own.cache)
            end = min(start + PREFILL_ROWS, len(own.text) - 1)
            if start >= end:
                continue
            queued = bool(queue_of(query))
            rows = target_states(query, own.text.prefix(end), start, self._columns)
            if rows is not None:
                spans.append(Span(own.cache, own.text[start:end], range(start - 1, end - 1), 0))
                states.append(rows)
        if spans and queued:
            self._head.queue_rows(spans, all_rows(states))
        elif spans:
            self._head.extend(spans, np.asarray(all_rows(states)))
        return bool(spans)

    def _tree(self, query: Query, block: Block) -> Draft:
        levels = min(query.limit if query._guess_after else 1, self.block - query.drafted)
        least = LEAST_DRAWN_CONFIDENCE if query._needs_probs else LEAST_CONFIDENCE
        tokens, confidence, parents, probs = list[int](), list[float](), list[int](), list[Floats]()
        # Minus the confidence of the whole path, the node's index, and the path.
        leaves: list[tuple[float, int, Path]] = [(-1.0, -1, ())] if levels > 0 else []
        for _ in range(levels + SPARE_EXPANSIONS):
            if not leaves:
                break
            rank, parent, path = heapq.heappop(leaves)
            previous = path[-1] if path else query.tokens[-1]
            logits, trust = block.logits(query, query.drafted + len(path), previous)
            guess_after = query._guess_after if path else None
            draft = guess_after(path, logits) if guess_after else query.guess(logits)
            for token, share in zip(draft.tokens, draft.confidence or (), strict=True):
                if len(path) + 1 < levels and -rank * share * trust >= least:
                    heapq.heappush(leaves, (rank * share * trust, len(tokens), (*path, token)))
                tokens.append(token)
                confidence.append(share * trust)
                parents.append(parent)
            probs += draft.probs or ()
        return Draft(tokens, confidence, parents, probs or None)

"""The drafter for a head that reads the target's hidden states and drafts one token a call.

Row j reads the target's states at token j and the embedding of token j + 1, and predicts token j +
2. Past the committed text, the head's own output stands in for the target's states.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.cache.protocol import Forkable
from leadout.cache.sequence_caches import DrafterCache
from leadout.cache.tokens import Path, Tokens
from leadout.kernels import Floats
from leadout.logits import SparseLogits
from leadout.model import Cache, Span
from leadout.speculation.drafters.protocol import (
    DeclaredDrafter,
    Draft,
    Query,
    Reads,
    split_drafts,
)

# Each level takes a pass, and a head is inaccurate this far from the target's states.
MAX_DEPTH = 24
MAX_ROWS = 256  # of drafts, which pile up while no token is committed, as under beam search


class Head(Protocol):
    @property
    def cache_bytes_per_token(self) -> int: ...

    def new_cache(self) -> Cache: ...

    def fuse(self, states: Floats) -> Floats:
        """Project the target's hidden states, concatenated by layer, to the head's input."""

    def forward(
        self, spans: Sequence[Span], hidden: Floats, queries: Sequence[Query]
    ) -> tuple[Sequence[SparseLogits], Floats]:
        """`hidden` has a row for each token, and `queries` a query on each scored row's sequence.
        Returns the scored rows' logits and outputs."""


@dataclass(frozen=True)
class Row:
    slot: int
    output: Floats
    logits: SparseLogits


@dataclass(frozen=True)
class Job:
    query: Query
    span: Span
    hidden: Floats
    paths: Sequence[Path]  # of its scored rows


def next_paths(wanted: Sequence[Path], known: dict[Path, Any]) -> list[Path]:
    """The next row on the way to each of the wanted paths."""
    steps = (path[:depth] for path in wanted for depth in range(1, len(path) + 1))
    return [path for path in dict.fromkeys(steps) if path not in known and path[:-1] in known]


class HeadCache(DrafterCache):
    """One sequence in the head's cache: rows made from the target's states, and then drafts."""

    def __init__(self, head: Head, columns: Sequence[int]) -> None:
        self._head, self._columns = head, columns
        self._cache: Cache = head.new_cache()
        self._text = Tokens.of(())
        self._prefilled = self._slots = 0
        self.rows: dict[Path, Row] = {}
        # Whether `rows` scored the whole vocabulary, for a rule that reads q.
        self._needs_probs = False

    def fork(self) -> Self | None:
        if not isinstance(self._cache, Forkable):
            return None
        twin = copy.copy(self)
        # Cached logits are dropped, as the next request may need a different shortlist.
        twin._cache, twin.rows = self._cache.fork(), {}
        return twin

    def missing(self, text: Tokens) -> int:
        return len(text) - 1 - max(min(self._prefilled, text.shared_length(self._text) - 1), 0)

    def follow(self, text: Tokens, needs_probs: bool) -> None:
        """Drops even the accepted drafts' rows, to rebuild them from the target's true states."""
        same_text = text.equals(self._text)
        if not same_text or needs_probs != self._needs_probs or not 0 < len(self.rows) <= MAX_ROWS:
            self._prefilled = self._slots = max(len(text) - 1 - max(self.missing(text), 1), 0)
            self._cache.keep(self._prefilled)
            self._text, self.rows, self._needs_probs = text, {}, needs_probs

    def prefill(self, query: Query) -> Job | None:
        start, end = self._prefilled, min(self._prefilled + PREFILL_ROWS, len(self._text) - 1)
        if start >= end or query._target is None:
            return None
        if (states := query._target.hidden(self._text.prefix(end), start)) is None:
            return None
        self._prefilled = self._slots = end
        paths: list[Path] = [()] if end == len(self._text) - 1 else []
        tokens, parents = self._text[start + 1 : end + 1], range(start - 1, end - 1)
        hidden = self._head.fuse(np.take(states, self._columns, 1).reshape(len(states), -1))
        return Job(query, Span(self._cache, tokens, parents, len(paths)), hidden, paths)

    def next_level(self, query: Query, wanted: Sequence[Path]) -> Job | None:
        if not (paths := next_paths(wanted, self.rows)):
            return None
        parents = [self.rows[path[:-1]] for path in paths]
        self._slots += len(paths)
        span = Span(self._cache, [p[-1] for p in paths], [up.slot for up in parents], len(paths))
        return Job(query, span, np.stack([up.output for up in parents]), paths)

    def record(
        self, paths: Sequence[Path], outputs: Floats, logits: Sequence[SparseLogits]
    ) -> None:
        for row, path in enumerate(paths):
            self.rows[path] = Row(self._slots - len(paths) + row, outputs[row], logits[row])


class HeadDrafter(DeclaredDrafter):
    def __init__(self, head: Head, layers: Sequence[int], columns: Sequence[int]) -> None:
        """`columns` are the indices of `layers` among the target's tapped layers."""
        self.head, self.reads, self._columns = head, Reads(hidden_layers=layers), columns

    def cache_bytes(self, tokens: int) -> int:
        return tokens * self.head.cache_bytes_per_token

    def missing(self, text: Tokens, state: dict[str, Any]) -> int:
        return int(state["head"].missing(text)) if "head" in state else len(text) - 1

    def prefill(self, query: Query) -> None:
        cache = self._cache(query)
        if job := cache.prefill(query):
            self._run({cache: job})

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        wanted: dict[HeadCache, tuple[Query, list[Path]]] = {}
        asked = [(self._cache(query), split_drafts(query)[1]) for query in queries]
        for query, (cache, path) in zip(queries, asked, strict=True):
            paths = wanted.setdefault(cache, (query, []))[1]
            paths += [path] if len(path) < MAX_DEPTH else []
        while jobs := {
            cache: job
            for cache, (query, paths) in wanted.items()
            if (job := cache.prefill(query) or cache.next_level(query, paths))
        }:
            self._run(jobs)
        rows = (cache.rows.get(path) for cache, path in asked)
        return [
            query.guess(row.logits) if row else Draft()
            for query, row in zip(queries, rows, strict=True)
        ]

    def _cache(self, query: Query) -> HeadCache:
        if "head" not in query.state:
            query.state["head"] = HeadCache(self.head, self._columns)
        cache: HeadCache = query.state["head"]
        cache.follow(split_drafts(query)[0], query._needs_probs)
        return cache

    def _run(self, jobs: dict[HeadCache, Job]) -> None:
        spans = [job.span for job in jobs.values()]
        hidden = np.concatenate([job.hidden for job in jobs.values()])
        queries = [job.query for job in jobs.values() for _ in job.paths]
        logits, outputs = self.head.forward(spans, hidden, queries)
        for cache, job in jobs.items():
            cache.record(job.paths, outputs, logits)
            logits, outputs = logits[len(job.paths) :], outputs[len(job.paths) :]

"""The drafter for a head that reads the target's hidden states and drafts one token a call.

Row j reads the target's states at token j and the embedding of token j + 1, and predicts token j +
2. Past the committed text, the head's own output stands in for the target's states.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, cast

import numpy as np

from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.cache.protocol import Forkable
from leadout.cache.sequence_caches import DrafterCache
from leadout.cache.tokens import Path, Tokens
from leadout.kernels import Device, Floats, PendingTokens, ResidentRow, ResidentRows, Rows
from leadout.logits import DeviceRow, SparseLogits
from leadout.model import Cache, Span
from leadout.speculation.drafters.guesses import guess_each, queue_of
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


class QueuingHead(Head, Protocol):
    """A head on a GPU, with forms of those two methods that do not wait."""

    def queue_fusion(self, states: Rows) -> Rows: ...

    def queue(
        self, spans: Sequence[Span], hidden: Rows, queries: Sequence[Query], pending: PendingTokens
    ) -> tuple[Sequence[DeviceRow], ResidentRows]: ...


@dataclass(frozen=True)
class Row:
    slot: int
    output: Floats | ResidentRow
    logits: SparseLogits | DeviceRow


@dataclass(frozen=True)
class Job:
    query: Query
    span: Span
    hidden: Rows
    paths: Sequence[Path]  # of its scored rows


def next_paths(wanted: Sequence[Path], known: dict[Path, Any]) -> list[Path]:
    """The next row on the way to each of the wanted paths."""
    steps = (path[:depth] for path in wanted for depth in range(1, len(path) + 1))
    return [path for path in dict.fromkeys(steps) if path not in known and path[:-1] in known]


def target_states(query: Query, text: Tokens, start: int, columns: Sequence[int]) -> Rows | None:
    """For `text` from `start` on, with those tapped layers side by side. None if they are not
    cached. Only for a queued query may they stay on the GPU."""
    if query._target is None:
        return None
    if queue_of(query):
        return query._target.joined_states(text, start, columns)
    states = query._target.hidden(text, start)
    return None if states is None else np.take(states, columns, 1).reshape(len(states), -1)


def all_rows(parts: Sequence[Rows]) -> Rows:
    """One after another, wherever they are."""
    return parts[0] if len(parts) == 1 else [part[n] for part in parts for n in range(len(part))]


class HeadCache(DrafterCache):
    """One sequence in the head's cache: rows made from the target's states, and then drafts."""

    def __init__(self, head: Head, columns: Sequence[int]) -> None:
        self._head, self._columns = head, columns
        self._cache: Cache = head.new_cache()
        self._text = Tokens.of(())
        self._prefilled = self._slots = 0
        self.rows: dict[Path, Row] = {}
        # Whether `rows` scored the whole vocabulary, for a rule that reads q, and are on a GPU.
        self._kind = False, False

    def fork(self) -> Self | None:
        if not isinstance(self._cache, Forkable):
            return None
        twin = copy.copy(self)
        # Cached logits are dropped, as the next request may need a different shortlist.
        twin._cache, twin.rows = self._cache.fork(), {}
        return twin

    def missing(self, text: Tokens) -> int:
        return len(text) - 1 - max(min(self._prefilled, text.shared_length(self._text) - 1), 0)

    def follow(self, text: Tokens, kind: tuple[bool, bool]) -> None:
        """Drops even the accepted drafts' rows, to rebuild them from the target's true states."""
        same_text = text.equals(self._text)
        if not same_text or kind != self._kind or not 0 < len(self.rows) <= MAX_ROWS:
            self._prefilled = self._slots = max(len(text) - 1 - max(self.missing(text), 1), 0)
            self._cache.keep(self._prefilled)
            self._text, self.rows, self._kind = text, {}, kind

    def prefill(self, query: Query) -> Job | None:
        start, end = self._prefilled, min(self._prefilled + PREFILL_ROWS, len(self._text) - 1)
        if start >= end:
            return None
        if (hidden := self._fused(query, self._text.prefix(end), start)) is None:
            return None
        self._prefilled = self._slots = end
        paths: list[Path] = [()] if end == len(self._text) - 1 else []
        tokens, parents = self._text[start + 1 : end + 1], range(start - 1, end - 1)
        return Job(query, Span(self._cache, tokens, parents, len(paths)), hidden, paths)

    def next_level(self, query: Query, wanted: Sequence[Path]) -> Job | None:
        if not (paths := next_paths(wanted, self.rows)):
            return None
        parents = [self.rows[path[:-1]] for path in paths]
        self._slots += len(paths)
        span = Span(self._cache, [p[-1] for p in paths], [up.slot for up in parents], len(paths))
        return Job(query, span, [up.output for up in parents], paths)

    def record(
        self,
        paths: Sequence[Path],
        outputs: Sequence[Floats | ResidentRow],
        logits: Sequence[SparseLogits | DeviceRow],
    ) -> None:
        for row, path in enumerate(paths):
            self.rows[path] = Row(self._slots - len(paths) + row, outputs[row], logits[row])

    def _fused(self, query: Query, text: Tokens, start: int) -> Rows | None:
        if (states := target_states(query, text, start, self._columns)) is None:
            return None
        if queue_of(query):
            return cast(QueuingHead, self._head).queue_fusion(states)
        return self._head.fuse(np.asarray(states))


class HeadDrafter(DeclaredDrafter):
    def __init__(
        self,
        head: Head,
        layers: Sequence[int],
        columns: Sequence[int],
        queue_device: Device | None = None,
    ) -> None:
        """`columns` are the indices of `layers` among the target's tapped layers. With a
        `queue_device`, the head is a QueuingHead."""
        self.queue_device = queue_device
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
        return guess_each(queries, [row.logits if row else None for row in rows])

    def _cache(self, query: Query) -> HeadCache:
        if "head" not in query.state:
            query.state["head"] = HeadCache(self.head, self._columns)
        cache: HeadCache = query.state["head"]
        cache.follow(split_drafts(query)[0], (query._needs_probs, bool(queue_of(query))))
        return cache

    def _run(self, jobs: dict[HeadCache, Job]) -> None:
        spans = [job.span for job in jobs.values()]
        hidden = all_rows([job.hidden for job in jobs.values()])
        queries = [job.query for job in jobs.values() for _ in job.paths]
        results: tuple[Sequence[SparseLogits | DeviceRow], Floats | ResidentRows]
        if queue := queue_of(next(iter(jobs.values())).query):
            results = cast(QueuingHead, self.head).queue(spans, hidden, queries, queue.pending)
        else:
            results = self.head.forward(spans, np.asarray(hidden), queries)
        (logits, outputs), start = results, 0
        for cache, job in jobs.items():
            own = range(start, start := start + len(job.paths))
            cache.record(job.paths, [outputs[n] for n in own], [logits[n] for n in own])

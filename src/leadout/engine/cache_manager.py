"""Gives the scheduler's sequences their caches, and shares out the memory.

Running sequences come first. What they leave is the prefix memory, which holds the caches of
finished sequences and every snapshot.
"""

import time
from bisect import bisect_right
from collections import abc
from dataclasses import dataclass, replace
from pathlib import Path

from leadout.cache.cached_tokens import CachedTokens
from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.snapshots import INTERVAL, Boundaries, affordable, behind
from leadout.cache.stored_files import StoredFiles
from leadout.engine.inputs import Target
from leadout.engine.prefix_cache import MIN_GAIN, SPARE_SLOTS, Match, PrefixCache
from leadout.engine.prefix_store import PrefixStore
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError
from leadout.machine import format_bytes
from leadout.model import abilities
from leadout.settings import MEGABYTE, BatchLimits
from leadout.speculation.drafters.protocol import DeclaredDrafter

FREE_SHARE = 0.7  # of the free memory, which all the caches may take together
CHECK_TOKENS = 32  # a decoding sequence's memory is counted again after this many


@dataclass(frozen=True)
class PrefixReuse:
    """How an engine reuses prefixes, apart from the memory that they may take."""

    # Prefixes are reused in multiples of this many tokens. If it were 1 on a server, a client
    # could guess another's prompt a token at a time, from how much of each guess is reused.
    page: int = 1
    last_only: bool = False  # keep just the last sequence's caches, whatever their size
    store: Path | None = None  # a folder that keeps prefixes across restarts
    store_bytes: int = 0  # the most that it may hold


@dataclass
class _Running:
    match: Match | None  # None once the sequence has begun to prefill
    planned: int = -1  # the number of the INTERVAL in which its snapshots were last chosen
    snapshot_bytes: int = 0
    takes_snapshots: bool = True


class CacheManager:
    """The scheduler's `Caches` describes the methods that have no docstring here."""

    def __init__(
        self,
        target: Target,
        drafters: abc.Sequence[DeclaredDrafter],
        limits: BatchLimits,
        reuse: PrefixReuse,
    ) -> None:
        self._target, self._drafters, self._limits, self._reuse = target, drafters, limits, reuse
        self._model = abilities(target.model)
        self._running: dict[Sequence, _Running] = {}
        self._most = self._total = int(FREE_SHARE * self._model.free_memory())
        fixed = None if limits.prefix_memory is None else limits.prefix_memory * MEGABYTE
        self.budget = (limits.cache_memory or 0) * MEGABYTE or max(
            self._most - (fixed or 0), self._most // 2
        )
        kept = self._most // 2 if fixed is None else fixed
        self.prefixes = PrefixCache(self._model, kept, reuse.page, reuse.last_only)
        self.store: PrefixStore | None = None
        if reuse.store:
            files = StoredFiles(reuse.store, reuse.store_bytes)
            self.store = PrefixStore(files, target, drafters, queue_bytes=self._most // 4)

    @property
    def max_length(self) -> int:
        """The most tokens, of the prompt and the answer, that one sequence has memory for."""
        memory = self.budget if self._limits.cache_memory else self._most
        lengths = range(SPARE_SLOTS + 1, SPARE_SLOTS + 1 + self._target.model.context_length)
        return bisect_right(lengths, memory, key=self.cache_bytes)

    def cache_bytes(self, tokens: int) -> int:
        """The memory that the target and its drafters need for so many tokens."""
        drafters = sum(drafter.cache_bytes(tokens) for drafter in self._drafters)
        return self._model.cache_bytes(tokens) + drafters

    def nbytes(self, sequence: Sequence, headroom: int = 0) -> int:
        sampler = sequence.sampler
        answer = min(sequence.generated + headroom, sampler.max_tokens) * sampler.settings.num_beams
        prompt = len(sequence.caches.source) + sampler.prompt_length
        return self.cache_bytes(prompt + answer + SPARE_SLOTS)

    def prepare(self, sequence: Sequence, excluded: abc.Collection[Sequence]) -> bool:
        if self._limits.cache_memory and (needed := self.nbytes(sequence)) > self.budget:
            raise LeadoutError(
                f"the request needs {format_bytes(needed)} of cache, but cache_memory is "
                f"{self._limits.cache_memory} MB; use fewer tokens, or raise it"
            )
        state = self._running.get(sequence)
        if state is None or sequence.unprefilled:
            others = [s.caches for s in self._running if s is not sequence and s not in excluded]
            if state is None:
                state = self._running[sequence] = _Running(self.prefixes.match(sequence, others))
            if not self._reuse_prefix(sequence, state, others):
                return False
        if state.planned != len(sequence.tokens) // INTERVAL:
            state.planned = len(sequence.tokens) // INTERVAL
            self._plan_snapshots(sequence, state)
            if self.store and sequence.generated and not sequence.unprefilled:
                self.store.follow(sequence)
        sequence.caches.ready_at = sequence.caches.ready_at or time.perf_counter()
        return True

    def next_check(self, sequence: Sequence) -> int:
        length = len(sequence.tokens)
        return min(length + CHECK_TOKENS, length - length % INTERVAL + INTERVAL)

    def wait(self) -> None:
        if self.store:
            self.store.wait()

    def make_room(self) -> None:
        if self.prefixes.nbytes and not self._reuse.last_only:
            snapshots = sum(state.snapshot_bytes for state in self._running.values())
            self.prefixes.shrink(self._prefix_memory(self.prefixes.largest) - snapshots)

    def free_spare_memory(self) -> bool:
        # The shortfall is not known. Halving finds it in few attempts, and spares recent entries.
        if self.prefixes.evict_half() or (self.store and self.store.discard()):
            return True
        holders = {s: state for s, state in self._running.items() if state.snapshot_bytes}
        for sequence, state in holders.items():
            state.takes_snapshots = False
            self._plan_snapshots(sequence, state)
        return bool(holders)

    def undo_step(self, sequence: Sequence) -> None:
        """After a step that ran out of memory before the target's pass began, or after it ended.
        The target forgets the tokens that it was about to add."""
        caches = sequence.caches
        caches.drafter_states = {}  # a drafter's pass may have been cut short
        if caches.target and (cache := caches.bounded) is not None:
            caches.target.rewind(caches.target.contents[0].prefix(len(cache)))
        if caches.target:
            sequence.unprefilled = caches.target.missing(sequence.tokens)

    def release(self, sequence: Sequence, keep_prefix: bool) -> None:
        caches, is_prefilled = sequence.caches, not sequence.unprefilled
        state = self._forget(sequence)
        if not (keep_prefix and state and caches.target):
            return
        if self.store:
            essential = caches.boundaries.essential() if caches.boundaries else []
            self.store.keep(caches, {*map(self._aligned, essential)})
        if self.prefixes.budget or self._reuse.last_only:
            text = sequence.tokens if is_prefilled else caches.target.contents[0]
            tokens = len(caches.source) + len(text)
            nbytes = (
                self.nbytes(sequence) if is_prefilled else self.cache_bytes(tokens + SPARE_SLOTS)
            )
            self.prefixes.keep(caches, tokens, nbytes + state.snapshot_bytes)
        if self._limits.prefix_memory is None and not self._reuse.last_only:
            # Other programs may have taken memory since the start.
            held = self.prefixes.nbytes + sum(map(self.nbytes, self._running))
            self._total = min(self._most, int(FREE_SHARE * (self._model.free_memory() + held)))
        self.make_room()

    def drop(self, sequence: Sequence, cause: str) -> None:
        if target := sequence.caches.target:
            sequence.caches.misses.add(cause, len(target.contents[0]))
        self._forget(sequence)

    def _forget(self, sequence: Sequence) -> _Running | None:
        sequence.caches, sequence.unprefilled = sequence.caches.emptied(), len(sequence.tokens)
        self.prefixes.forget(sequence)
        if self.store:
            self.store.cancel(sequence)
        return self._running.pop(sequence, None)

    def _prefix_memory(self, spared: int = 0) -> int:
        """The bytes that prefixes and snapshots may take now. Unless the user set a limit,
        `spared` bytes do not count, so that one long conversation can use all the memory."""
        if self._limits.prefix_memory or (self._limits.prefix_memory == 0 and not self.store):
            return self.prefixes.budget
        left = self._total - sum(map(self.nbytes, self._running))
        return min(left, self._total // 2 + spared)

    def _reuse_prefix(
        self, sequence: Sequence, state: _Running, others: list[SequenceCaches]
    ) -> bool:
        """Look for a longer prefix before each chunk of the prefill. False while one is loading."""
        caches, reuses = sequence.caches, not sequence.output.scores_prompt  # no logits are kept
        if reuses and self.prefixes.supply(sequence, others):
            state.planned = -1
        caches.target = caches.target or CachedTokens(self._target.model, caches.source)
        stored = 0
        if reuses and self.store:
            if not self.store.supply(sequence):
                return False
            stored, state.planned = self.store.shared_length(sequence), -1
        sequence.unprefilled = caches.target.missing(sequence.tokens)
        if match := state.match:
            state.match = None
            self._find_boundaries(sequence, match, stored)
            if not (sequence.output.started or caches.misses.reread):
                self._explain_miss(sequence, match, stored)
        return True

    def _explain_miss(self, sequence: Sequence, match: Match, stored: int) -> None:
        misses, reused = sequence.caches.misses, len(sequence.tokens) - 1 - sequence.unprefilled
        if match.diverges and match.shared >= max(MIN_GAIN, stored):
            misses.differs_at = match.shared
        if (reread := max(match.shared, stored) - reused) < MIN_GAIN:
            return
        if sequence.output.scores_prompt:
            misses.add("prompt_logprobs", reread)
        elif match.shared >= max(match.cached, stored) + MIN_GAIN:
            misses.add("evicted", reread)
        else:
            misses.add("no_snapshot", reread)

    def _find_boundaries(self, sequence: Sequence, match: Match, stored: int) -> None:
        """Find where to snapshot. Some positions cannot be seen in this prompt's tokens, so they
        are inherited from the conversation's previous prompt."""
        caches, cache = sequence.caches, sequence.caches.bounded
        if caches.boundaries or cache is None or not cache.snapshot_bytes([len(sequence.tokens)]):
            return
        found = Boundaries.of(sequence.tokens, self._target.rules.end)
        earlier = match.boundaries or Boundaries()
        if not caches.follows_user:
            found = replace(found, user_start=earlier.user_start, user_end=earlier.user_end)
        # The earliest divergence is usually the one between conversations, so it is passed on.
        inherited = [position for position in earlier.divergences[:1] if position < match.shared]
        latest = max(match.shared if match.diverges else 0, stored)
        divergences = sorted(position for position in (*inherited, latest) if position >= MIN_GAIN)
        caches.boundaries = replace(found, divergences=tuple(divergences))

    def _plan_snapshots(self, sequence: Sequence, state: _Running) -> None:
        caches, cache = sequence.caches, sequence.caches.bounded
        if not (caches.boundaries and caches.target) or cache is None:
            return
        length = len(sequence.tokens)
        wanted = caches.boundaries.wanted(length)
        # Of a text that outgrows the user's limit, only the start will be kept, and less of that
        # once other requests need room.
        if self._limits.prefix_memory:
            end = self.prefixes.longest(caches, self.prefixes.budget)
            wanted = [end, *behind(end)[-2:], *wanted] if end <= length else wanted
        # If the cache is already past a position, keep the nearest snapshot before it instead.
        start, aligned = length - 1 - sequence.unprefilled, map(self._aligned, wanted)
        positions = (at if at >= start else cache.reachable(at) for at in aligned)
        others = sum(other.snapshot_bytes for other in self._running.values() if other is not state)
        # Half is left for other sequences' snapshots, and for the finished caches.
        budget = (self._prefix_memory() - others) // 2 if state.takes_snapshots else 0
        caches.snapshots = affordable(positions, cache.snapshot_bytes, budget)
        caches.target.snapshots = sorted(caches.snapshots)
        state.snapshot_bytes = cache.snapshot_bytes(caches.snapshots)

    def _aligned(self, position: int) -> int:
        return position - position % self._reuse.page

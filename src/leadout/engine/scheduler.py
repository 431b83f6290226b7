"""Chooses the sequences for each step. They join and leave between steps, oldest first.

Any sequence's caches may be dropped at any time: it is then prefilled again, and goes on to the
same text. So sequences are admitted by the memory that they need soon, not by all that they might.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Protocol

from leadout.cache.cached_tokens import PREFILL_ROWS, CachedTokens
from leadout.engine.prefix_cache import PrefixCache
from leadout.engine.sequence import Sequence, isolated
from leadout.errors import LeadoutError
from leadout.machine import format_bytes
from leadout.model import Model, abilities
from leadout.settings import BatchLimits

MEGABYTE = 10**6
FREE_SHARE = 0.7  # of the free memory, which is the caches' budget when none is given
SPARE_SLOTS = 96  # that a cache holds for drafts
HEADROOM = 256  # a sequence is admitted only if there is memory for this many more tokens
# Prefill tokens per pass while other sequences are decoding. Fewer would waste matmul throughput;
# more would delay their next token.
PREFILL_ROWS_WHILE_DECODING = 48


@dataclass
class Batch:
    """The work of one step."""

    sequences: list[Sequence] = field(default_factory=list)
    decoding: list[Sequence] = field(default_factory=list)  # also those whose prefill ends now
    prefilling: dict[Sequence, int] = field(default_factory=dict)  # with their tokens in this pass

    @property
    def only_decodes(self) -> bool:
        return not self.prefilling and all(sequence.output.started for sequence in self.decoding)


class Store(Protocol):
    """Where prefixes are kept beyond the prefix cache."""

    def supply(self, sequence: Sequence) -> None: ...

    def keep(self, sequence: Sequence) -> None: ...

    def flush(self) -> None: ...


class Scheduler:
    """Any thread may add, pause and resume. The rest is for the thread that steps the engine."""

    def __init__(
        self, model: Model, limits: BatchLimits, cache_bytes: Callable[[int], int]
    ) -> None:
        """`cache_bytes` gives the memory that the target and its drafters need for some tokens."""
        self._model, self._limits, self._cache_bytes = model, limits, cache_bytes
        kept = None if limits.prefix_memory is None else limits.prefix_memory * MEGABYTE
        self.prefixes = PrefixCache(kept)
        self.store: Store | None = None
        free = FREE_SHARE * abilities(model).free_memory()
        self._budget = (limits.cache_memory or 0) * MEGABYTE or max(free - (kept or 0), free / 2)
        self._sequences: dict[Sequence, None] = {}  # in order of arrival
        self._admitted: set[Sequence] = set()  # those that hold caches
        self._paused: set[Sequence] = set()
        self.suspects: set[Sequence] = set()  # were in a failed pass; each runs alone until cleared
        self._shortest_first = False

    @property
    def busy(self) -> bool:
        return bool(self._sequences.keys() - self._paused)

    @property
    def running(self) -> int:
        return len(self._admitted)

    @property
    def waiting(self) -> int:
        return max(len(self._sequences) - len(self._admitted), 0)

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence] = None

    def pause(self, sequence: Sequence) -> None:
        if sequence in self._sequences:
            self._paused.add(sequence)

    def resume(self, sequence: Sequence) -> None:
        self._paused.discard(sequence)

    def remove(self, sequence: Sequence, keep_prefix: bool) -> None:
        if keep_prefix and sequence.caches.target is not None:
            tokens = len(sequence.caches.source) + len(sequence.tokens)
            self.prefixes.keep(sequence.caches, tokens, self._bytes(sequence))
            if self.store:
                self.store.keep(sequence)
        self.drop_caches(sequence)
        self._sequences.pop(sequence, None)
        self._paused.discard(sequence)
        self.suspects.discard(sequence)

    def drop_caches(self, sequence: Sequence) -> None:
        sequence.caches, sequence.unprefilled = sequence.caches.emptied(), len(sequence.tokens)
        self._admitted.discard(sequence)

    def schedule(self, excluded: Collection[Sequence] = ()) -> Batch:
        """A sequence that cannot run gets its `error`, and is in the batch only to report that."""
        batch = Batch(self._admit(excluded))
        for sequence in batch.sequences:
            if not sequence.error:
                with isolated(sequence):
                    self._attach_cache(sequence, excluded)
        sound = [sequence for sequence in batch.sequences if not sequence.error]
        batch.prefilling = self._share_prefill(sound)
        for sequence in sound:
            prefills_on = sequence.unprefilled > batch.prefilling.get(sequence, 0)
            if not (prefills_on or sequence.output.scores_prompt):
                batch.decoding.append(sequence)
        return batch

    def _admit(self, excluded: Collection[Sequence]) -> list[Sequence]:
        sequences = [sequence for sequence in [*self._sequences] if sequence not in excluded]
        paused, chosen, full = self._paused.copy(), list[Sequence](), False
        held = promised = 0  # bytes now, and once every sequence has used its headroom
        for sequence in sorted(sequences, key=paused.__contains__):
            admitted, runs = sequence in self._admitted, sequence not in paused
            has_place = runs and len(chosen) < self._limits.max_batch
            if not admitted and (full or not has_place):
                continue
            now, soon = self._bytes(sequence), self._bytes(sequence, HEADROOM)
            if runs and not chosen:
                if now > self._budget and self._limits.cache_memory:
                    sequence.error = LeadoutError(
                        f"the request needs {format_bytes(now)} of cache, but cache_memory is "
                        f"{self._limits.cache_memory} MB; use fewer tokens, or raise it"
                    )
                    return [sequence]
            elif (held + now if admitted else promised + soon) > self._budget:
                full |= runs  # or small requests would starve a large one
                self.drop_caches(sequence)
                continue
            held, promised = held + now, promised + soon
            self._admitted.add(sequence)
            chosen += [sequence] if has_place else []
        return [sequence for sequence in chosen if sequence in self.suspects][:1] or chosen

    def _attach_cache(self, sequence: Sequence, excluded: Collection[Sequence]) -> None:
        caches, is_new = sequence.caches, sequence.caches.target is None
        reuses = sequence.unprefilled and not sequence.output.scores_prompt  # caches hold no logits
        if reuses:
            others = (other for other in self._admitted if other is not sequence)
            self.prefixes.supply(sequence, [s.caches for s in others if s not in excluded])
        caches.target = caches.target or CachedTokens(self._model, caches.source)
        if self.store and reuses and is_new:
            self.store.supply(sequence)
        caches.target.snapshots = caches.snapshots
        sequence.unprefilled = caches.target.missing(sequence.tokens)

    def _share_prefill(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        """The oldest and the shortest prompt go first by turns, so that neither starves."""
        waiting = [sequence for sequence in sequences if sequence.unprefilled]
        self._shortest_first ^= True
        if self._shortest_first:
            waiting.sort(key=lambda sequence: sequence.unprefilled)
        left = PREFILL_ROWS if len(waiting) == len(sequences) else PREFILL_ROWS_WHILE_DECODING
        shares = {}
        for sequence in waiting:
            if left:
                shares[sequence] = min(left, sequence.unprefilled)
                left -= shares[sequence]
        return shares

    def _bytes(self, sequence: Sequence, headroom: int = 0) -> int:
        sampler = sequence.sampler
        answer = min(sequence.generated + headroom, sampler.max_tokens) * sampler.settings.num_beams
        prompt = len(sequence.caches.source) + sampler.prompt_length
        return self._cache_bytes(prompt + answer + SPARE_SLOTS)

"""Chooses the sequences for each step. They join and leave between steps, oldest first.

Any sequence may be preempted at any time: its caches are dropped, it is prefilled again, and it
goes on to the same text. So sequences are admitted by the memory that they need soon, not by all
that they might. The scheduler counts tokens and bytes, and leaves the caches to a `Caches`.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from leadout.engine.sequence import Sequence

HEADROOM = 256  # a sequence is admitted only if there is memory for this many more tokens
# While other sequences are decoding, a pass prefills only one part in this many of a full chunk.
# Less would waste matmul throughput, and more would delay their next token.
PREFILL_DIVISOR = 3
STEADY_STEPS = 16  # the most steps that reuse one choice of sequences


@dataclass
class Batch:
    """The work of one step."""

    sequences: list[Sequence] = field(default_factory=list)
    decoding: list[Sequence] = field(default_factory=list)  # also those whose prefill ends now
    prefilling: dict[Sequence, int] = field(default_factory=dict)  # with their tokens in this pass

    @property
    def only_decodes(self) -> bool:
        return not self.prefilling and all(sequence.output.started for sequence in self.decoding)


class Caches(Protocol):
    """What the scheduler asks of the cache manager."""

    budget: int  # bytes for the running sequences

    def nbytes(self, sequence: Sequence, headroom: int = 0) -> int:
        """The memory that a sequence needs once it has `headroom` more tokens."""

    def prepare(self, sequence: Sequence, excluded: Collection[Sequence]) -> bool:
        """Give a sequence its caches, and set its `unprefilled`. False while they are loading."""

    def next_check(self, sequence: Sequence) -> int:
        """The length at which a decoding sequence must be prepared again."""

    def wait(self) -> None:
        """Wait a moment for the caches that are loading."""

    def make_room(self) -> None:
        """Evict the prefixes whose memory the running sequences need."""

    def free_spare_memory(self) -> bool:
        """Free something that no sequence needs. False if there is nothing left of that kind."""

    def release(self, sequence: Sequence, keep_prefix: bool) -> None:
        """The sequence has ended."""

    def drop(self, sequence: Sequence, cause: str) -> None:
        """Free a sequence's caches. It will prefill its text again."""


class Scheduler:
    """Any thread may add, pause and resume. The rest is for the thread that steps the engine."""

    def __init__(self, caches: Caches, max_batch: int, prefill_rows: int) -> None:
        self._caches, self._max_batch, self._prefill_rows = caches, max_batch, prefill_rows
        self._sequences: dict[Sequence, None] = {}  # in order of arrival
        self._admitted: set[Sequence] = set()  # those that hold caches
        self._paused: set[Sequence] = set()
        self.suspects: set[Sequence] = set()  # were in a failed pass; each runs alone until cleared
        self._shortest_first = False
        self._out_of_memory = False  # if so, no sequence is admitted until another has ended
        self._changed = False  # whether a sequence came, left or paused since the last choice
        # The last choice, if all of it was decoding, with each sequence's `next_check`.
        self._steady: dict[Sequence, int] = {}
        self._steady_steps = 0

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
        self._changed = True

    def pause(self, sequence: Sequence) -> None:
        if sequence in self._sequences and sequence not in self._paused:
            self._paused.add(sequence)
            self._changed = True

    def resume(self, sequence: Sequence) -> None:
        if sequence in self._paused:
            self._paused.discard(sequence)
            self._changed = True

    def remove(self, sequence: Sequence, keep_prefix: bool) -> None:
        self._caches.release(sequence, keep_prefix)
        self._out_of_memory &= sequence not in self._admitted
        self._sequences.pop(sequence, None)
        for group in self._admitted, self._paused, self.suspects:
            group.discard(sequence)
        self._changed, self._steady = True, {}

    def drop_caches(self, sequence: Sequence, cause: str = "preempted") -> None:
        self._caches.drop(sequence, cause)
        self._admitted.discard(sequence)
        self._changed = True

    def free_memory(self, starved: Collection[Sequence], excluded: Collection[Sequence]) -> bool:
        """Make room after the `starved` sequences got a MemoryError: evict prefixes, or else
        preempt the youngest sequence. False if the only sequence does not fit by itself."""
        self._changed = True
        if self._caches.free_spare_memory():
            return True
        holders = [s for s in self._by_priority(excluded) if s in self._admitted or s in starved]
        if len(holders) < 2:
            return False
        self.drop_caches(holders[-1])
        self._out_of_memory = True
        return True

    def schedule(self, excluded: Collection[Sequence] = ()) -> Batch:
        """A sequence that cannot run gets its `error`, and is in the batch only to report that."""
        if not excluded and self._is_steady():
            return Batch([*self._steady], [*self._steady], {})
        return self._choose(excluded)

    def _is_steady(self) -> bool:
        """Whether the last choice still holds. Choosing again would take a fifth of a fast step."""
        self._steady_steps -= 1
        if self._changed or self._steady_steps < 0 or self.suspects:
            return False
        for sequence, next_check in self._steady.items():
            if len(sequence.tokens) >= next_check:
                return False
        return bool(self._steady)

    def _choose(self, excluded: Collection[Sequence]) -> Batch:
        self._changed, self._steady = False, {}
        chosen = self._admit(excluded)
        ready = [sequence for sequence in chosen if self._prepare(sequence, excluded)]
        while chosen and not ready and not self._changed:
            self._caches.wait()
            ready = [sequence for sequence in chosen if self._prepare(sequence, excluded)]
        self._caches.make_room()
        sound = [sequence for sequence in ready if not sequence.error]
        batch = Batch(ready, prefilling=self._share_prefill(sound))
        for sequence in sound:
            prefills_on = sequence.unprefilled > batch.prefilling.get(sequence, 0)
            if not (prefills_on or sequence.output.scores_prompt):
                batch.decoding.append(sequence)
        if batch.decoding == chosen and not (batch.prefilling or excluded or self.suspects):
            self._steady = {sequence: self._caches.next_check(sequence) for sequence in sound}
            self._steady_steps = STEADY_STEPS
        return batch

    def _by_priority(self, excluded: Collection[Sequence]) -> list[Sequence]:
        """The oldest first, and the paused ones last."""
        sequences = [sequence for sequence in [*self._sequences] if sequence not in excluded]
        return sorted(sequences, key=self._paused.copy().__contains__)

    def _admit(self, excluded: Collection[Sequence]) -> list[Sequence]:
        """Choose the sequences that fit in memory. The first always runs, whatever it needs."""
        caches, chosen, full = self._caches, list[Sequence](), False
        held = promised = 0  # bytes now, and once every sequence has used its headroom
        for sequence in self._by_priority(excluded):
            admitted, runs = sequence in self._admitted, sequence not in self._paused
            has_place = runs and len(chosen) < self._max_batch
            if not admitted and (full or not has_place or (chosen and self._out_of_memory)):
                continue
            now, soon = caches.nbytes(sequence), caches.nbytes(sequence, HEADROOM)
            needed = held + now if admitted else promised + soon
            if (chosen or not runs) and needed > caches.budget:
                full |= runs  # or small requests would starve a large one
                if admitted:
                    self.drop_caches(sequence)
                continue
            held, promised = held + now, promised + soon
            self._admitted.add(sequence)
            chosen += [sequence] if has_place else []
        return [sequence for sequence in chosen if sequence in self.suspects][:1] or chosen

    def _prepare(self, sequence: Sequence, excluded: Collection[Sequence]) -> bool:
        try:
            return bool(sequence.error) or self._caches.prepare(sequence, excluded)
        except Exception as error:
            sequence.error = error
            self.drop_caches(sequence, "error")
            return True

    def _share_prefill(self, sequences: list[Sequence]) -> dict[Sequence, int]:
        """Share out the prefill tokens. The oldest and the shortest prompt take turns to go first,
        so that neither starves."""
        waiting = [sequence for sequence in sequences if sequence.unprefilled]
        self._shortest_first ^= True
        if self._shortest_first:
            waiting.sort(key=lambda sequence: sequence.unprefilled)
        left = self._prefill_rows // (1 if len(waiting) == len(sequences) else PREFILL_DIVISOR)
        shares = {}
        for sequence in waiting:
            if left:
                shares[sequence] = min(left, sequence.unprefilled)
                left -= shares[sequence]
        return shares

"""Keeps finished sequences' caches, and gives a new sequence the one that saves it the most."""

from dataclasses import dataclass

from leadout.cache.sequence_caches import SequenceCaches
from leadout.engine.sequence import Sequence

MAX_ENTRIES = 64  # each is compared with every new prompt
SWITCH_GAIN = 32  # a sequence gives up a cache that it has started only to save this many tokens


@dataclass(frozen=True, eq=False)
class _Entry:
    caches: SequenceCaches
    tokens: int
    nbytes: int


class PrefixCache:
    def __init__(self, budget: int | None) -> None:
        """`budget` is in bytes. None keeps only the last cache, whatever its size."""
        self._budget = budget
        # Prefixes are reused in multiples of this many tokens. If it were 1 on a server, a client
        # could guess another's prompt a token at a time, from how much of each guess is reused.
        self.page = 1
        self._entries: list[_Entry] = []  # least recently used first

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    def clear(self) -> None:
        self._entries = []

    def keep(self, caches: SequenceCaches, tokens: int, nbytes: int) -> None:
        if self._budget is None:
            self._entries = [_Entry(caches, tokens, nbytes)]
        elif self._budget and nbytes <= self._budget:
            self._entries.append(_Entry(caches, tokens, nbytes))
            while self.nbytes > self._budget or len(self._entries) > MAX_ENTRIES:
                del self._entries[0]

    def supply(self, sequence: Sequence, running: list[SequenceCaches]) -> None:
        """Give `sequence` better caches than its own, if some are kept or in use by another."""
        own, found = sequence.caches, None

        def saved(caches: SequenceCaches) -> int:
            if caches.target is None or (caches.source, caches.salt) != (own.source, own.salt):
                return 0
            return len(own.source) + caches.target.reusable(sequence.tokens, self.page)

        if own.target is None:
            self._snapshot_where_texts_part(sequence, running)
        best = saved(own) + SWITCH_GAIN if own.target else 0
        entry = max(reversed(self._entries), key=lambda entry: saved(entry.caches), default=None)
        if entry and (gain := saved(entry.caches)) > best:
            self._entries = [other for other in self._entries if other is not entry]
            # A conversation's next turn takes its cache along. Others leave it for that turn.
            wanted_again = self._budget is not None and gain < entry.tokens - SWITCH_GAIN
            fork = entry.caches.fork() if wanted_again else None
            self._entries += [entry] if fork else []
            found, best = fork or entry.caches.handed_on(), gain + SWITCH_GAIN
        if self._budget is None:
            self.clear()  # or two caches would be held for one sequence
        donor = max(running, key=saved, default=own)
        if self._budget != 0 and saved(donor) > best:
            found = donor.fork() or found
        if found and found.target:
            own.target, own.drafter_states = found.target, found.drafter_states
            reused = saved(own)
            if self.page > 1:
                own.target.rewind(sequence.tokens.prefix(reused - len(own.source)))
            if not sequence.output.started:
                stats = sequence.output.stats
                stats.cached_tokens = min(reused, stats.prompt_tokens) // self.page * self.page

    def _snapshot_where_texts_part(self, sequence: Sequence, running: list[SequenceCaches]) -> None:
        """Where two prompts part, a third is likely to. A cache that could not go back there for
        this one will be able to for the next."""
        own, known = sequence.caches, (*running, *(entry.caches for entry in self._entries))
        targets = (caches.target for caches in known if caches.target and caches.salt == own.salt)
        shared = max((target.shared_length(sequence.tokens) for target in targets), default=0)
        lengths = (*own.snapshots, shared) if shared >= SWITCH_GAIN else own.snapshots
        own.snapshots = sorted({length - length % self.page for length in lengths} - {0})

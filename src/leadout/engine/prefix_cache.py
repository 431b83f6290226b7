"""Keeps finished sequences' caches, and gives a new sequence the one that saves it the most."""

from bisect import bisect_right
from collections import abc, deque
from dataclasses import dataclass, replace
from typing import NamedTuple

from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.snapshots import Boundaries, affordable
from leadout.cache.tokens import Tokens
from leadout.engine.sequence import Sequence
from leadout.model import Abilities

MAX_ENTRIES = 64  # each is compared with every new prompt
MIN_GAIN = 32  # fewer tokens than this are not worth changing a cache for, or reporting
SPARE_SLOTS = 96  # that a cache holds for drafts


@dataclass(frozen=True, eq=False)
class _Entry:
    caches: SequenceCaches
    tokens: int
    nbytes: int


class _Text(NamedTuple):
    """What a cache holds or once held."""

    owner: tuple[tuple[int, ...], str | None]  # the source and the salt
    tokens: Tokens
    boundaries: Boundaries | None


@dataclass(frozen=True)
class Match:
    """How a prompt compares with the earlier text that shares the most of it."""

    shared: int = 0  # the tokens that they have in common
    cached: int = 0  # the same, for the best text that has not been evicted
    diverges: bool = False  # whether the earlier text goes on in another way
    boundaries: Boundaries | None = None  # the earlier text's


class PrefixCache:
    def __init__(self, model: Abilities, budget: int, page: int, last_only: bool) -> None:
        """`budget` is in bytes. The cache manager enforces it, through `shrink`."""
        self._model, self.budget, self._page, self._last_only = model, budget, page, last_only
        self._entries: list[_Entry] = []  # least recently used first
        self._evicted: deque[_Text] = deque(maxlen=MAX_ENTRIES)  # only to explain later misses
        self._compared: set[Sequence] = set()  # with every entry, so they need not be again

    @property
    def nbytes(self) -> int:
        return sum(entry.nbytes for entry in self._entries)

    @property
    def largest(self) -> int:
        return max((entry.nbytes for entry in self._entries), default=0)

    def clear(self) -> None:
        self._entries = []
        self._evicted.clear()

    def keep(self, caches: SequenceCaches, tokens: int, nbytes: int) -> None:
        older = [] if self._last_only else self._entries
        self._entries = [*older, _Entry(caches, tokens, nbytes)]
        self._compared.clear()
        if len(self._entries) > MAX_ENTRIES:
            self._evict_oldest()

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended, or has lost its caches."""
        self._compared.discard(sequence)

    def evict_half(self) -> bool:
        """Evict the less recently used half of the entries. False if there are none."""
        count = (len(self._entries) + 1) // 2
        for _ in range(count):
            self._evict_oldest()
        return count > 0

    def shrink(self, nbytes: float) -> None:
        """Evict the least recently used entries until the rest take `nbytes`. The last one to go
        loses only as much of its end as is necessary."""
        while self._entries and self.nbytes > nbytes:
            oldest = self._evict_oldest()
            if start := self._start_of(oldest, nbytes - self.nbytes):
                self._entries = [start, *self._entries]

    def longest(self, caches: SequenceCaches, nbytes: float, snapshots: int = 3) -> int:
        """The most tokens of the target's cache that fit in `nbytes`, beside some snapshots."""
        cache = caches.bounded

        def size(tokens: int) -> int:
            snapshot = 0 if cache is None else cache.snapshot_bytes([tokens])
            return self._model.cache_bytes(tokens + SPARE_SLOTS) + snapshots * snapshot

        tokens = max(bisect_right(range(1 << 24), nbytes, key=size) - 1, 0)
        return tokens - tokens % self._page

    def match(self, sequence: Sequence, running: abc.Sequence[SequenceCaches]) -> Match:
        prompt, owner = sequence.tokens.prefix(len(sequence.tokens) - 1), _owner(sequence.caches)
        known = *running, *(entry.caches for entry in reversed(self._entries))
        held = [_text(caches) for caches in known if caches.target]
        best, cached, order = Match(), 0, (0, 0)
        for index, text in enumerate((*held, *self._evicted)):
            shared = text.tokens.shared_length(prompt) if text.owner == owner else 0
            cached = max(cached, shared) if index < len(held) else cached
            if shared and (shared, -len(text.tokens)) > order:
                order = shared, -len(text.tokens)
                diverges = len(prompt) > shared and len(text.tokens) >= shared + MIN_GAIN
                best = Match(shared, 0, diverges, text.boundaries)
        return replace(best, cached=cached)

    def supply(self, sequence: Sequence, running: abc.Sequence[SequenceCaches]) -> bool:
        """Give `sequence` better caches than its own, if some are kept or in use by another."""
        own, found = sequence.caches, None

        def saved(caches: SequenceCaches) -> int:
            if caches.target is None or _owner(caches) != _owner(own):
                return 0
            return len(own.source) + caches.target.reusable(sequence.tokens, self._page)

        entries = [] if sequence in self._compared else self._entries
        self._compared.add(sequence)
        if not (entries or running):
            return False
        best = saved(own) + MIN_GAIN if own.target else 0
        entry = max(reversed(entries), key=lambda entry: saved(entry.caches), default=None)
        if entry and (gain := saved(entry.caches)) > best:
            # Take the entry if the prompt extends it; otherwise fork it.
            extends = self._last_only or gain >= entry.tokens - MIN_GAIN
            fork = None if extends else entry.caches.fork()
            others = [other for other in self._entries if other is not entry]
            self._entries = [*others, entry] if fork else others
            found, best = fork or entry.caches.handed_on(), gain + MIN_GAIN
        if self._last_only:
            self.clear()  # or two caches would be held for one sequence
        donor = max(running, key=saved, default=own)
        if self.budget and saved(donor) > best:
            found = donor.fork() or found
        if not (found and found.target):
            return False
        own.target, own.drafter_states = found.target, found.drafter_states
        reused = saved(own)
        if self._page > 1:
            own.target.rewind(sequence.tokens.prefix(reused - len(own.source)))
        if not sequence.output.started:
            stats = sequence.output.stats
            stats.cached_tokens = min(reused, stats.prompt_tokens) // self._page * self._page
        return True

    def _evict_oldest(self) -> _Entry:
        oldest, *self._entries = self._entries
        text = _text(oldest.caches)
        # An entry that is truncated several times is recorded as evicted only once.
        last = self._evicted[-1] if self._evicted else None
        if not (last and _contains(last, text)):
            self._evicted.append(text)
        return oldest

    def _start_of(self, entry: _Entry, nbytes: float) -> _Entry | None:
        """Cut an entry down to `nbytes`. Its drafters' caches go first."""
        caches, cache = replace(entry.caches, drafter_states={}), entry.caches.bounded
        if nbytes <= 0 or caches.source or not self._model.rolls_back:
            return None
        assert caches.target is not None
        text = caches.target.contents[0]
        length = min(self.longest(caches, nbytes), len(text))
        if cache is not None:
            bare = min(self.longest(caches, nbytes, snapshots=0), len(text))
            length = cache.reachable(length) or cache.reachable(bare)
        if length < MIN_GAIN:
            return None
        caches.target.rewind(text.prefix(length))
        size = self._model.cache_bytes(length + SPARE_SLOTS)
        if cache is not None:
            earlier = (position for position in caches.snapshots if position < length)
            caches.snapshots = affordable(earlier, cache.snapshot_bytes, nbytes - size)
            cache.commit(length, sorted(caches.snapshots))
            size += cache.snapshot_bytes(caches.snapshots)
        return _Entry(caches, length, size)


def _owner(caches: SequenceCaches) -> tuple[tuple[int, ...], str | None]:
    return caches.source, caches.salt


def _text(caches: SequenceCaches) -> _Text:
    assert caches.target is not None
    return _Text(_owner(caches), caches.target.contents[0], caches.boundaries)


def _contains(text: _Text, start: _Text) -> bool:
    return text.owner == start.owner and text.tokens.shared_length(start.tokens) == len(
        start.tokens
    )

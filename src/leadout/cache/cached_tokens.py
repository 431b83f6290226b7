"""Keeps a model's cache consistent with a text and the drafts that branch from it."""

import copy
from collections.abc import Sequence
from typing import Self, cast

from leadout.cache.hidden_states import KeepsHiddenStates
from leadout.cache.protocol import BoundedCache, Forkable
from leadout.cache.tokens import Tokens
from leadout.kernels import Floats, Rows
from leadout.kernels._drafting import Slots
from leadout.model import Abilities, Cache, Model, Span, abilities, run_pass

Job = tuple[Span, Sequence[int]]  # a span, and the wanted rows of its logits

PREFILL_ROWS = Abilities.prefill_rows  # of a drafter


class CachedTokens:
    """Callers say what they want scored. Whatever the cache holds of it is reused, and whatever
    disagrees is dropped, so no cache can go stale."""

    def __init__(self, model: Model, source: Sequence[int]) -> None:
        self._abilities = abilities(model)
        self.snapshots: Sequence[int] = ()  # lengths at which a later request is likely to resume
        self.adopt(Tokens.of(()), model.new_cache(source))

    def missing(self, text: Sequence[int]) -> int:
        """How many tokens of `text`, not counting its last, have yet to be prefilled."""
        length = max(len(text) - 1, 0)
        shared, accepted = self._slots.find(text, length)
        if self._bounded is not None and shared < self._slots.committed:
            shared = self._bounded.reachable(shared)
        return length - shared - len(accepted)

    def reusable(self, text: Sequence[int], page: int = 1) -> int:
        """How many tokens of `text` this cache would save from being prefilled. It is cut back only
        to a multiple of `page`, or else used whole."""
        shared = len(text) - 1 - self.missing(text)
        if not self._abilities.rolls_back:
            return shared if shared == self._slots.length else 0
        if (aligned := shared - shared % page) == shared:
            return shared
        saved = self.reusable(Tokens.of(text).prefix(aligned + 1))
        return shared if saved < aligned and shared >= self._slots.committed else saved

    def rewind(self, text: Tokens) -> None:
        """Drop all that is not in `text`."""
        self._slots.rewind(text, self._keep)

    def shared_length(self, text: Tokens) -> int:
        """How far `text` agrees with the cached text, even if the cache cannot go back there."""
        return self._slots.trunk.shared_length(text)

    @property
    def contents(self) -> tuple[Tokens, Cache]:
        """The committed text, and the model's cache, which has it in its first slots."""
        return self._slots.trunk, self._cache

    def adopt(self, text: Tokens, cache: Cache) -> None:
        """Take over another cache of the same model, which holds exactly `text`."""
        self._use(cache, Slots(text, self._abilities.trees))

    def fork(self) -> Self | None:
        """An independent copy, if the model can make one."""
        if not isinstance(self._cache, Forkable):
            return None
        twin = copy.copy(self)
        twin._use(self._cache.fork(), self._slots.copy())
        return twin

    def prefill(self, text: Sequence[int], rows: int | None = None) -> Span:
        """The next chunk of what is missing."""
        base = Tokens.of(text).prefix(len(text) - 1)
        start = self._slots.prefill(base, rows or self._abilities.prefill_rows, self._keep)
        self._commit()
        end = self._slots.length
        return Span(self._cache, base[start:end], range(start - 1, end - 1), scored=0)

    def score(self, text: Sequence[int], paths: Sequence[Sequence[int]]) -> tuple[Span, list[int]]:
        """A span whose logits follow `text` plus each path, and the scored row for each."""
        tokens, parents, scored, rows, moves_text = self._slots.score(text, paths, self._keep)
        if moves_text:
            self._commit()
        return Span(self._cache, tokens, parents, scored), rows

    def hidden(self, text: Sequence[int], start: int) -> Floats | None:
        """The kept hidden states of `text` from `start` on, or None if some are not cached."""
        slots = self._slots_of(text, start)
        return None if slots is None else cast(KeepsHiddenStates, self._cache).hidden[slots]

    def joined_states(self, text: Sequence[int], start: int, layers: Sequence[int]) -> Rows | None:
        """The same, with those of the tapped `layers` side by side. They may be on a GPU."""
        if (slots := self._slots_of(text, start)) is None:
            return None
        return cast(KeepsHiddenStates, self._cache).hidden.joined(slots, layers)

    def resolve(self, first: int, ids: Sequence[int]) -> None:
        """Learn the ids of a step's pending tokens."""
        self._slots.resolve(first, ids)

    def settled(self, text: Sequence[int]) -> Cache | None:
        """The model's cache with `text` in its first slots, or None if some of it is not cached."""
        text = Tokens.of(text)
        shared = self.shared_length(text)
        if shared < self._slots.committed:  # a sliding window may have freed those slots
            return None
        if shared < len(text):
            self.rewind(text)
        return self._cache if self._slots.committed == len(text) else None

    def _slots_of(self, text: Sequence[int], start: int) -> list[int] | None:
        shared, accepted = self._slots.find(text, len(text))
        if shared + len(accepted) < len(text):
            return None
        return [*range(start, shared), *accepted[max(start - shared, 0) :]]

    def _use(self, cache: Cache, slots: Slots) -> None:
        self._cache, self._slots = cache, slots
        self._bounded = cache if isinstance(cache, BoundedCache) else None

    def _commit(self) -> None:
        if self._bounded is not None:
            length, wanted = self._slots.committed, self.snapshots
            if wanted and max(wanted) > length:
                wanted = [at for at in wanted if at <= length]
            self._bounded.commit(length, wanted)

    def _keep(self, length: int, slots: list[int]) -> int:
        if self._bounded is not None:
            return self._bounded.keep(length, slots)
        self._cache.keep(length, slots)
        return length


def hidden_states_of(
    model: Model, text: Sequence[int], cache: CachedTokens | None = None
) -> Floats:
    """The hidden states at all but the last token. Prefills what `cache` lacks."""
    cache, text = cache or CachedTokens(model, ()), Tokens.of(text)
    while cache.missing(text):
        model.forward([cache.prefill(text)])
    states = cache.hidden(text[:-1], 0)
    assert states is not None
    return states


def score_together(model: Model, jobs: Sequence[Job]) -> list[list[Floats]]:
    """Run the spans in one pass, and return the logits at each job's rows."""
    logits = run_pass(model, [span for span, _ in jobs])
    results, start = [], 0
    for span, rows in jobs:
        results.append([logits.row(start + row) for row in rows])
        start += span.scored
    return results

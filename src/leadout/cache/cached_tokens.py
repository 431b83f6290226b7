"""Keeps a model's cache in step with a text and the drafts that branch from it."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self, cast

from leadout.cache.hidden_states import KeepsHiddenStates
from leadout.cache.protocol import BoundedCache, Forkable
from leadout.cache.tokens import Path, Tokens
from leadout.kernels import Floats
from leadout.model import Abilities, Cache, Model, Span, abilities, run_pass

Job = tuple[Span, Sequence[int]]  # and the rows of its logits that are wanted

PREFILL_ROWS = Abilities.prefill_rows  # of a drafter
# Rejected drafts may pile up this far while no token is committed, as under beam search.
MAX_DEAD_SLOTS = 96


class CachedTokens:
    """Callers say what they want scored. Whatever the cache holds of it is reused, and whatever
    disagrees is dropped, so no cache can go stale."""

    def __init__(self, model: Model, source: Sequence[int]) -> None:
        self._cache = model.new_cache(source)
        self._abilities = abilities(model)
        self.snapshots: Sequence[int] = ()  # lengths that a later request is likely to go back to
        self._trunk = Tokens.of(())
        self._branches: dict[tuple[int, int], int] = {}  # (parent's slot, token): slot
        self._length = 0
        self._live = 0  # the length after rejected drafts were last dropped

    def missing(self, text: Sequence[int]) -> int:
        """How many tokens of `text`, not counting its last, have yet to be prefilled."""
        base = Tokens.of(text).prefix(len(text) - 1)
        shared = self._trunk.shared_length(base)
        if shared == len(self._trunk):
            shared += sum(1 for _ in self._follow(shared - 1, base, shared))
        elif isinstance(self._cache, BoundedCache):
            shared = self._cache.reachable(shared)
        return len(base) - shared

    def reusable(self, text: Sequence[int], page: int = 1) -> int:
        """How many tokens of a new text this cache would save, if it may go back only to a
        multiple of `page`. One that cannot go back there can still be used whole."""
        shared = len(text) - 1 - self.missing(text)
        if not self._abilities.rolls_back:
            return shared if shared == self._length else 0
        if (aligned := shared - shared % page) == shared:
            return shared
        saved = self.reusable(Tokens.of(text).prefix(aligned + 1))
        return shared if saved < aligned and shared >= len(self._trunk) else saved

    def rewind(self, text: Tokens) -> None:
        """Drop all that is not in `text`."""
        self._keep(text, ())

    def shared_length(self, text: Tokens) -> int:
        """How far `text` agrees with the cached text, even if the cache cannot go back there."""
        return self._trunk.shared_length(text)

    @property
    def contents(self) -> tuple[Tokens, Cache]:
        """The committed text, and the model's cache, which has it in its first slots."""
        return self._trunk, self._cache

    def adopt(self, text: Tokens, cache: Cache) -> None:
        """Go on from another cache of the same model, which holds just `text`."""
        self._cache, self._trunk, self._branches = cache, text, {}
        self._length = self._live = len(text)

    def fork(self) -> Self | None:
        """An independent copy, if the model can make one."""
        if not isinstance(self._cache, Forkable):
            return None
        twin = copy.copy(self)
        twin._cache, twin._branches = self._cache.fork(), {**self._branches}
        return twin

    def prefill(self, text: Sequence[int], rows: int | None = None) -> Span:
        """The next chunk of what is missing."""
        base = Tokens.of(text).prefix(len(text) - 1)
        self._keep(base, ())
        start = len(self._trunk)
        self._commit(base.prefix(start + (rows or self._abilities.prefill_rows)))
        self._length = self._live = len(self._trunk)
        return Span(self._cache, self._trunk[start:], range(start - 1, self._length - 1), scored=0)

    def score(self, text: Sequence[int], paths: Sequence[Path]) -> tuple[Span, list[int]]:
        """A span whose logits follow `text` plus each path, and the scored row for each."""
        base, last = Tokens.of(text).prefix(len(text) - 1), text[-1]
        walks = [(last, *path) for path in paths]
        same_text = self._trunk.equals(base)
        if not self._abilities.trees:  # a token that is scored again must replace its old slot
            self._keep(base, [min(walks, key=len)])
        elif not same_text or self._length > self._live + MAX_DEAD_SLOTS:
            self._keep(base, walks)
        start, tokens = self._length, base[len(self._trunk) :]
        parents = list(range(start - 1, start + len(tokens) - 1))
        self._commit(base)
        rows = []
        for walk in walks:
            parent = len(base) - 1
            for depth, token in enumerate(walk, 1):
                slot = self._branches.get((parent, token), -1)
                # Logits are not kept, so a wanted token is scored again even if it is cached.
                if slot < 0 or (slot < start and depth == len(walk)):
                    slot = start + len(tokens)
                    self._branches.setdefault((parent, token), slot)
                    tokens.append(token)
                    parents.append(parent)
                parent = slot
            rows.append(parent - start)
        self._length += len(tokens)
        first = min(rows)
        return Span(self._cache, tokens, parents, len(tokens) - first), [r - first for r in rows]

    def hidden(self, text: Sequence[int], start: int) -> Floats | None:
        """A tapped model's states at `text` from `start` on, or None if some are not cached."""
        text = Tokens.of(text)
        shared, accepted = self._trunk.shared_length(text), list[int]()
        if shared == len(self._trunk):
            accepted = [slot for slot, _, _ in self._follow(shared - 1, text, shared)]
        if shared + len(accepted) < len(text):
            return None
        slots = [*range(start, shared), *accepted[max(start - shared, 0) :]]
        return cast(KeepsHiddenStates, self._cache).hidden[slots]

    def settled(self, text: Sequence[int]) -> Cache | None:
        """The model's cache with `text` in its first slots, or None if some of it is not cached."""
        text = Tokens.of(text)
        shared = self._trunk.shared_length(text)
        if shared < len(self._trunk):  # a window may have moved on
            return None
        if shared < len(text):
            self._keep(text, ())
        return self._cache if len(self._trunk) == len(text) else None

    def _commit(self, trunk: Tokens) -> None:
        self._trunk = trunk
        if isinstance(self._cache, BoundedCache):
            self._cache.commit(len(trunk), [at for at in self.snapshots if at <= len(trunk)])

    def _follow(
        self, slot: int, tokens: Sequence[int], start: int = 0
    ) -> Iterator[tuple[int, int, int]]:
        """(slot, parent, token) for as many of `tokens[start:]` as are cached after `slot`."""
        for token in tokens[start : start + len(self._branches)]:
            if (child := self._branches.get((slot, token))) is None:
                return
            yield child, slot, token
            slot = child

    def _keep(self, base: Tokens, walks: Sequence[Path]) -> None:
        """Drop all that is neither in `base` nor on the way to the end of a walk."""
        shared = self._trunk.shared_length(base)
        accepted, branches = [], []
        if shared == len(self._trunk):
            accepted = [slot for slot, _, _ in self._follow(shared - 1, base, shared)]
            if shared + len(accepted) == len(base):
                tip = accepted[-1] if accepted else shared - 1
                branches = sorted({link for w in walks for link in self._follow(tip, w[:-1])})
        kept = accepted + [slot for slot, _, _ in branches]
        if isinstance(self._cache, BoundedCache):
            shared = self._cache.keep(shared, kept)  # short only within the trunk, so kept is empty
        else:
            self._cache.keep(shared, kept)
        self._trunk = base.prefix(shared + len(accepted))
        new = {slot: shared + index for index, slot in enumerate(kept)}
        self._branches = {(new.get(up, up), token): new[slot] for slot, up, token in branches}
        self._length = self._live = shared + len(kept)


def hidden_states_of(
    model: Model, text: Sequence[int], cache: CachedTokens | None = None
) -> Floats:
    """A tapped model's states at all but the last token. It prefills what `cache` lacks."""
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

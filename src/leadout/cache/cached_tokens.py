"""Keeps a model's cache in step with a text and the guesses that branch from it."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, Self, cast

from leadout.errors import LeadoutError
from leadout.kernels import Floats
from leadout.model import Model, Span, abilities

Path = tuple[int, ...]

# Enough rows for a pass to be bound by arithmetic, few enough for Ctrl-C to answer soon.
PREFILL_ROWS = 144
# Guesses may pile up this far while the text stands still, as it does under beam search.
MAX_DEAD_SLOTS = 96


class CachedTokens:
    """Callers say what they want scored. Whatever the cache holds of it is reused, and whatever
    disagrees is dropped, so no cache can go stale."""

    def __init__(self, model: Model, source: Sequence[int]) -> None:
        self._cache = model.new_cache(source)
        self._abilities = abilities(model)
        self._trunk: list[int] = []
        self._branches: dict[tuple[int, int], int] = {}  # (parent's slot, token): slot
        self._length = 0
        self._live = 0  # the length after the last clearing out

    def missing(self, text: Sequence[int]) -> int:
        """How many tokens of `text`, but for its last, are yet to be read."""
        base = list(text[:-1])
        shared = shared_length(self._trunk, base)
        if shared == len(self._trunk):
            shared += sum(1 for _ in self._follow(shared - 1, base[shared:]))
        return len(base) - shared

    def reusable(self, text: Sequence[int]) -> int:
        """How many tokens of a new text this cache would save."""
        shared = len(text) - 1 - self.missing(text)
        return shared if self._abilities.rolls_back or shared == self._length else 0

    def fork(self) -> Self | None:
        """An independent copy, if the model can make one."""
        if not hasattr(self._cache, "fork"):
            return None
        twin = copy.copy(self)
        twin._cache = self._cache.fork()
        twin._trunk, twin._branches = [*self._trunk], {**self._branches}
        return twin

    def prefill(self, text: Sequence[int], rows: int = PREFILL_ROWS) -> Span:
        """The next chunk of what is missing."""
        self._keep(list(text[:-1]), ())
        start = len(self._trunk)
        tokens = text[start : min(start + rows, len(text) - 1)]
        self._trunk += tokens
        self._length = self._live = len(self._trunk)
        return Span(self._cache, tokens, range(start - 1, self._length - 1), scored=0)

    def score(self, text: Sequence[int], paths: Sequence[Path]) -> tuple[Span, list[int]]:
        """A span whose logits follow `text` plus each path, and the scored row for each."""
        base, walks = list(text[:-1]), [(text[-1], *path) for path in paths]
        if not self._abilities.trees:  # what is read again must not lie beside its old self
            self._keep(base, [min(walks, key=len)])
        elif self._trunk != base or self._length > self._live + MAX_DEAD_SLOTS:
            self._keep(base, walks)
        start = self._length
        tokens = base[len(self._trunk) :]
        parents = list(range(start - 1, start + len(tokens) - 1))
        self._trunk = base
        rows = []
        for walk in walks:
            parent = len(base) - 1
            for depth, token in enumerate(walk, 1):
                slot = self._branches.get((parent, token), -1)
                # Logits are not kept, so a wanted token is read again even if it is cached.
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
        """A tapped model's states at `text` from `start` on, unless it has yet to read some."""
        shared = shared_length(self._trunk, list(text))
        slots = [*range(shared)]
        if shared == len(self._trunk):
            slots += (slot for slot, _, _ in self._follow(shared - 1, text[shared:]))
        return cast(Any, self._cache).hidden[slots[start:]] if len(slots) == len(text) else None

    def drew(self, tokens: Sequence[int]) -> None:
        """The model itself has drawn these tokens, and added them after the last span's end."""
        for slot, token in enumerate(tokens, self._length):
            self._branches[slot - 1, token] = slot
        self._length += len(tokens)

    def _follow(self, slot: int, tokens: Sequence[int]) -> Iterator[tuple[int, int, int]]:
        """(slot, parent, token) for as many of `tokens` as are cached after `slot`."""
        for token in tokens:
            if (child := self._branches.get((slot, token))) is None:
                return
            yield child, slot, token
            slot = child

    def _keep(self, base: list[int], walks: Sequence[Path]) -> None:
        """Drop all that is neither in `base` nor on the way to the end of a walk."""
        shared = shared_length(self._trunk, base)
        kept, branches = [], []
        if shared == len(self._trunk):
            kept = [slot for slot, _, _ in self._follow(shared - 1, base[shared:])]
            if shared + len(kept) == len(base):
                tip = kept[-1] if kept else shared - 1
                branches = sorted({link for w in walks for link in self._follow(tip, w[:-1])})
        self._trunk = base[: shared + len(kept)]
        kept += [slot for slot, _, _ in branches]
        self._cache.keep(shared, kept)
        new = {slot: shared + index for index, slot in enumerate(kept)}
        self._branches = {(new.get(up, up), token): new[slot] for slot, up, token in branches}
        self._length = self._live = shared + len(kept)


def shared_length(a: list[int], b: list[int]) -> int:
    shortest = min(len(a), len(b))
    if a[:shortest] == b[:shortest]:
        return shortest
    return next(index for index in range(shortest) if a[index] != b[index])


def hidden_states_of(
    model: Model, text: Sequence[int], cache: CachedTokens | None = None
) -> Floats:
    """A tapped model's states at all but the last token. It reads what `cache` lacks."""
    cache = cache or CachedTokens(model, ())
    while cache.missing(text):
        model.forward([cache.prefill(text)])
    states = cache.hidden(text[:-1], 0)
    assert states is not None
    return states


def score_together(model: Model, jobs: Sequence[tuple[Span, Sequence[int]]]) -> list[list[Floats]]:
    """Run the spans in one pass, and return the logits at each job's rows."""
    logits = model.forward([span for span, _ in jobs])
    expected = sum(span.scored for span, _ in jobs), model.vocab_size
    if getattr(logits, "shape", None) != expected or logits.dtype != "float32":
        raise LeadoutError(f"the model's forward() must return a float32 array of shape {expected}")
    results, start = [], 0
    for span, rows in jobs:
        results.append([logits[start + row] for row in rows])
        start += span.scored
    return results

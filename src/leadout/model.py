"""What the engine asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from leadout.kernels import Floats
from leadout.machine import available_memory


class Cache(Protocol):
    """One sequence's tokens so far. Each takes the next slot, counting from 0.

    With a method `fork()`, which returns an independent copy, it can serve many requests' prefixes.
    """

    def keep(self, length: int, slots: Sequence[int] = ()) -> object:
        """Keep the first `length` slots, then `slots` (rising, with ancestors), renumbered."""


@dataclass(frozen=True)
class Span:
    """New tokens for one cache. A token sees only its ancestors; their count is its position."""

    cache: Cache
    tokens: Sequence[int]
    parents: Sequence[int]  # the slot that each token follows, or -1 for the first
    scored: int  # logits are wanted for this many of the last tokens


@runtime_checkable
class Model(Protocol):
    @property
    def vocab_size(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    def new_cache(self, source: Sequence[int]) -> Cache:
        """An empty cache. `source` is the prompt for an encoder-decoder, and otherwise empty."""

    def forward(self, spans: Sequence[Span]) -> Floats:
        """Add the spans to their caches, and return [scored rows of all spans, vocab_size]."""


class Abilities:
    """A model's optional members, with their defaults. leadout's own models subclass this."""

    trees = True  # whether a span may branch
    rolls_back = True  # whether `Cache.keep` may drop slots
    cache_bytes_per_token = 0

    def cache_bytes(self, tokens: int) -> int:
        return tokens * self.cache_bytes_per_token

    def free_memory(self) -> int:
        """The bytes that are free in the memory that holds the model's caches."""
        return available_memory()


def abilities(model: Model) -> Abilities:
    if isinstance(model, Abilities):
        return model
    stated = Abilities()  # a user's model has those of the members that it chooses to
    for name in ("trees", "rolls_back", "cache_bytes_per_token"):
        setattr(stated, name, getattr(model, name, getattr(stated, name)))
    return stated

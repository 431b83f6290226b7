"""What the engine asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Protocol, runtime_checkable

from leadout.kernels import Floats


class Cache(Protocol):
    """One sequence's tokens so far. Each takes the next slot, counting from 0.

    With a method `fork()`, which returns an independent copy, it can serve many requests' prefixes.
    """

    def keep(self, length: int, slots: Sequence[int] = ()) -> None:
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


@dataclass(frozen=True)
class Abilities:
    """What a model may say of itself, in attributes of these names."""

    trees: bool = True  # whether a span may branch
    rolls_back: bool = True  # whether `Cache.keep` may drop slots
    cache_bytes_per_token: int = 0


def abilities(model: Model) -> Abilities:
    stated = (item.name for item in fields(Abilities) if hasattr(model, item.name))
    return Abilities(**{name: getattr(model, name) for name in stated})

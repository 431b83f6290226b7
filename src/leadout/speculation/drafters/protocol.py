"""What the engine asks of a drafter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from numpy.typing import ArrayLike

from leadout.kernels import Floats


@dataclass(frozen=True)
class Draft:
    """Guesses at what follows a query: a chain, or with `parents` a tree."""

    tokens: Sequence[int] = ()
    # For each token, how likely it is to be right if those before it are. The engine calibrates it.
    confidence: Sequence[float] | None = None
    # For each token, the index of the earlier one that it follows, or -1.
    parents: Sequence[int] | None = None
    # For each token, the distribution (q) that it was drawn from. None counts as one-hot.
    probs: Sequence[Floats] | None = None


@dataclass(frozen=True)
class Query:
    """A place in one request's text from which the engine wants guesses."""

    tokens: list[int]  # the prompt and the answer so far, then `drafted` guesses
    drafted: int
    prompt_length: int
    limit: int  # no chain longer than this is used
    source: Sequence[int]  # an encoder-decoder's prompt; otherwise empty
    state: dict[str, Any]  # the drafter's own, shared by the queries on one sequence
    # Turns logits for the next token into a draft, with the request's settings, rule and noise.
    guess: Callable[[ArrayLike], Draft]
    # For heads: the target's states at some of the committed tokens, from a place on.
    _hidden: Callable[[Sequence[int], int], Floats | None] | None = None


@runtime_checkable
class Drafter(Protocol):
    def propose(self, queries: Sequence[Query]) -> Sequence[Draft]:
        """A draft for each query. The engine asks again further on for as long as that pays."""


@dataclass(frozen=True)
class Drafts:
    drafters: Sequence[Drafter]  # cheapest first
    description: str
    weight_bytes: int = 0

"""What the engine asks of a drafter."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from itertools import islice
from numbers import Integral
from typing import Any, Protocol, cast, runtime_checkable

from numpy.typing import ArrayLike

from leadout.cache.tokens import Path, Tokens
from leadout.errors import LeadoutError
from leadout.kernels import Device, Floats, Rows
from leadout.kernels._drafting import TreeDrafter, split
from leadout.logits import DeviceRow, Ranked, SparseLogits
from leadout.model import Cache, Model, abilities
from leadout.speculation.tree import Tree


@dataclass(slots=True)
class Draft:
    """Tokens that may follow a query: a chain, or with `parents` a tree."""

    tokens: Sequence[int] = ()
    # For each token, how likely it is to be right if those before it are. The engine calibrates it.
    confidence: Sequence[float] | None = None
    # For each token, the index of the earlier one that it follows, or -1.
    parents: Sequence[int] | None = None
    # For each token, the distribution (q) that it was drawn from. None counts as one-hot.
    probs: Sequence[Floats] | None = None


NO_DRAFT = Draft()


@dataclass(slots=True)
class PendingDraft(Draft):
    """Drafts that a GPU has yet to choose. See draft_queue.py."""

    levels: Sequence[Sequence[int]] = ()  # the pending tokens for each depth, best first


class TargetState(Protocol):
    """What the target has cached for a sequence."""

    def hidden(self, text: Sequence[int], start: int) -> Floats | None:
        """[token, tapped layer, width] for `text` from `start` on, or None if it is not cached."""

    def joined_states(self, text: Sequence[int], start: int, layers: Sequence[int]) -> Rows | None:
        """The same, with those of the tapped `layers` side by side. They may be on a GPU."""

    def settled(self, text: Sequence[int]) -> Cache | None:
        """The target's cache with `text` in its first slots, to be read and not changed."""


@dataclass(slots=True)
class Query:
    """A place in one sequence after which the engine wants drafts."""

    # The prompt and the answer so far, then `drafted` drafts. A user's drafter gets a list.
    tokens: Sequence[int]
    drafted: int
    prompt_length: int
    limit: int  # no chain longer than this is used
    source: Sequence[int]  # an encoder-decoder's prompt; otherwise empty
    state: dict[str, Any]  # the drafter's own, shared by the queries on one sequence
    # Turns logits for the next token into a draft, with the request's settings, rule and noise.
    guess: Callable[[ArrayLike], Draft]
    _target: TargetState | None = None  # given to the drafters that declare that they read it
    _needs_probs: bool = False  # whether the acceptance rule reads q, which then shapes the text
    # As `guess`, for the token after some more drafts. A block drafter needs it.
    _guess_after: Callable[[Path, ArrayLike], Draft] | None = None


@runtime_checkable
class Drafter(Protocol):
    def propose(self, queries: Sequence[Query]) -> Sequence[Draft]:
        """A draft for each query. The engine queries again further on for as long as that pays."""


class OutputLayer(Protocol):
    """A drafter's last layer, which may score only part of the vocabulary."""

    nbytes: int  # beyond those of the matrix that it was made from

    def score(self, states: Floats, queries: Sequence[Query]) -> list[SparseLogits]:
        """`queries` has, for each row of final states, a query on that row's sequence."""

    @property
    def queue(self) -> Callable[[Rows, Sequence[Query]], list[DeviceRow]] | None:
        """On a GPU, a `score` that does not wait. None if the host computes the layer."""


@dataclass(frozen=True)
class Reads:
    """What a drafter reads of the target. Every drafter reads the tokens."""

    candidates: int = 0  # this many of each scored row's likeliest tokens, through `observe`
    hidden_layers: Sequence[int] = ()  # the inputs of these layers, through a query
    keys_and_values: bool = False  # through a query
    whole_text: bool = True  # if not, its queries hold only an excerpt of a long text


class DeclaredDrafter(ABC):
    """A drafter that says what it reads and how it drafts, so that the engine can schedule it and
    the planner can price it. All of leadout's own are of this kind."""

    reads = Reads()
    block = 1  # above 1, a call drafts this many tokens, and only after the committed text
    model: Model | None = None  # the draft model that it runs, if any
    # Whether it is loaded only when available. A seed's text must then not depend on it.
    optional = False
    # The GPU on which it can draft without a wait. It does so for queries that have a queue.
    queue_device: Device | None = None
    needs_cheap_rows = False  # whether it is skipped in steps where a wide tree would not pay
    # Set by a drafter that is cheap enough to consult at every tree node, in place of `propose`. It
    # takes a sequence's state and source, and returns the C++ object that the planner consults.
    in_tree: Callable[[dict[str, Any], Sequence[int]], TreeDrafter] | None = None

    @abstractmethod
    def propose(self, queries: Sequence[Query]) -> Sequence[Draft]: ...

    def cache_bytes(self, tokens: int) -> int:
        return abilities(self.model).cache_bytes(tokens) if self.model else 0

    def missing(self, text: Tokens, state: dict[str, Any]) -> int:
        """How many tokens it must prefill before it can draft after `text`."""
        return 0

    def prefill(self, query: Query) -> None:  # noqa: B027 - most drafters have no cache
        """Prefill one chunk of what is missing."""

    def observe(self, tree: Tree, rows: Sequence[Ranked], state: dict[str, Any]) -> None:  # noqa: B027
        """Learn from the target's likeliest tokens after each of the tree's scored nodes."""


class UserDrafter(DeclaredDrafter):
    """Wraps a user's `Drafter`, which reads only tokens and gets its own copy of them."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def propose(self, queries: Sequence[Query]) -> Sequence[Draft]:
        drafts = self._drafter.propose([replace(q, tokens=[*q.tokens]) for q in queries])
        if not isinstance(drafts, Sequence) or len(drafts) != len(queries):
            raise LeadoutError("a drafter's propose() must return a list, with a Draft per query")
        return [_checked(draft, query.limit) for draft, query in zip(drafts, queries, strict=True)]


def _checked(draft: object, limit: int) -> Draft:
    """A user's draft, cut to a length that could be used, and holding only numbers."""
    if not isinstance(draft, Draft):
        raise LeadoutError(f"a drafter must propose leadout.Draft, not {type(draft).__name__}")
    if not isinstance(draft.tokens, Sized):
        raise LeadoutError("a draft's tokens must be a list of ids, which may be empty")
    lists: dict[str, Any] = {}
    for name in ("tokens", "confidence", "parents", "probs"):
        if (values := getattr(draft, name)) is None:
            continue
        if not isinstance(values, Sized) or len(values) != len(draft.tokens):
            raise LeadoutError(f"a draft's {name} must have one entry for each of its tokens")
        lists[name] = [*islice(cast(Iterable[Any], values), 8 * (limit + 12))]
    for name in {"tokens", "parents"} & lists.keys():
        lists[name] = [_index(value) for value in lists[name]]
    if "confidence" in lists:
        lists["confidence"] = [float(c) if 0 <= c <= 1 else math.nan for c in lists["confidence"]]
    return Draft(**lists)


def _index(value: Any) -> int:
    """An integer index. Any other value becomes -2, which is neither a token nor a parent."""
    return int(value) if isinstance(value, int | Integral) and -1 <= int(value) < 2**31 else -2


@dataclass(frozen=True)
class Drafts:
    """The drafters that were loaded for a target."""

    drafters: Sequence[DeclaredDrafter]  # cheapest first; the last drafts when a chain is wanted
    description: str
    weight_bytes: int = 0
    has_own_head: bool = False  # whether the last is a head that was published for this target


def by_sequence(queries: Sequence[Query]) -> list[list[int]]:
    """The indices of the queries, grouped by the sequence that they are about."""
    groups: dict[int, list[int]] = {}
    for index, query in enumerate(queries):
        groups.setdefault(id(query.state), []).append(index)
    return [*groups.values()]


def split_drafts(query: Query) -> tuple[Tokens, tuple[int, ...]]:
    """A query's committed text, and the drafts after it."""
    return split(query.tokens, query.drafted)

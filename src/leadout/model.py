"""What the engine asks of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from leadout.errors import LeadoutError
from leadout.kernels import Device, Floats, PendingTokens
from leadout.logits import HostLogits, Logits
from leadout.machine import available_memory


class Cache(Protocol):
    """One sequence's tokens so far. Each takes the next slot, counting from 0.

    With a method `fork()`, which returns an independent copy, it can serve many requests' prefixes.
    """

    def keep(self, length: int, slots: Sequence[int] = ()) -> object:
        """Keep the first `length` slots, then `slots` (rising, with ancestors), renumbered."""


@dataclass(slots=True)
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


ForwardOnDevice = Callable[[Sequence[Span], PendingTokens | None], Logits]


class Abilities:
    """The one record of what a model can do. leadout's own models subclass it, and override the
    defaults, which describe a Model that a user wrote."""

    trees = True  # whether a span may branch
    rolls_back = True  # whether `Cache.keep` may drop slots
    # How many layers' inputs a head can read. If there are any, the model is a `Tappable`.
    layers = 0
    tree_rows = 64  # the most rows of one sequence's draft tree
    # The most tokens that one pass prefills. On a CPU, this many make a pass compute-bound, while
    # Ctrl-C still responds quickly.
    prefill_rows = 144
    cache_bytes_per_token = 0
    # Whether it runs on leadout's kernels. Then its bits do not depend on the batch, its prefixes
    # can be stored, and every kind of head runs beside it.
    native = False
    # A `forward` that leaves the logits on a device. The engine calls it in place of `forward`.
    forward_on_device: ForwardOnDevice | None = None
    # The GPU that runs the whole pass. Only then does `forward_on_device` get pending tokens.
    queue_device: Device | None = None

    def cache_bytes(self, tokens: int) -> int:
        return tokens * self.cache_bytes_per_token

    def free_memory(self) -> int:
        """The bytes that are free in the memory that holds the model's caches."""
        return available_memory()


def abilities(model: Model) -> Abilities:
    if isinstance(model, Abilities):
        return model
    stated = Abilities()  # a user's model may state any of these members
    for name in ("trees", "rolls_back", "cache_bytes_per_token"):
        setattr(stated, name, getattr(model, name, getattr(stated, name)))
    return stated


def run_pass(model: Model, spans: Sequence[Span], pending: PendingTokens | None = None) -> Logits:
    if isinstance(model, Abilities):
        on_device = model.forward_on_device
        return on_device(spans, pending) if on_device else HostLogits(model.forward(spans))
    logits = model.forward(spans)
    expected = sum(span.scored for span in spans), model.vocab_size
    if getattr(logits, "shape", None) != expected or logits.dtype != "float32":
        raise LeadoutError(f"the model's forward() must return a float32 array of shape {expected}")
    return HostLogits(logits)


class BackendModel(Abilities):
    """What leadout's own backends say about a loaded model, for notes and reports. The defaults
    apply to a `Model` that a user wrote."""

    backend = "own"
    device = "cpu"
    weight_format: str | None = None  # of most of the weights
    weight_bytes = 0
    pass_bytes: int | None = None  # of weights that a pass of one row reads


def describe(model: Model) -> BackendModel:
    return model if isinstance(model, BackendModel) else BackendModel()

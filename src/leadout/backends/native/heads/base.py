"""The interface of a head, and the checks that all kinds of head share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from leadout.backends.native.config import Config
from leadout.backends.native.model import NativeModel
from leadout.backends.native.shortlist import Ids, Trimming
from leadout.backends.native.weights import Weights
from leadout.cache.paged import PagedCache, cache_bytes, queue_spans, run_spans
from leadout.checkpoints import Checkpoint
from leadout.checkpoints.files import quoted
from leadout.errors import LeadoutError
from leadout.kernels import (
    CacheLayout,
    DeviceMatrix,
    Floats,
    Pass,
    PendingTokens,
    ResidentRows,
    Rows,
)
from leadout.logits import DeviceRow, SparseLogits
from leadout.model import Span
from leadout.speculation.drafters.protocol import DeclaredDrafter, OutputLayer, Query

MAX_LAYERS_READ = 16
# Two models with one tokenizer may pad their vocabularies differently, by up to this many tokens.
MAX_PADDING = 1024


@dataclass(frozen=True)
class HeadTarget:
    name: str
    model: NativeModel
    trimming: Trimming


class NativeHead(ABC):
    """The constructor reads only the config, and refuses a head that does not fit the target."""

    label: str  # the kind of head, as it is shown to users
    is_models_own = False  # whether the kind is trained and published with its model
    output: OutputLayer  # set by `load`

    def __init__(self, checkpoint: Checkpoint, target: HeadTarget) -> None:
        self.checkpoint, self.target, self.device = checkpoint, target, target.model.kernels

    @abstractmethod
    def load(self, weights: Weights) -> DeclaredDrafter:
        """Record the head's passes, and make the target keep the states that the head reads."""

    def require_same(self, what: str, own: object, targets: object) -> None:
        if own != targets:
            self.refuse(f"its {what} is {own}, and the model's is {targets}")

    def require_vocabulary(self, size: int) -> None:
        if abs(size - self.target.model.vocab_size) > MAX_PADDING:
            self.require_same("vocabulary size", size, self.target.model.vocab_size)

    def refuse(self, mismatch: str) -> NoReturn:
        raise LeadoutError(
            f"{self.checkpoint.name} is a head for another model than {self.target.name}: "
            f"{mismatch}; use a head that was trained for this one"
        )

    def own_embedding(self, weights: Weights, rows: int, width: int) -> DeviceMatrix | None:
        """The head's own embedding table, if it has one that covers the target's vocabulary."""
        if "embed_tokens.weight" not in weights:
            return None
        if rows < self.target.model.vocab_size:
            self.require_same("vocabulary size", rows, self.target.model.vocab_size)
        return weights.table("embed_tokens", rows, width)


class LayerHead(NativeHead):
    """A head of one layer with a cache of its own, which `HeadDrafter` runs."""

    layout: CacheLayout
    recorded: Pass  # from a row of hidden states to the final state, and to the output

    @property
    def cache_bytes_per_token(self) -> int:
        return cache_bytes(self.layout, 1)

    def new_cache(self) -> PagedCache:
        return PagedCache(self.device, self.layout)

    def forward(
        self, spans: Sequence[Span], hidden: Floats, queries: Sequence[Query]
    ) -> tuple[list[SparseLogits], Floats]:
        finals, outputs = run_spans(self.recorded, spans, hidden)
        return self.output.score(finals, queries), outputs

    def queue(
        self, spans: Sequence[Span], hidden: Rows, queries: Sequence[Query], pending: PendingTokens
    ) -> tuple[list[DeviceRow], ResidentRows]:
        finals, outputs = queue_spans(self.recorded, spans, hidden, pending=pending)
        assert self.output.queue
        return self.output.queue(finals, queries), outputs


def head_config(values: Mapping[str, Any], name: str) -> Config:
    return Config(values, name, way_out="choose another draft")


def layer_config(config: Config) -> Config:
    """vLLM's speculators nest the config of a head's layers."""
    nested = config.get("transformer_layer_config") is not None
    return config.section("transformer_layer_config") if nested else config


def layers_read(config: Config, key: str, shift: int, count: int) -> list[int] | None:
    """The layers, of `count`, whose inputs a head reads. `shift` is 1 if the key names outputs."""
    if (ids := config.get(key)) is None:
        return None
    is_list = isinstance(ids, list) and 0 < len(ids) <= MAX_LAYERS_READ
    if not is_list or any(type(i) is not int or not 0 <= i + shift < count for i in ids):
        config.invalid(key, "a list of the target's layers")
    return [index + shift for index in ids]


def require_known_tensors(checkpoint: Checkpoint, known: Collection[str], kind: str) -> None:
    """An unused tensor means an unknown variant of the head, which would run but draft badly."""
    if unknown := {*checkpoint.tensor_names} - {*known, "embed_tokens.weight", "d2t", "t2d"}:
        raise LeadoutError(
            f"{checkpoint.name} has the tensor {quoted(min(unknown))}, which is no part of the "
            f"{kind} heads that leadout runs; choose another draft"
        )


def read_token_ids(checkpoint: Checkpoint, count: int, whole: int, size: int) -> Ids | None:
    """For each of a head's `count` logits, the target's token id, which is below `size`. None if
    the head scores the `whole` vocabulary, in order."""
    if "d2t" not in checkpoint and count == whole:
        return None
    ids, places = checkpoint.integers("d2t", count), np.arange(count)
    # GGUF stores the ids, and other formats store each id minus its index.
    if not checkpoint.config.get("d2t_holds_ids"):
        ids += places
    if count == whole and (ids == places).all():
        return None
    if ids.min() < 0 or ids.max() >= size:
        raise LeadoutError(
            f"{checkpoint.name} drafts tokens that this model does not have; use a head that "
            "was trained for it"
        )
    return ids

"""DFlash, and DSpark and DFlash2, which build on it. All draft a whole block in one pass.

The block is the last committed token and then mask tokens. Its rows pass through a few Qwen3
layers, where they attend to each other and to keys and values that are made from the target's
hidden states. DSpark adds a low-rank bias from the token before to each position's logits, and a
confidence head. DFlash2's additions are in dflash2.py.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from leadout.backends.native.architectures.gemma3 import Gemma3
from leadout.backends.native.architectures.qwen3 import Qwen3
from leadout.backends.native.blocks import Windows, project
from leadout.backends.native.config import Config
from leadout.backends.native.heads import dflash2
from leadout.backends.native.heads.base import (
    HeadTarget,
    NativeHead,
    head_config,
    layer_config,
    layers_read,
    read_token_ids,
    require_known_tensors,
)
from leadout.backends.native.shortlist import Ids
from leadout.backends.native.weights import Weights
from leadout.cache.paged import PagedCache, cache_bytes, queue_spans, run_rows, run_spans
from leadout.checkpoints import Checkpoint
from leadout.kernels import CacheLayout, Floats, Graph, Linear, Rows, Sees, Value
from leadout.logits import DeviceRow, SparseLogits
from leadout.model import Span
from leadout.speculation.drafters.block import BlockDrafter
from leadout.speculation.drafters.protocol import Query

MAX_BLOCK = 64
_LAYER_TENSORS = (
    *(f"self_attn.{part}_proj" for part in "qkvo"),
    *(f"self_attn.{part}_norm" for part in "qk"),
    *(f"mlp.{part}_proj" for part in ("gate", "up", "down")),
    *("input_layernorm", "post_attention_layernorm"),
)
_MARKOV, _CONFIDENCE = "markov_head.markov_w", "confidence_head.proj"


class _Layers(Qwen3):
    # Whether attention within a block is causal. None means only in sliding-window layers.
    causal: bool | None = None
    convolution: dflash2.Convolution | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._projections: dict[tuple[str, str], Linear] = {}

    def projection(self, name: str, part: str, layer: int) -> Linear:
        """The context and the block use the same key and value weights."""
        if (name, part) not in self._projections:
            self._projections[name, part] = super().projection(name, part, layer)
        return self._projections[name, part]

    def attention(self, x: Value, layer: int, name: str) -> Value:
        inner = partial(super().attention, layer=layer, name=name)
        return self._convolved(inner, x, f"{name}.attention_conv")

    def mlp(self, x: Value, layer: int, name: str) -> Value:
        return self._convolved(partial(super().mlp, layer=layer, name=name), x, f"{name}.mlp_conv")

    def _convolved(self, inner: Callable[[Value], Value], x: Value, name: str) -> Value:
        if self.convolution is None:
            return inner(x)
        return self.convolution.around(self.graph, self.weights, name, x, inner)

    def store(self, keys: Value, values: Value, layer: int, name: str) -> None:
        self.graph.store(self.positioned(keys, "k", layer, name), values, layer)

    def attend(self, projected: Sequence[Value], layer: int, name: str) -> Value:
        self.store(projected[1], projected[2], layer, name)
        queries = self.positioned(projected[0], "q", layer, name)
        causal = bool(self.windows.of(layer)) if self.causal is None else self.causal
        sees = Sees.ANCESTORS if causal else Sees.SOURCE
        return self.graph.attend(queries, layer, self.scale * self.rotary.sharpness, sees)

    def _read_windows(self, config: Config) -> Windows:
        return Windows.read(config, self.layers, lambda layer: False)


class DFlashHead(NativeHead):
    label = "DFlash"

    def __init__(self, checkpoint: Checkpoint, target: HeadTarget) -> None:
        super().__init__(checkpoint, target)
        # z-lab and SpecForge nest the head's own keys, and DeepSpec and speculators do not.
        outer = head_config(checkpoint.config, checkpoint.name)
        self._config = config = outer.section("dflash_config").with_defaults(checkpoint.config)
        config.choice("projector_type", "dspark", {"dspark": None})
        config.choice("attention_mode", "gqa", {"gqa": None, "mha": None})
        config.only(markov_head_type="vanilla")
        config.only(attention_value_scale=None, use_swa=False, rope_is_neox_style=True)
        layer_config(outer).choice("model_type", "qwen3", {"qwen3": None, "llama": None})
        self._plan = plan = _Layers(layer_config(outer))
        if config.flag("sliding_window_non_causal", False):
            plan.causal = False
        for key in ("causal", "is_causal"):
            plan.causal = plan.causal if config.get(key) is None else config.flag(key, False)

        model = target.model
        self.require_same(
            "target's width", config.size("target_hidden_size", plan.width), model.width
        )
        self.require_same("width", plan.width, model.width)
        depth = config.size("num_target_layers", model.layers)
        self.require_same("target's number of layers", depth, model.layers)
        self.require_vocabulary(plan.vocab_size)
        self._reads = _layers_read(config, plan.layers, model.layers)
        self._mask = config.size("mask_token_id", least=0, most=model.vocab_size - 1)
        self._rows = config.size("block_size", 16, least=2, most=MAX_BLOCK)
        self._rank = config.size("markov_rank", 0, least=0)
        self.label = "DSpark" if self._rank else "DFlash"
        if config.get("conv_kernel_size") or config.get("selector_rank"):
            self.label, plan.convolution = "DFlash2", dflash2.Convolution.read(config, plan.width)
        # DFlash's row i stands for token i of the block, and DSpark's predicts token i + 1.
        is_dspark = "dspark" in str(config.get("architectures")).lower()
        predicts_next = is_dspark and config.get("transformer_layer_config") is None
        self.drafts = self._rows - (not config.flag("sample_from_anchor", predicts_next))
        self._layout = CacheLayout(plan.layer_states)
        self.cache_bytes_per_token = cache_bytes(self._layout, 1)

    def load(self, weights: Weights) -> BlockDrafter:
        plan, config, model = self._plan, self._config, self.target.model
        self._require_known_tensors()
        plan.weights = weights
        plan.graph = graph = Graph(self.device, self._layout)
        states = graph.given(len(self._reads) * model.width)
        fused = project(graph, states, weights.linear("fc", plan.width, states.width))
        context = plan.normed(fused, "hidden_norm")
        for layer in range(plan.layers):
            name = f"layers.{layer}"
            keys, values = graph.multiply(context, *(plan.projection(name, p, layer) for p in "kv"))
            plan.store(keys, values, layer, name)
        self._context = graph.finish()

        plan.graph = graph = Graph(self.device, self._layout)
        own = self.own_embedding(weights, plan.vocab_size, plan.width)
        scale = math.sqrt(model.width) if own is None and isinstance(model.plan, Gemma3) else 1
        x = graph.embed(own or model.embedding)
        x = graph.scale(x, config.number("input_embedding_scale", scale))
        for layer in range(plan.layers):
            x = plan.layer(x, layer, f"layers.{layer}")
        final = graph.scored_rows(plan.normed(x, "norm"))
        results = [graph.scale(final, config.number("output_multiplier", 1))]
        self._selector = None
        if plan.convolution:
            self._selector = dflash2.Selector(weights, config, plan.vocab_size)
            results.append(self._selector.projected(graph, weights, final))
        self._block = graph.finish(*results)

        count = config.size("draft_vocab_size", plan.vocab_size)
        ids = read_token_ids(self.checkpoint, count, plan.vocab_size, model.vocab_size)
        borrows = ids is None and "lm_head.weight" not in weights
        table = model.output_layer if borrows else weights.table("lm_head", count, plan.width)
        self.output = self.target.trimming.output_layer(self.device, table, ids)
        has_cap = config.get("final_logit_softcapping")
        self._cap = config.number("final_logit_softcapping") if has_cap else 0
        self._markov = None
        if self._rank:
            self.require_same("vocabulary size", count, table.outputs)
            self._markov = _Markov(self, weights, plan.vocab_size, count, self._rank, ids)
        self._confidence: tuple[Floats, float] | None = None
        if f"{_CONFIDENCE}.weight" in weights:
            reads = plan.width + self._rank * config.flag("confidence_head_with_markov", True)
            gains = weights.array(f"{_CONFIDENCE}.weight", 1, reads)[0]
            self._confidence = gains, weights.vector(f"{_CONFIDENCE}.bias", 1)[0]
        # The later kinds score each draft again on the host, given the token before it.
        on_host = self._markov or self._selector or self._confidence
        queue_device = None if on_host else model.queue_device
        return BlockDrafter(self, self._reads, model.tap(self._reads), queue_device)

    def new_cache(self) -> PagedCache:
        return PagedCache(self.device, self._layout)

    def extend(self, spans: Sequence[Span], states: Floats) -> None:
        run_spans(self._context, spans, states)

    def queue_rows(self, spans: Sequence[Span], states: Rows) -> None:
        queue_spans(self._context, spans, states)

    def queue(
        self, caches: Sequence[PagedCache], queries: Sequence[Query]
    ) -> list[list[DeviceRow]]:
        with self._blocks(caches, queries) as spans:
            (finals,) = queue_spans(self._block, spans)
        assert self.output.queue
        rows = self.output.queue(finals, queries)
        return [rows[start : start + self.drafts] for start in range(0, len(rows), self.drafts)]

    def forward(self, caches: Sequence[PagedCache], queries: Sequence[Query]) -> list["_Block"]:
        with self._blocks(caches, queries) as spans:
            finals, *projected = run_spans(self._block, spans)
        logits = self.output.score(finals, [q for q in queries for _ in range(self.drafts)])
        if cap := self._cap:
            logits = [replace(row, values=cap * np.tanh(row.values / cap)) for row in logits]
        candidates = self._selector.candidates(logits, *projected) if self._selector else []
        parts = (slice(start, start + self.drafts) for start in range(0, len(finals), self.drafts))
        return [
            _Block(finals[p], logits[p], candidates[p], self._markov, self._confidence)
            for p in parts
        ]

    @contextmanager
    def _blocks(
        self, caches: Sequence[PagedCache], queries: Sequence[Query]
    ) -> Iterator[list[Span]]:
        """The spans of a block after each cache, which drops them again."""
        spans, lengths = [], [*map(len, caches)]
        for cache, length, query in zip(caches, lengths, queries, strict=True):
            tokens = [query.tokens[length], *[self._mask] * (self._rows - 1)]
            parents = range(length - 1, length - 1 + self._rows)
            spans.append(Span(cache, tokens, parents, self.drafts))
            cache.source = cache  # so that a row can attend to those after it
        try:
            yield spans
        finally:
            for cache, length in zip(caches, lengths, strict=True):
                cache.source = None
                cache.keep(length)

    def _require_known_tensors(self) -> None:
        modules = ["fc", "hidden_norm", "norm", "lm_head", "verifier_norm", "verifier_lm_head"]
        modules += [f"{_MARKOV}1", f"{_MARKOV}2"] if self._rank else []
        layers = range(self._plan.layers)
        modules += [f"layers.{layer}.{name}" for layer in layers for name in _LAYER_TENSORS]
        biased = [f"layers.{n}.self_attn.{p}_proj" for n in layers for p in self._plan.biased]
        known = [f"{name}.weight" for name in (*modules, _CONFIDENCE)]
        known += [f"{name}.bias" for name in (*biased, _CONFIDENCE)]
        known += dflash2.tensor_names(self._plan.layers) if self._plan.convolution else []
        require_known_tensors(self.checkpoint, known, self.label)


class _Markov:
    """DSpark's bias from the previous token. It is indexed like the head's output layer."""

    def __init__(
        self, head: NativeHead, weights: Weights, size: int, count: int, rank: int, ids: Ids | None
    ) -> None:
        self._embed, self._size = weights.host_lookup(f"{_MARKOV}1.weight", size, rank), size
        table = weights.table(f"{_MARKOV}2", count, rank)
        self._output = head.target.trimming.output_layer(head.device, table, ids)

    def bias(self, query: Query, previous: int) -> tuple[SparseLogits, Floats]:
        """The bias on the logits, and the embedding of the previous token."""
        embedded = run_rows(self._embed, [min(previous, self._size - 1)])
        return self._output.score(embedded, [query])[0], embedded[0]


@dataclass(frozen=True)
class _Block:
    finals: Floats
    rows: Sequence[SparseLogits]
    candidates: Sequence[dflash2.Candidates]  # empty without a selector
    markov: _Markov | None
    confidence: tuple[Floats, float] | None  # the weights and the bias of a logistic unit

    def logits(self, query: Query, depth: int, previous: int) -> tuple[SparseLogits, float]:
        logits, features = self.rows[depth], self.finals[depth]
        if self.candidates:
            return self.candidates[depth].after(previous), 1.0
        if self.markov:
            bias, embedded = self.markov.bias(query, previous)
            logits = replace(logits, values=logits.values + bias.values)
            features = np.concatenate([features, embedded])
        if self.confidence is None:
            return logits, 1.0
        gains, offset = self.confidence
        score = float((features[: len(gains)] * gains).sum()) + offset
        return logits, 0.5 + 0.5 * math.tanh(score / 2)


def _layers_read(config: Config, own_layers: int, layers: int) -> list[int]:
    """The target's layers that the head reads. If the config lists none, z-lab's default is one for
    each layer of the head, evenly spaced."""
    for key, shift in ("aux_hidden_state_layer_ids", 0), ("target_layer_ids", 1):
        if reads := layers_read(config, key, shift, layers + 1):
            return reads
    if own_layers == 1:
        return [layers // 2 + 1]
    return [
        round(1 + index * max(layers - 4, 0) / (own_layers - 1)) + 1 for index in range(own_layers)
    ]

"""Llama, which SmolLM2 shares. The other decoders override the parts in which they differ."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from leadout.backends.native.blocks import (
    ACTIVATIONS,
    MAX_LAYERS,
    Architecture,
    Recorded,
    Windows,
    feed_forward,
    output_layer,
    project,
    rotated,
)
from leadout.backends.native.config import Config
from leadout.backends.native.rotary import Rotary, read_rotary
from leadout.backends.native.weights import Weights
from leadout.kernels import (
    MAX_HEAD_SIZE,
    Attention,
    DeviceMatrix,
    Graph,
    LayerState,
    Linear,
    Norm,
    Value,
)


class Llama(Architecture):
    # Transformers' values for the keys that a config leaves out.
    defaults: Mapping[str, object] = MappingProxyType({})
    has_head_norms = False  # on queries and keys
    norms_are_offsets = False  # whether a norm's weight w is stored as w - 1
    prefix = "model.layers"
    weights: Weights  # these two are set while a pass is recorded
    graph: Graph

    def __init__(self, config: Config) -> None:
        self.read(config.with_defaults(self.defaults))

    def read(self, config: Config) -> None:
        config.only(rope_interleaved=False, attn_logit_softcapping=None)
        self.vocab_size = config.size("vocab_size")
        self.width = config.size("hidden_size")
        self.inner = config.size("intermediate_size")
        self.heads = config.size("num_attention_heads")
        self.layers = config.size("num_hidden_layers", most=MAX_LAYERS)
        self.kv_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", self.width // self.heads, most=MAX_HEAD_SIZE)
        if self.heads % self.kv_heads:
            config.invalid("num_key_value_heads", "a divisor of num_attention_heads")
        if self.head_size % 2:
            config.invalid("head_dim", "even")
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.activation = config.choice("hidden_act", "silu", ACTIVATIONS)
        self.biased = "qkvo" if config.flag("attention_bias", False) else ""
        self.mlp_bias = config.flag("mlp_bias", False)
        self.tied = config.flag("tie_word_embeddings", False)
        self.scale = 1 / math.sqrt(self.head_size)
        self.windows = self._read_windows(config)
        self.layer_states = self._read_layer_states(config)
        self.rotary = self._read_rotary(config)
        self.context_length = max(config.size("max_position_embeddings", 2048), self.rotary.context)

    def record(self, weights: Weights, graph: Graph, encoder: Graph) -> Recorded:
        self.weights, self.graph = weights, graph
        if "rope_freqs.weight" in weights:  # how GGUF carries llama3's scaling
            divisors = weights.vector("rope_freqs.weight", len(self.rotary.frequencies))
            pairs = zip(self.rotary.frequencies, divisors, strict=True)
            self.rotary = replace(self.rotary, frequencies=[f / (d or 1) for f, d in pairs])

        table = weights.table("model.embed_tokens", self.vocab_size, self.width)
        states = [self.embed(table)]
        for layer in range(self.layers):
            states.append(self.layer(states[-1], layer, f"{self.prefix}.{layer}"))
        states[-1] = self.normed(states[-1], "model.norm")
        head = output_layer(weights, table, "model.embed_tokens", self.tied)
        logits = project(graph, graph.scored_rows(states[-1]), Linear(head))
        adjusted = self.adjust_logits(logits)
        return Recorded(adjusted, table, head, states, plain_logits=adjusted is logits)

    def embed(self, table: DeviceMatrix) -> Value:
        return self.graph.embed(table)

    def layer(self, x: Value, layer: int, name: str) -> Value:
        x = self.add(x, self.attention(self.normed(x, f"{name}.input_layernorm"), layer, name))
        return self.add(
            x, self.mlp(self.normed(x, f"{name}.post_attention_layernorm"), layer, name)
        )

    def add(self, residual: Value, x: Value) -> Value:
        return self.graph.add(residual, x)

    def attention(self, x: Value, layer: int, name: str) -> Value:
        projections = [self.projection(name, part, layer) for part in "qkv"]
        attended = self.attend(self.graph.multiply(x, *projections), layer, name)
        return project(self.graph, attended, self.projection(name, "o", layer))

    def projection(self, name: str, part: str, layer: int) -> Linear:
        kind = self.graph.layout.attention(layer)[0]
        width = (self.heads if part in "qo" else kind.heads) * kind.head_size
        shape = (self.width, width) if part == "o" else (width, self.width)
        return self.weights.linear(f"{name}.self_attn.{part}_proj", *shape, part in self.biased)

    def attend(self, projected: Sequence[Value], layer: int, name: str) -> Value:
        """`projected` holds the queries, then the keys and values unless the layer shares them."""
        if len(projected) > 1:
            self.graph.store(self.positioned(projected[1], "k", layer, name), projected[2], layer)
        queries = self.positioned(projected[0], "q", layer, name)
        scale = self.scale * self.rotary_of(layer).sharpness
        return self.graph.attend(queries, layer, scale, sinks=self.sinks(name))

    def positioned(self, heads: Value, part: str, layer: int, name: str) -> Value:
        """Queries or keys after any head norm and RoPE."""
        if self.has_head_norms:
            norm = self.norm(f"{name}.self_attn.{part}_norm", self.graph.head_size(layer))
            heads = self.graph.normalize_heads(heads, norm)
        return rotated(self.graph, heads, layer, self.rotary_of(layer).frequencies)

    def rotary_of(self, layer: int) -> Rotary:
        return self.rotary

    def sinks(self, name: str) -> Sequence[float]:
        return ()

    def mlp(self, x: Value, layer: int, name: str) -> Value:
        layers = self.gated_layers(f"{name}.mlp", self.inner, self.mlp_bias)
        return feed_forward(self.graph, x, self.activation, layers)

    def gated_layers(self, name: str, inner: int, bias: bool = False) -> list[Linear]:
        width = self.width
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        return [
            self.weights.linear(f"{name}.{k}_proj", *shape, bias) for k, shape in shapes.items()
        ]

    def expert_layers(
        self, name: str, count: int, inner: int, bias: bool = False
    ) -> list[list[Linear]]:
        return [self.gated_layers(f"{name}.mlp.experts.{e}", inner, bias) for e in range(count)]

    def route(self, x: Value, name: str, count: int, bias: bool = False) -> Value:
        return project(
            self.graph, x, self.weights.linear(name, count, self.width, bias, exact=True)
        )

    def adjust_logits(self, logits: Value) -> Value:
        return logits

    def norm(self, name: str, size: int) -> Norm:
        stored = self.weights.norm(name, size, self.epsilon)
        if not self.norms_are_offsets:
            return stored
        return replace(stored, weight=(np.array(stored.weight, np.float32) + 1).tolist())

    def normed(self, x: Value, name: str) -> Value:
        return self.graph.normalize(x, self.norm(name, x.width))

    def _read_windows(self, config: Config) -> Windows:
        config.only(sliding_window=None)
        return Windows()

    def _read_layer_states(self, config: Config) -> Sequence[LayerState]:
        windows = map(self.windows.of, range(self.layers))
        return [Attention(self.kv_heads, self.head_size, window) for window in windows]

    def _read_rotary(self, config: Config) -> Rotary:
        return read_rotary(config, self.head_size)

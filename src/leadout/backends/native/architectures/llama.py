"""Llama, and the layout that SmolLM2 shares and that Mistral, Qwen and Gemma vary."""

import math
from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType

from leadout.backends.native.blocks import (
    ACTIVATIONS,
    MAX_LAYERS,
    Architecture,
    Recorded,
    Windows,
    feed_forward,
    project,
    self_attention,
)
from leadout.backends.native.config import Config
from leadout.backends.native.rotary import Rotary, read_rotary
from leadout.backends.native.weights import Weights
from leadout.kernels import MAX_HEAD_SIZE, Attention, Graph, Linear, Matrix, Norm, Value


class Llama(Architecture):
    defaults: Mapping[str, object] = MappingProxyType({})  # transformers', for keys left out
    has_head_norms = False  # on queries and keys

    def __init__(self, config: Config) -> None:
        config = config.with_defaults(self.defaults)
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
        self.layer_states = [
            Attention(self.kv_heads, self.head_size, self.windows.of(layer))
            for layer in range(self.layers)
        ]
        self.rotary = self._read_rotary(config)
        self.context_length = max(config.size("max_position_embeddings", 2048), self.rotary.context)

    def record(self, weights: Weights, graph: Graph, encoder: Graph) -> Recorded:
        rotary = self.rotary
        if "rope_freqs.weight" in weights:  # how GGUF carries llama3's scaling
            divisors = weights.vector("rope_freqs.weight", len(rotary.frequencies))
            pairs = zip(rotary.frequencies, divisors, strict=True)
            rotary = replace(rotary, frequencies=[f / (d or 1) for f, d in pairs])

        table = weights.table("model.embed_tokens", self.vocab_size, self.width)
        x, inputs = graph.embed(table), []
        for layer in range(self.layers):
            inputs.append(x)
            name = f"model.layers.{layer}"
            normed = self._normed(weights, graph, x, f"{name}.input_layernorm")
            x = graph.add(x, self._attention(weights, graph, normed, layer, rotary))
            normed = self._normed(weights, graph, x, f"{name}.post_attention_layernorm")
            x = graph.add(x, self._mlp(weights, graph, normed, layer))
        logits, output_layer = self._logits(weights, graph, x, table)
        return Recorded(logits, table, output_layer, inputs)

    def _read_windows(self, config: Config) -> Windows:
        config.only(sliding_window=None)
        return Windows()

    def _read_rotary(self, config: Config) -> Rotary:
        return read_rotary(config, self.head_size)

    def _norm(self, weights: Weights, name: str, size: int) -> Norm:
        return weights.norm(name, size, self.epsilon)

    def _normed(self, weights: Weights, graph: Graph, x: Value, name: str) -> Value:
        return graph.normalize(x, self._norm(weights, name, self.width))

    def _attention(
        self, weights: Weights, graph: Graph, x: Value, layer: int, rotary: Rotary
    ) -> Value:
        name, width = f"model.layers.{layer}.self_attn", self.width
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes = {
            "q": (queries, width),
            "k": (keys, width),
            "v": (keys, width),
            "o": (width, queries),
        }
        projections = [
            weights.linear(f"{name}.{part}_proj", *shape, part in self.biased)
            for part, shape in shapes.items()
        ]
        head_norms = [
            self._norm(weights, f"{name}.{part}_norm", self.head_size)
            for part in ("qk" if self.has_head_norms else "")
        ]
        return self_attention(
            graph,
            x,
            projections,
            layer,
            self.scale * rotary.sharpness,
            head_norms=head_norms,
            frequencies=rotary.frequencies,
        )

    def _mlp(self, weights: Weights, graph: Graph, x: Value, layer: int) -> Value:
        width, inner = self.width, self.inner
        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        layers = [
            weights.linear(f"model.layers.{layer}.mlp.{part}_proj", *shape, self.mlp_bias)
            for part, shape in shapes.items()
        ]
        return feed_forward(graph, x, self.activation, layers)

    def _logits(
        self, weights: Weights, graph: Graph, x: Value, table: Matrix
    ) -> tuple[Value, Matrix]:
        x = self._normed(weights, graph, graph.scored_rows(x), "model.norm")
        head = table if self.tied else weights.table("lm_head", self.vocab_size, self.width)
        return project(graph, x, Linear(head)), head

"""Llama, and the models that share its layout, such as SmolLM2."""

import math

from leadout.kernels import MAX_HEAD_SIZE, Graph, Linear, Value
from leadout.models.blocks import (
    ACTIVATIONS,
    Architecture,
    feed_forward,
    project,
    rotary_frequencies,
    self_attention,
)
from leadout.models.config import Config
from leadout.models.weights import Weights


class Llama(Architecture):
    def __init__(self, config: Config) -> None:
        config.only(sliding_window=None, rope_interleaved=False, attn_logit_softcapping=None)
        self.vocab_size = config.size("vocab_size")
        self.context_length = config.size("max_position_embeddings", 2048)
        self.width = config.size("hidden_size")
        self.inner = config.size("intermediate_size")
        self.heads = config.size("num_attention_heads")
        self.cache_layers = config.size("num_hidden_layers")
        self.cache_heads = config.size("num_key_value_heads", self.heads)
        self.head_size = config.size("head_dim", self.width // self.heads, most=MAX_HEAD_SIZE)
        if self.heads % self.cache_heads:
            config.invalid("num_key_value_heads", "a divisor of num_attention_heads")
        if self.head_size % 2:
            config.invalid("head_dim", "even")
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.activation = config.choice("hidden_act", "silu", ACTIVATIONS)
        self.attention_bias = config.flag("attention_bias", False)
        self.mlp_bias = config.flag("mlp_bias", False)
        self.tied = config.flag("tie_word_embeddings", False)
        self.frequencies = rotary_frequencies(config, self.head_size)

    def record(self, weights: Weights, graph: Graph, encoder: Graph) -> Value:
        frequencies = self.frequencies
        if "rope_freqs.weight" in weights:  # how GGUF carries llama3's scaling
            divisors = weights.vector("rope_freqs.weight", len(frequencies))
            frequencies = [f / (d or 1) for f, d in zip(frequencies, divisors, strict=True)]
        graph.set_frequencies(frequencies)

        table = weights.table("model.embed_tokens", self.vocab_size, self.width)
        x = graph.embed(table)
        for layer in range(self.cache_layers):
            x = self._layer(weights, graph, x, layer)
        x = graph.normalize(
            graph.scored_rows(x), weights.norm("model.norm", self.width, self.epsilon)
        )
        head = table if self.tied else weights.table("lm_head", self.vocab_size, self.width)
        return project(graph, x, Linear(head))

    def _layer(self, weights: Weights, graph: Graph, x: Value, layer: int) -> Value:
        name, width, inner = f"model.layers.{layer}", self.width, self.inner
        queries, keys = self.heads * self.head_size, self.cache_heads * self.head_size

        shapes = {
            "q": (queries, width),
            "k": (keys, width),
            "v": (keys, width),
            "o": (width, queries),
        }
        projections = [
            weights.linear(f"{name}.self_attn.{part}_proj", *shape, self.attention_bias)
            for part, shape in shapes.items()
        ]
        normed = graph.normalize(x, weights.norm(f"{name}.input_layernorm", width, self.epsilon))
        scale = 1 / math.sqrt(self.head_size)
        x = graph.add(x, self_attention(graph, normed, projections, layer, scale, rotary=True))

        shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
        mlp = [
            weights.linear(f"{name}.mlp.{part}_proj", *shape, self.mlp_bias)
            for part, shape in shapes.items()
        ]
        norm = weights.norm(f"{name}.post_attention_layernorm", width, self.epsilon)
        return graph.add(x, feed_forward(graph, graph.normalize(x, norm), self.activation, mlp))

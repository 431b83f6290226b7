"""GPT-2."""

import math

from leadout.backends.native.blocks import (
    ACTIVATIONS,
    MAX_LAYERS,
    Architecture,
    Recorded,
    feed_forward,
    output_layer,
    project,
    self_attention,
)
from leadout.backends.native.config import Config
from leadout.backends.native.weights import Weights
from leadout.kernels import MAX_HEAD_SIZE, Attention, Graph, Linear, Value


class Gpt2(Architecture):
    def __init__(self, config: Config) -> None:
        config.only(add_cross_attention=False)
        self.vocab_size = config.size("vocab_size", 50257)
        self.context_length = config.size("n_positions", 1024)
        self.width = config.size("n_embd", 768)
        self.inner = config.size("n_inner", 4 * self.width)
        self.layers = config.size("n_layer", 12, most=MAX_LAYERS)
        self.heads = config.size("n_head", 12)
        self.head_size = self.width // self.heads
        if self.width % self.heads or self.head_size > MAX_HEAD_SIZE:
            config.invalid("n_head", f"a divisor of n_embd that leaves at most {MAX_HEAD_SIZE}")
        self.layer_states = [Attention(self.heads, self.head_size)] * self.layers
        self.epsilon = config.number("layer_norm_epsilon", 1e-5)
        self.activation = config.choice("activation_function", "gelu_new", ACTIVATIONS)
        self.scale = 1 / math.sqrt(self.head_size) if config.flag("scale_attn_weights", True) else 1
        self.scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", False)
        self.tied = config.flag("tie_word_embeddings", True)

    def record(self, weights: Weights, graph: Graph, encoder: Graph) -> Recorded:
        root = "" if "wte.weight" in weights else "transformer."
        width, inner = self.width, self.inner

        def normed(x: Value, name: str) -> Value:
            return graph.normalize(x, weights.norm(name, width, self.epsilon, centered=True))

        table = weights.table(f"{root}wte", self.vocab_size, width)
        positions = weights.table(f"{root}wpe", self.context_length, width)
        x = graph.add(graph.embed(table), graph.embed(positions, by_position=True))
        inputs = []
        for layer in range(self.layers):
            inputs.append(x)
            name = f"{root}h.{layer}"
            projections = weights.transposed(f"{name}.attn.c_attn", width, width, parts=3)
            projections += weights.transposed(f"{name}.attn.c_proj", width, width)
            scale = self.scale / (layer + 1 if self.scale_by_layer else 1)
            attended = self_attention(graph, normed(x, f"{name}.ln_1"), projections, layer, scale)
            x = graph.add(x, attended)
            mlp = weights.transposed(f"{name}.mlp.c_fc", inner, width)
            mlp += weights.transposed(f"{name}.mlp.c_proj", width, inner)
            x = graph.add(x, feed_forward(graph, normed(x, f"{name}.ln_2"), self.activation, mlp))
        head = output_layer(weights, table, f"{root}wte", self.tied)
        inputs.append(normed(x, f"{root}ln_f"))
        logits = project(graph, graph.scored_rows(inputs[-1]), Linear(head))
        return Recorded(logits, table, head, inputs)

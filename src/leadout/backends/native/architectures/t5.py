"""T5 and Flan-T5. The encoder runs once, and leaves the keys and values for cross-attention."""

import math
from dataclasses import replace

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
from leadout.kernels import MAX_HEAD_SIZE, Attention, DeviceMatrix, Graph, Linear, Sees, Value


class T5(Architecture):
    has_encoder = True
    fixed_context = False  # positions are relative
    context_length = 2048

    def __init__(self, config: Config) -> None:
        self.vocab_size = config.size("vocab_size")
        self.width = config.size("d_model")
        self.inner = config.size("d_ff")
        self.encoder_layers = config.size("num_layers")
        self.layers = config.size("num_decoder_layers", self.encoder_layers, most=MAX_LAYERS)
        self.heads = config.size("num_heads")
        self.head_size = config.size("d_kv", most=MAX_HEAD_SIZE)
        self.layer_states = [Attention(self.heads, self.head_size)] * self.layers
        self.epsilon = config.number("layer_norm_epsilon", 1e-6)
        self.buckets = config.size("relative_attention_num_buckets", 32, most=1024)
        self.max_distance = config.size("relative_attention_max_distance", 128, most=4096)
        if not 4 <= self.buckets < 2 * self.max_distance:
            config.invalid("relative_attention_num_buckets", "from 4 to twice the largest distance")
        kinds = {name: (False, kind) for name, kind in ACTIVATIONS.items()}
        kinds |= {f"gated-{name}": (True, kind) for name, kind in ACTIVATIONS.items()}
        kinds["gated-gelu"] = kinds["gated-gelu_new"]
        self.gated, self.activation = config.choice("feed_forward_proj", "relu", kinds)
        self.tied = config.flag("tie_word_embeddings", True)
        self.scale_output = config.flag("scale_decoder_outputs", self.tied)

    def record(self, weights: Weights, graph: Graph, encoder: Graph) -> Recorded:
        table = weights.table("shared", self.vocab_size, self.width)
        self._record_encoder(weights, encoder, table)

        bias = self._position_bias(weights, "decoder")
        x = graph.embed(table)
        for layer in range(self.layers):
            name = f"decoder.block.{layer}.layer"
            own = self._projections(weights, f"{name}.0.SelfAttention", "qkvo")
            normed = self._normed(weights, graph, x, f"{name}.0.layer_norm")
            x = graph.add(x, self_attention(graph, normed, own, layer, scale=1, bias=bias))
            query, output = self._projections(weights, f"{name}.1.EncDecAttention", "qo")
            queries = project(graph, self._normed(weights, graph, x, f"{name}.1.layer_norm"), query)
            x = graph.add(x, project(graph, graph.attend(queries, layer, 1, Sees.SOURCE), output))
            x = self._feed_forward(weights, graph, x, f"{name}.2")

        norm = weights.norm("decoder.final_layer_norm", self.width, self.epsilon)
        if self.scale_output:
            norm = replace(norm, weight=[value / math.sqrt(self.width) for value in norm.weight])
        head = output_layer(weights, table, "shared", self.tied)
        logits = project(graph, graph.normalize(graph.scored_rows(x), norm), Linear(head))
        return Recorded(logits, table, head)

    def _record_encoder(self, weights: Weights, graph: Graph, table: DeviceMatrix) -> None:
        bias = self._position_bias(weights, "encoder")
        x = graph.embed(table)
        for layer in range(self.encoder_layers):
            name = f"encoder.block.{layer}.layer"
            *inputs, output = self._projections(weights, f"{name}.0.SelfAttention", "qkvo")
            normed = self._normed(weights, graph, x, f"{name}.0.layer_norm")
            queries, keys, values = graph.multiply(normed, *inputs)
            # Each layer needs its keys only while it runs, so all use layer 0's cache.
            graph.store(keys, values, layer=0)
            attended = graph.attend(queries, 0, 1, Sees.SOURCE, bias)
            x = graph.add(x, project(graph, attended, output))
            x = self._feed_forward(weights, graph, x, f"{name}.1")
        x = self._normed(weights, graph, x, "encoder.final_layer_norm")
        for layer in range(self.layers):
            name = f"decoder.block.{layer}.layer.1.EncDecAttention"
            keys, values = graph.multiply(x, *self._projections(weights, name, "kv"))
            graph.store(keys, values, layer)

    def _normed(self, weights: Weights, graph: Graph, x: Value, name: str) -> Value:
        return graph.normalize(x, weights.norm(name, self.width, self.epsilon))

    def _projections(self, weights: Weights, name: str, parts: str) -> list[Linear]:
        heads = self.heads * self.head_size
        return [
            weights.linear(f"{name}.o", self.width, heads)
            if part == "o"
            else weights.linear(f"{name}.{part}", heads, self.width)
            for part in parts
        ]

    def _feed_forward(self, weights: Weights, graph: Graph, x: Value, name: str) -> Value:
        layers = [
            weights.linear(f"{name}.DenseReluDense.{part}", self.inner, self.width)
            for part in (("wi_0", "wi_1") if self.gated else ("wi",))
        ]
        layers.append(weights.linear(f"{name}.DenseReluDense.wo", self.width, self.inner))
        normed = self._normed(weights, graph, x, f"{name}.layer_norm")
        return graph.add(x, feed_forward(graph, normed, self.activation, layers))

    def _position_bias(self, weights: Weights, stack: str) -> list[float]:
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        table = weights.array(name, self.buckets, self.heads)
        offsets, half = range(-self.max_distance, self.max_distance + 1), self.buckets // 2
        if stack == "encoder":
            rows = [self._bucket(abs(offset), half) + half * (offset > 0) for offset in offsets]
        else:
            rows = [self._bucket(max(-offset, 0), self.buckets) for offset in offsets]
        bias: list[float] = table[rows].T.ravel().tolist()
        return bias

    def _bucket(self, distance: int, buckets: int) -> int:
        """Near distances get a bucket each, and far ones share buckets of growing width."""
        exact = buckets // 2
        if distance < exact:
            return distance
        # floor(far * log(distance / exact) / log(max / exact)), in integers, since libm's log
        # differs between platforms.
        far, step = buckets - exact, 0
        while step < far - 1 and (
            distance**far * exact ** (step + 1) >= self.max_distance ** (step + 1) * exact**far
        ):
            step += 1
        return exact + step

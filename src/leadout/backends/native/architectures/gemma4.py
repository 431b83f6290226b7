"""Gemma 4. Full layers have wider heads than sliding ones, and the last layers may reuse earlier
keys and values. Small models feed each layer an embedding of its own, and one has experts."""

import math
from collections.abc import Sequence
from types import MappingProxyType

from leadout.backends.native.architectures.gemma3 import Gemma3
from leadout.backends.native.blocks import Windows, feed_forward, project, read_routing
from leadout.backends.native.config import Config
from leadout.backends.native.rotary import Rotary, scaled_rotary
from leadout.kernels import (
    MAX_HEAD_SIZE,
    Attention,
    DeviceMatrix,
    Experts,
    LayerState,
    Norm,
    Shared,
    Value,
)

FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}


class Gemma4(Gemma3):
    defaults = MappingProxyType(
        Gemma3.defaults
        | {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512}
        | {"rope_parameters": {"full_attention": FULL_ROPE}}
    )
    norms_are_offsets = False

    def read(self, config: Config) -> None:
        config.only(per_layer_config=None)
        self.full_head_size = config.size("global_head_dim", 512, most=MAX_HEAD_SIZE)
        self.keys_are_values = config.flag("attention_k_eq_v", False)  # in the full layers
        super().read(config)
        self.scale = 1
        self.wide_when_shared = config.flag("use_double_wide_mlp", False)
        self.input_size = config.size("hidden_size_per_layer_input", 256, least=0)
        if self.input_size:
            self.input_rows = config.size(
                "vocab_size_per_layer_input", 262144, least=self.vocab_size
            )
        self.experts = 0
        if config.flag("enable_moe_block", False):
            self.experts, self.per_row = read_routing(config, "num_experts", "top_k_experts")
            self.expert_inner = config.size("moe_intermediate_size")

    def embed(self, table: DeviceMatrix) -> Value:
        x, weights, graph = super().embed(table), self.weights, self.graph
        if size := self.input_size:
            width = self.layers * size
            own = graph.embed(weights.table("model.embed_tokens_per_layer", self.input_rows, width))
            projection = weights.linear("model.per_layer_model_projection", width, self.width)
            projected = graph.scale(project(graph, x, projection), 1 / math.sqrt(self.width))
            normed = graph.normalize_heads(
                projected, self.norm("model.per_layer_projection_norm", size)
            )
            total = graph.add(normed, graph.scale(own, math.sqrt(size)))
            self._layer_inputs = graph.scale(total, math.sqrt(0.5))
        return x

    def layer(self, x: Value, layer: int, name: str) -> Value:
        x, weights, graph = super().layer(x, layer, name), self.weights, self.graph
        if size := self.input_size:
            gate = project(
                graph, x, weights.linear(f"{name}.per_layer_input_gate", size, self.width)
            )
            own = graph.columns(self._layer_inputs, layer * size, size)
            projection = weights.linear(f"{name}.per_layer_projection", self.width, size)
            projected = project(graph, graph.activate(gate, self.activation, own), projection)
            x = graph.add(x, self.normed(projected, f"{name}.post_per_layer_input_norm"))
        return graph.scale(x, weights.vector(f"{name}.layer_scalar", 1)[0])

    def attention(self, x: Value, layer: int, name: str) -> Value:
        parts = "qk" if self.keys_are_values and not self.windows.of(layer) else "qkv"
        parts = "q" if isinstance(self.layer_states[layer], Shared) else parts
        projected = self.graph.multiply(x, *(self.projection(name, part, layer) for part in parts))
        if len(projected) > 1:
            unscaled = Norm([1.0] * self.graph.head_size(layer), self.epsilon)
            projected[2:] = [self.graph.normalize_heads(projected[-1], unscaled)]
        attended = self.attend(projected, layer, name)
        return project(self.graph, attended, self.projection(name, "o", layer))

    def feed_forward(self, x: Value, layer: int, name: str) -> Value:
        weights, graph, dense = self.weights, self.graph, super().feed_forward(x, layer, name)
        if not self.experts:
            return dense
        gains = weights.array(f"{name}.router.scale", self.width) / math.sqrt(self.width)
        for_router = graph.normalize(x, Norm(gains.tolist(), self.epsilon))
        logits = self.route(for_router, f"{name}.router.proj", self.experts)
        layers = self.expert_layers(name, self.experts, self.expert_inner)
        scales = weights.vector(f"{name}.router.per_expert_scale", self.experts)
        experts = Experts(layers, self.per_row, self.activation, scales=scales)
        sparse = graph.mix_experts(
            self.normed(x, f"{name}.pre_feedforward_layernorm_2"), logits, experts
        )
        after = f"{name}.post_feedforward_layernorm"
        return graph.add(self.normed(dense, f"{after}_1"), self.normed(sparse, f"{after}_2"))

    def mlp(self, x: Value, layer: int, name: str) -> Value:
        is_wide = self.wide_when_shared and isinstance(self.layer_states[layer], Shared)
        layers = self.gated_layers(f"{name}.mlp", self.inner * (1 + is_wide))
        return feed_forward(self.graph, x, self.activation, layers)

    def _read_windows(self, config: Config) -> Windows:
        windows = super()._read_windows(config)
        return Windows(
            windows.size, lambda layer: windows.slides(layer) and layer < self.layers - 1
        )

    def _read_layer_states(self, config: Config) -> Sequence[LayerState]:
        sliding = Attention(self.kv_heads, self.head_size, self.windows.size)
        heads = config.size("num_global_key_value_heads", self.kv_heads)
        full = Attention(heads if self.keys_are_values else self.kv_heads, self.full_head_size)
        if self.heads % full.heads:
            config.invalid("num_global_key_value_heads", "a divisor of num_attention_heads")
        kinds = [sliding if self.windows.of(layer) else full for layer in range(self.layers)]
        own = self.layers - config.size("num_kv_shared_layers", 0, least=0, most=self.layers)
        last = {kind: layer for layer, kind in enumerate(kinds[:own])}
        if any(kind not in last for kind in kinds):
            config.invalid("num_kv_shared_layers", "few enough to leave a layer of each type")
        return [*kinds[:own], *(Shared(last[kind]) for kind in kinds[own:])]

    def _read_rotary(self, config: Config) -> Rotary:
        full = config.section("rope_parameters").section("full_attention")
        return scaled_rotary(config, full, self.full_head_size, "rope_theta")

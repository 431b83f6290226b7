"""Qwen3.5 and its successors. Three of four layers are a Gated DeltaNet, and the others are gated
attention with partial rotary positions."""

from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import feed_forward, project, read_layer_types, read_routing
from leadout.backends.native.config import Config
from leadout.backends.native.rotary import Rotary, read_rotary
from leadout.kernels import (
    MAX_HEAD_SIZE,
    MAX_RECURRENT_HEADS,
    MAX_TAPS,
    Activation,
    Attention,
    Experts,
    LayerState,
    Linear,
    Recurrent,
    Value,
)


class Qwen35(Llama):
    defaults = MappingProxyType(
        {
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 32768,
            "partial_rotary_factor": 0.25,
        }
    )
    has_head_norms = norms_are_offsets = True

    def read(self, config: Config) -> None:
        super().read(config)
        config.only(attn_output_gate=True, hidden_act="silu", mlp_only_layers=[])
        config.choice("output_gate_type", "silu", {"silu": None, "swish": None})
        self.tiled = config.flag("linear_value_heads_tiled", False)  # as GGUF orders the heads

    def attention(self, x: Value, layer: int, name: str) -> Value:
        if isinstance(state := self.layer_states[layer], Recurrent):
            return self._delta_net(x, layer, f"{name}.linear_attn", state)
        keys_and_values = (self.projection(name, part, layer) for part in "kv")
        gate, *projected = self.graph.multiply(x, *self._gates_and_queries(name), *keys_and_values)
        attended = self.graph.activate(
            gate, Activation.SIGMOID, self.attend(projected, layer, name)
        )
        return project(self.graph, attended, self.projection(name, "o", layer))

    def _gates_and_queries(self, name: str) -> list[Linear]:
        """Splits the tensor that holds both, laid out as [head, (query, gate), head size]."""
        name, rows = f"{name}.self_attn.q_proj", 2 * self.heads * self.head_size
        tensor = self.weights.tensor(f"{name}.weight", rows, self.width)
        bias = self.weights.array(f"{name}.bias", rows) if self.biased else None
        order = np.arange(rows).reshape(self.heads, 2, self.head_size)
        return [
            Linear(self.weights.pack(tensor, own), () if bias is None else bias[own].tolist())
            for own in (order[:, 1].ravel(), order[:, 0].ravel())
        ]

    def _delta_net(self, x: Value, layer: int, name: str, shape: Recurrent) -> Value:
        weights, graph, heads = self.weights, self.graph, shape.value_heads
        values = heads * shape.value_size
        channels = 2 * shape.key_heads * shape.key_size + values
        gate, *inputs = graph.multiply(
            x,
            weights.linear(f"{name}.in_proj_z", values, self.width),
            weights.linear(f"{name}.in_proj_qkv", channels, self.width),
            *(weights.linear(f"{name}.in_proj_{p}", heads, self.width, exact=True) for p in "ab"),
        )
        taps = weights.array(f"{name}.conv1d.weight", channels, 1, shape.taps)[:, 0].T.tolist()
        rates = weights.vector(f"{name}.A_log", heads), weights.vector(f"{name}.dt_bias", heads)
        mixed = graph.recur(inputs, layer, taps, *rates, self.tiled)
        norm = weights.norm(f"{name}.norm", shape.value_size, self.epsilon)
        gated = graph.activate(gate, Activation.SILU, graph.normalize_heads(mixed, norm))
        return project(graph, gated, weights.linear(f"{name}.out_proj", self.width, values))

    def _read_layer_states(self, config: Config) -> Sequence[LayerState]:
        recurrent = Recurrent(
            config.size("linear_num_key_heads", 16),
            config.size("linear_num_value_heads", 32, most=MAX_RECURRENT_HEADS),
            config.size("linear_key_head_dim", 128, most=MAX_HEAD_SIZE),
            config.size("linear_value_head_dim", 128, most=MAX_HEAD_SIZE),
            config.size("linear_conv_kernel_dim", 4, most=MAX_TAPS),
        )
        if recurrent.value_heads % recurrent.key_heads:
            config.invalid("linear_num_key_heads", "a divisor of linear_num_value_heads")
        interval, full = config.size("full_attention_interval", 4), "full_attention"
        kinds = read_layer_types(config, self.layers, full, "linear_attention")
        kinds = kinds or [full * ((layer + 1) % interval == 0) for layer in range(self.layers)]
        attention = Attention(self.kv_heads, self.head_size)
        return [attention if kind == full else recurrent for kind in kinds]

    def _read_rotary(self, config: Config) -> Rotary:
        # M-RoPE's three position axes are equal for text, so its sections are ignored.
        return read_rotary(config, self.head_size, partial=True)


class Qwen35Moe(Qwen35):
    defaults = MappingProxyType(
        Qwen35.defaults
        | {
            "num_key_value_heads": 2,
            "intermediate_size": 1,  # it has no dense blocks
            "num_experts": 256,
            "num_experts_per_tok": 8,
        }
    )

    def read(self, config: Config) -> None:
        super().read(config)
        config.only(norm_topk_prob=True)
        self.experts, self.per_row = read_routing(config, "num_experts", "num_experts_per_tok")
        self.expert_inner = config.size("moe_intermediate_size", 512)
        self.shared_inner = config.size("shared_expert_intermediate_size", 512)

    def mlp(self, x: Value, layer: int, name: str) -> Value:
        graph, logits = self.graph, self.route(x, f"{name}.mlp.gate", self.experts)
        layers = self.expert_layers(name, self.experts, self.expert_inner)
        routed = graph.mix_experts(x, logits, Experts(layers, self.per_row))
        gate = graph.activate(
            self.route(x, f"{name}.mlp.shared_expert_gate", 1), Activation.SIGMOID
        )
        layers_of_shared = self.gated_layers(f"{name}.mlp.shared_expert", self.shared_inner)
        shared = feed_forward(graph, x, self.activation, layers_of_shared)
        return graph.add(routed, graph.scale(shared, gate))

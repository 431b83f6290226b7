"""Gemma 3's text model. Most layers see a window, and turn by a rotary table of their own."""

import math
from dataclasses import replace
from types import MappingProxyType

import numpy as np

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import ACTIVATIONS, Recorded, Windows
from leadout.backends.native.config import Config
from leadout.backends.native.rotary import Rotary, scaled_rotary
from leadout.backends.native.weights import Weights
from leadout.kernels import Activation, Graph, Norm, Value


class Gemma3(Llama):
    # The multimodal checkpoints list only what differs from these.
    defaults = MappingProxyType(
        {
            "vocab_size": 262208,
            "hidden_size": 2304,
            "intermediate_size": 9216,
            "num_hidden_layers": 26,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131072,
            "tie_word_embeddings": True,
            "sliding_window": 4096,
            "rope_theta": 1e6,
        }
    )
    has_head_norms = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        config.only(use_bidirectional_attention=False)
        self.activation = config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
        self.scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
        local = config.section("rope_parameters").section("sliding_attention")
        self.local_rotary = scaled_rotary(config, local, self.head_size, "rope_local_base_freq")
        has_cap = config.get("final_logit_softcapping") is not None
        self.logit_cap = config.number("final_logit_softcapping") if has_cap else None

    def record(self, weights: Weights, graph: Graph, encoder: Graph) -> Recorded:
        def normed(x: Value, layer: int, place: str) -> Value:
            return self._normed(weights, graph, x, f"model.layers.{layer}.{place}_layernorm")

        table = weights.table("model.embed_tokens", self.vocab_size, self.width)
        x, inputs = graph.scale(graph.embed(table), math.sqrt(self.width)), []
        for layer in range(self.layers):
            inputs.append(x)
            rotary = self.local_rotary if self.windows.of(layer) else self.rotary
            attended = self._attention(weights, graph, normed(x, layer, "input"), layer, rotary)
            x = graph.add(x, normed(attended, layer, "post_attention"))
            fed = self._mlp(weights, graph, normed(x, layer, "pre_feedforward"), layer)
            x = graph.add(x, normed(fed, layer, "post_feedforward"))
        logits, output_layer = self._logits(weights, graph, x, table)
        if cap := self.logit_cap:
            logits = graph.scale(graph.activate(graph.scale(logits, 1 / cap), Activation.TANH), cap)
        return Recorded(logits, table, output_layer, inputs)

    def _read_windows(self, config: Config) -> Windows:
        period = config.size("sliding_window_pattern", 6)
        return Windows.read(config, self.layers, lambda layer: (layer + 1) % period != 0)

    def _read_rotary(self, config: Config) -> Rotary:
        by_layer = config.section("rope_parameters")
        by_layer.only(rope_type=None, rope_theta=None)  # it has a section for each kind of layer
        full = by_layer.section("full_attention")
        rope = config.section("rope_scaling") if config.get("rope_scaling") else full
        return scaled_rotary(config, rope, self.head_size, "rope_theta")

    def _norm(self, weights: Weights, name: str, size: int) -> Norm:
        stored = super()._norm(weights, name, size)  # as its distance from one
        return replace(stored, weight=(np.array(stored.weight, np.float32) + 1).tolist())


class Gemma3Multimodal(Gemma3):
    """Takes text alone. The checkpoint leaves the vision tensors out."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.section("text_config"))
        self.tied = config.flag("tie_word_embeddings", self.tied)

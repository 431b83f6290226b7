"""Gemma 3's text model. Most layers use a sliding window, with their own RoPE frequencies."""

import math
from types import MappingProxyType

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import ACTIVATIONS, Windows, capped
from leadout.backends.native.config import Config
from leadout.backends.native.rotary import Rotary, scaled_rotary
from leadout.kernels import DeviceMatrix, Value


class Gemma3(Llama):
    # Multimodal checkpoints list only the keys that differ from these defaults.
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
    has_head_norms = norms_are_offsets = True

    def read(self, config: Config) -> None:
        super().read(config)
        # "vision" makes only image tokens bidirectional, so text stays causal.
        if config.get("use_bidirectional_attention") != "vision":
            config.only(use_bidirectional_attention=False)
        self.activation = config.choice("hidden_activation", "gelu_pytorch_tanh", ACTIVATIONS)
        self.scale = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
        local = config.section("rope_parameters").section("sliding_attention")
        self.local_rotary = scaled_rotary(config, local, self.head_size, "rope_local_base_freq")
        has_cap = config.get("final_logit_softcapping") is not None
        self.logit_cap = config.number("final_logit_softcapping") if has_cap else None

    def embed(self, table: DeviceMatrix) -> Value:
        return self.graph.scale(self.graph.embed(table), math.sqrt(self.width))

    def layer(self, x: Value, layer: int, name: str) -> Value:
        attended = self.attention(self.normed(x, f"{name}.input_layernorm"), layer, name)
        x = self.add(x, self.normed(attended, f"{name}.post_attention_layernorm"))
        fed = self.feed_forward(x, layer, name)
        return self.add(x, self.normed(fed, f"{name}.post_feedforward_layernorm"))

    def feed_forward(self, x: Value, layer: int, name: str) -> Value:
        return self.mlp(self.normed(x, f"{name}.pre_feedforward_layernorm"), layer, name)

    def rotary_of(self, layer: int) -> Rotary:
        return self.local_rotary if self.windows.of(layer) else self.rotary

    def adjust_logits(self, logits: Value) -> Value:
        return capped(self.graph, logits, self.logit_cap) if self.logit_cap else logits

    def _read_windows(self, config: Config) -> Windows:
        period = config.size("sliding_window_pattern", 6)
        return Windows.read(config, self.layers, lambda layer: (layer + 1) % period != 0)

    def _read_rotary(self, config: Config) -> Rotary:
        by_layer = config.section("rope_parameters")
        # These are set for each kind of layer, in its own section.
        by_layer.only(rope_type=None, rope_theta=None)
        full = by_layer.section("full_attention")
        rope = config.section("rope_scaling") if config.get("rope_scaling") else full
        return scaled_rotary(config, rope, self.head_size, "rope_theta")

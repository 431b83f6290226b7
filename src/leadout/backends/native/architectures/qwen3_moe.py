"""Qwen3 with experts in place of some or all of its feed-forward blocks."""

from types import MappingProxyType

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import Windows, read_routing
from leadout.backends.native.config import Config
from leadout.kernels import Experts, Value


class Qwen3Moe(Llama):
    defaults = MappingProxyType(
        {
            "intermediate_size": 6144,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "sliding_window": 4096,
            "num_experts": 128,
            "num_experts_per_tok": 8,
        }
    )
    has_head_norms = True

    def read(self, config: Config) -> None:
        super().read(config)
        self.experts, self.per_row = read_routing(config, "num_experts", "num_experts_per_tok")
        self.expert_inner = config.size("moe_intermediate_size", 768)
        self.normalized = config.flag("norm_topk_prob", False)
        step, dense = config.size("decoder_sparse_step", 1), config.numbers("mlp_only_layers", [])
        self.sparse = [n not in dense and (n + 1) % step == 0 for n in range(self.layers)]

    def mlp(self, x: Value, layer: int, name: str) -> Value:
        if not self.sparse[layer]:
            return super().mlp(x, layer, name)
        layers = self.expert_layers(name, self.experts, self.expert_inner)
        experts = Experts(layers, self.per_row, self.activation, self.normalized)
        return self.graph.mix_experts(x, self.route(x, f"{name}.mlp.gate", self.experts), experts)

    def _read_windows(self, config: Config) -> Windows:
        if not config.flag("use_sliding_window", False):
            return Windows()
        return Windows.read(config, self.layers, lambda layer: True)

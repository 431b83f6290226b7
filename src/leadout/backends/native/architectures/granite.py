"""Granite: Llama with four constant multipliers, and Granite MoE, whose blocks are experts."""

from types import MappingProxyType

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import read_routing
from leadout.backends.native.config import Config
from leadout.kernels import DeviceMatrix, Experts, Value


class Granite(Llama):
    def read(self, config: Config) -> None:
        super().read(config)
        self.scale = config.number("attention_multiplier", 1)
        self.embedding_scale = config.number("embedding_multiplier", 1)
        self.residual_scale = config.number("residual_multiplier", 1)
        self.logit_divisor = config.number("logits_scaling", 1)

    def embed(self, table: DeviceMatrix) -> Value:
        return self.graph.scale(self.graph.embed(table), self.embedding_scale)

    def add(self, residual: Value, x: Value) -> Value:
        return self.graph.add(residual, self.graph.scale(x, self.residual_scale))

    def adjust_logits(self, logits: Value) -> Value:
        return self.graph.scale(logits, 1 / self.logit_divisor)


class GraniteMoe(Granite):
    defaults = MappingProxyType({"num_local_experts": 8, "num_experts_per_tok": 2})

    def read(self, config: Config) -> None:
        super().read(config)
        config.only(shared_intermediate_size=0)
        self.experts, self.per_row = read_routing(
            config, "num_local_experts", "num_experts_per_tok"
        )

    def mlp(self, x: Value, layer: int, name: str) -> Value:
        logits = self.route(x, f"{name}.block_sparse_moe.router.layer", self.experts)
        layers = self.expert_layers(name, self.experts, self.inner)
        return self.graph.mix_experts(x, logits, Experts(layers, self.per_row, self.activation))

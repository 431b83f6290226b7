"""gpt-oss: attention sinks, alternating windows, and experts with a clamped activation."""

from collections.abc import Sequence
from types import MappingProxyType

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import Windows, read_routing
from leadout.backends.native.config import Config
from leadout.kernels import Experts, Value

USUAL_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False}
USUAL_ROPE |= {"original_max_position_embeddings": 4096}


class GptOss(Llama):
    defaults = MappingProxyType(
        {
            "num_key_value_heads": 8,
            "head_dim": 64,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "attention_bias": True,
            "sliding_window": 128,
            "rope_theta": 150000.0,
            "rope_parameters": USUAL_ROPE,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        }
    )

    def read(self, config: Config) -> None:
        super().read(config)
        self.experts, self.per_row = read_routing(
            config, "num_local_experts", "num_experts_per_tok"
        )
        self.clamp = config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)

    def sinks(self, name: str) -> Sequence[float]:
        return self.weights.vector(f"{name}.self_attn.sinks", self.heads)

    def mlp(self, x: Value, layer: int, name: str) -> Value:
        logits = self.route(x, f"{name}.mlp.router", self.experts, bias=True)
        layers = self.expert_layers(name, self.experts, self.inner, bias=True)
        return self.graph.mix_experts(x, logits, Experts(layers, self.per_row, clamp=self.clamp))

    def _read_windows(self, config: Config) -> Windows:
        return Windows.read(config, self.layers, lambda layer: layer % 2 == 0)

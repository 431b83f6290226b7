"""Ministral 3: Mistral, with queries scaled up at each multiple of its training context."""

from types import MappingProxyType

from leadout.backends.native.architectures.mistral import Mistral
from leadout.backends.native.config import Config
from leadout.backends.native.rotary import rope_section
from leadout.kernels import Value

USUAL_ROPE = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
USUAL_ROPE |= {"original_max_position_embeddings": 16384, "mscale": 1.0, "mscale_all_dim": 1.0}


class Ministral3(Mistral):
    defaults = MappingProxyType(
        {
            "num_key_value_heads": 8,
            "head_dim": 128,
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-5,
            "rope_parameters": USUAL_ROPE,
        }
    )

    def read(self, config: Config) -> None:
        super().read(config)
        rope = rope_section(config)
        self.growth = rope.get("llama_4_scaling_beta") and rope.number("llama_4_scaling_beta")
        self.period = rope.size("original_max_position_embeddings", self.context_length)

    def positioned(self, heads: Value, part: str, layer: int, name: str) -> Value:
        heads = super().positioned(heads, part, layer, name)
        if part == "q" and self.growth:
            return self.graph.scale_by_position(heads, self.period, self.growth)
        return heads

"""Mistral: Llama, with one sliding window in every layer if the config has one."""

from types import MappingProxyType

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import Windows
from leadout.backends.native.config import Config


class Mistral(Llama):
    defaults = MappingProxyType(
        {"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    )

    def _read_windows(self, config: Config) -> Windows:
        return Windows.read(config, self.layers, lambda layer: True)

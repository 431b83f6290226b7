"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values."""

from types import MappingProxyType

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import Windows
from leadout.backends.native.config import Config


class Qwen2(Llama):
    defaults = MappingProxyType({"sliding_window": 4096, "max_position_embeddings": 32768})

    def read(self, config: Config) -> None:
        super().read(config)
        self.biased = "qkv"

    def _read_windows(self, config: Config) -> Windows:
        return upper_windows(config, self.layers)


def upper_windows(config: Config, layers: int) -> Windows:
    """Sliding windows from `max_window_layers` on. Most configs name a window but disable it."""
    if not config.flag("use_sliding_window", False):
        return Windows()
    first = config.size("max_window_layers", 28, least=0)
    return Windows.read(config, layers, lambda layer: layer >= first)

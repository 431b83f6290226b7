"""Qwen3: Llama, with a norm on each head of queries and keys."""

from types import MappingProxyType

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.architectures.qwen2 import Qwen2, upper_windows
from leadout.backends.native.blocks import Windows
from leadout.backends.native.config import Config


class Qwen3(Llama):
    defaults = MappingProxyType(Qwen2.defaults | {"head_dim": 128})
    has_head_norms = True

    def _read_windows(self, config: Config) -> Windows:
        return upper_windows(config, self.layers)

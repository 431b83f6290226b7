"""SmolLM3: Llama, in which every fourth layer has no rotary positions."""

from types import MappingProxyType

from leadout.backends.native.architectures.llama import Llama
from leadout.backends.native.blocks import Windows
from leadout.backends.native.config import Config
from leadout.backends.native.rotary import Rotary


class SmolLM3(Llama):
    defaults = MappingProxyType(
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        }
    )

    def rotary_of(self, layer: int) -> Rotary:
        return self.rotary if self.has_rotary[layer] else Rotary(())

    def _read_windows(self, config: Config) -> Windows:
        interval = config.size("no_rope_layer_interval", 4)
        usual = [(layer + 1) % interval for layer in range(self.layers)]
        # Despite its name, `no_rope_layers` has a 1 for each layer that uses RoPE.
        self.has_rotary = [*map(bool, config.numbers("no_rope_layers", usual))]
        if len(self.has_rotary) < self.layers:
            config.invalid("no_rope_layers", "a list with an entry for each layer")
        if not config.flag("use_sliding_window", False):
            return Windows()
        return Windows.read(config, self.layers, lambda layer: not self.has_rotary[layer])

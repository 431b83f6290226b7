"""Reads and validates the settings in a GGUF file's metadata, which is untrusted."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from leadout.checkpoints.files import damaged, quoted
from leadout.errors import LeadoutError

_MAX_LAYERS = 4096


class GgufKeys:
    """Keys are given without the architecture prefix that they have in the file."""

    def __init__(self, path: Path, metadata: Mapping[str, Any]) -> None:
        self.path, self.metadata = path, metadata
        self.architecture = str(metadata.get("general.architecture"))

    def get(self, key: str, default: object = None) -> Any:
        return self.metadata.get(f"{self.architecture}.{key}", default)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, list):
            raise self.unsupported(f"a separate {key} for each layer")
        if type(value) is not int or value < least:
            raise self.invalid(key)
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key)
        return float(value)

    @property
    def layers(self) -> int:
        """The model's own layers, without the multi-token prediction blocks that follow them."""
        layers = self.count("block_count")
        if self.architecture != "gemma4-assistant":  # which counts all its layers as such blocks
            layers -= self.count("nextn_predict_layers", 0, least=0)
        if not 0 < layers <= _MAX_LAYERS:
            raise self.invalid("block_count")
        return layers

    def per_layer(self, key: str, default: object = None) -> list[int]:
        """A value for each layer. The file may give a single one for all."""
        value = self.get(key, default)
        values = value[: self.layers] if isinstance(value, list) else [value] * self.layers
        if len(values) < self.layers or not all(isinstance(item, int) for item in values):
            raise self.invalid(key)
        return values

    def token_id(self, role: str) -> int | None:
        index = self.metadata.get(f"tokenizer.ggml.{role}_token_id")
        # Converters write "none" as -1, signed or unsigned.
        return index if type(index) is int and 0 <= index < 2**31 else None

    def invalid(self, key: str) -> LeadoutError:
        value = "missing" if self.get(key) is None else quoted(self.get(key))
        return damaged(self.path, f"{self.architecture}.{key} is {value}")

    def unsupported(self, feature: str) -> LeadoutError:
        return LeadoutError(
            f"{self.path} uses {feature}, which is not supported in GGUF files; "
            "use the model's safetensors version"
        )

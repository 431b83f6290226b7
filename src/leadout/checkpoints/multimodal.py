"""The text model inside a checkpoint that also sees images. The rest is never loaded."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from leadout.checkpoints.tensors import TensorEntry

_VISION = r"(model\.)?(vision_tower|multi_modal_projector)\."
# transformers has written the text model's names in both of these ways.
_TEXT = r"^(?:language_model\.|(model\.)language_model\.(?:model\.)?)"


def text_entries(
    config: Mapping[str, Any], entries: Mapping[str, TensorEntry]
) -> Mapping[str, TensorEntry]:
    """The text model's tensors, under the names that it has by itself."""
    if config.get("model_type") != "gemma3":
        return entries
    names = {name: re.sub(_TEXT, r"\1", name) for name in entries if not re.match(_VISION, name)}
    return {ours: replace(entries[name], name=ours) for name, ours in names.items()}


def vision_parameters(config: Mapping[str, Any]) -> int:
    """A little under what `text_entries` leaves out, from the config alone."""
    vision = config.get("vision_config")
    if config.get("model_type") == "gemma3" and isinstance(vision, Mapping):
        match [
            vision.get(key) for key in ("num_hidden_layers", "hidden_size", "intermediate_size")
        ]:
            case [int(layers), int(width), int(inner)] if min(layers, width, inner) > 0:
                return layers * width * (4 * width + 2 * inner)
    return 0

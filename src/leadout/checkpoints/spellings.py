"""Restores a model's published config keys and tensor names, where transformers saves others.

An architecture's code then has only one spelling of each to read.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from leadout.checkpoints.experts import separate_experts
from leadout.checkpoints.tensors import TensorEntry

_WITH_EXPERTS = ("granitemoe", "qwen3_moe", "qwen3_5_moe_text", "gemma4_text", "gpt_oss")
_GLOBAL_KEYS = (
    ("head_dim", "global_head_dim"),
    ("num_key_value_heads", "num_global_key_value_heads"),
)


def published_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    match config.get("model_type"):
        case "qwen3_moe" if "num_local_experts" in config:
            return {"num_experts": config["num_local_experts"], **config}
        case "gemma4_text":
            return _without_layer_overrides(config)
        case "gemma4_unified_text":  # Gemma 4 without per-layer embeddings or experts
            same = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0}
            defaults = {"max_position_embeddings": 262144, "sliding_window": 1024}
            return _without_layer_overrides({**defaults, **config, **same})
    return config


def published_entries(
    config: Mapping[str, Any], entries: Mapping[str, TensorEntry]
) -> Mapping[str, TensorEntry]:
    """`config` is the text model's."""
    model_type = config.get("model_type")
    if model_type not in _WITH_EXPERTS:
        return entries
    names = {
        name: name.replace("_moe.router.weight", "_moe.router.layer.weight") for name in entries
    }
    renamed = {ours: replace(entries[name], name=ours) for name, ours in names.items()}
    return separate_experts(renamed, interleaved=model_type == "gpt_oss")


def _without_layer_overrides(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Gemma 4's `per_layer_config`, where it only sizes the heads of all full-attention layers.

    Any other use of the key is left in place, for the architecture to refuse.
    """
    overrides, kinds = config.get("per_layer_config"), config.get("layer_types")
    if not (isinstance(overrides, Mapping) and isinstance(kinds, list)):
        return config
    full = {str(layer) for layer, kind in enumerate(kinds) if kind == "full_attention"}
    first: object = next(iter(overrides.values()), {})
    if not (
        isinstance(first, Mapping)
        and first.keys() <= dict(_GLOBAL_KEYS).keys()
        and all(override == first for override in overrides.values())
        and {layer.lstrip("0") or "0" for layer in overrides} in (full, set())
    ):
        return config
    published = {ours: first.get(key, config.get(key)) for key, ours in _GLOBAL_KEYS}
    return {**config, **published, "per_layer_config": None}

"""Undoes what a converter did to a model's tensors, to give them as they were published."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import numpy as np

from leadout.checkpoints.experts import separate_experts
from leadout.checkpoints.files import damaged, quoted
from leadout.checkpoints.gguf_architectures import Architecture
from leadout.checkpoints.gguf_keys import GgufKeys
from leadout.checkpoints.tensors import StoredTensor, TensorEntry
from leadout.checkpoints.views import misshapen, part, reshaped, rewritten, with_values

_NAME = re.compile(r"(?as)(?:blk\.(\d{1,9})\.)?(.*?)(\.weight|\.bias)?")
_MTP_LAYER = re.compile(r"(?a)mtp\.layers\.(\d+)\.(\w+)(\.weight|\.bias)")
_FUSED = re.compile(r"(.*)\.(?:self_attn|linear_attn)\.(qkv_proj|in_proj_qkvz|in_proj_ba)(\.\w+)")
_SMALLEST_FLOAT = float(np.finfo(np.float32).smallest_subnormal)


def renamed(
    entries: Iterable[TensorEntry], keys: GgufKeys, architecture: Architecture
) -> dict[str, TensorEntry]:
    """The text model's tensors under Hugging Face's names, but otherwise as they are stored."""
    table = {}
    for entry in entries:
        if not entry.name.startswith(architecture.unused_prefixes):
            ours = _our_name(entry.name, keys, architecture.names)
            if ours in table:
                raise damaged(entry.file, f"tensor {quoted(entry.name)} appears twice")
            table[ours] = replace(entry, name=ours)
    return table


def restored(
    table: Mapping[str, TensorEntry], config: Mapping[str, Any], architecture: Architecture
) -> dict[str, TensorEntry]:
    entries = (piece for entry in table.values() for piece in _unfused(entry, table, config))
    if config["model_type"] == "gemma4_text":  # its config says what this tensor does
        entries = (entry for entry in entries if entry.name != "rope_freqs.weight")
    return separate_experts({e.name: _restored(e, config, architecture) for e in entries})


def ollamas_mtp_head(
    entries: Iterable[TensorEntry],
    keys: GgufKeys,
    config: Mapping[str, Any],
    architecture: Architecture,
) -> dict[str, TensorEntry]:
    """The head in ollama's older Qwen3.5 files. Its converter renamed only the modules that the
    model's own layers have too, and did not add 1 to the head's norms."""
    table = {}
    for entry in (entry for entry in entries if entry.name.startswith("mtp.")):
        name = entry.name.replace("mtp.shared_head.norm.", "mtp.norm.")
        if layer := _MTP_LAYER.fullmatch(name):
            number, module, kind = layer.groups()
            if ours := architecture.names.get(f"blk.{{}}.{module}"):
                name = ours.replace("model.layers.{}", f"mtp.layers.{number}") + kind
        table[name] = replace(entry, name=name)
    return restored(table, config, replace(architecture, adds_one_to_norms=False))


def _our_name(name: str, keys: GgufKeys, names: Mapping[str, str]) -> str:
    parts = _NAME.fullmatch(name)
    assert parts  # every part of the pattern is optional
    layer, module, kind = parts.groups("")
    module = f"blk.{{}}.{module}" if layer else module
    if module + kind in names:
        ours = names[module + kind]
    elif module in names:
        ours = names[module] + kind
    else:
        raise keys.unsupported(f"a tensor named {quoted(name)}")
    if layer and keys.get("nextn_predict_layers") and int(layer) >= keys.layers:
        return ours.replace("model.layers.{}", f"mtp.layers.{int(layer) - keys.layers}")
    return ours.replace("{}", layer)


def _unfused(
    entry: TensorEntry, table: Mapping[str, TensorEntry], config: Mapping[str, Any]
) -> Iterator[TensorEntry]:
    """Splits projections that are stored as one tensor. The output projection gives the sizes."""
    if not (fused := _FUSED.fullmatch(entry.name)):
        yield entry
        return
    layer, module, kind = fused.groups()
    recurrent = table.get(f"{layer}.linear_attn.out_proj.weight")
    output = recurrent or table.get(f"{layer}.self_attn.o_proj.weight")
    if not (output and output.shape and entry.shape):
        raise misshapen(entry)
    rows, values = entry.shape[0], output.shape[-1]
    if module == "in_proj_ba":
        sizes = {"linear_attn.in_proj_b": rows // 2, "linear_attn.in_proj_a": rows - rows // 2}
    elif module == "in_proj_qkvz":
        sizes = {"linear_attn.in_proj_qkv": rows - values, "linear_attn.in_proj_z": values}
    elif recurrent:  # GGUF has one name for this and for the fused projections of attention
        sizes = {"linear_attn.in_proj_qkv": rows}
    else:
        # Each of Qwen3.5's query heads is followed by its output gate.
        queries = values * (2 if config["model_type"].startswith("qwen3_5") else 1)
        keys = (rows - queries) // 2
        sizes = {"self_attn.q_proj": queries, "self_attn.k_proj": keys}
        sizes["self_attn.v_proj"] = rows - queries - keys
    start = 0
    for name, size in sizes.items():
        yield part(entry, f"{layer}.{name}{kind}", start, start + size)
        start += size


def _restored(
    entry: TensorEntry, config: Mapping[str, Any], architecture: Architecture
) -> TensorEntry:
    name = entry.name
    if not (entry.shape and entry.size):
        return entry  # a wrong shape is refused when the tensor is opened
    if architecture.interleaves_rotary_pairs and (".q_proj." in name or ".k_proj." in name):
        return rewritten(entry, partial(_separate_rotary_pairs, head_size=config["head_dim"]))
    is_norm = name.endswith("norm.weight") or name.startswith("mtp.pre_fc_norm")
    if architecture.adds_one_to_norms and is_norm and ".linear_attn." not in name:
        return rewritten(entry, lambda stored: with_values(stored, stored.to_float32() - 1, "F32"))
    if name.endswith(".A_log"):
        return rewritten(entry, _log_of_decay)
    if name.endswith(".conv1d.weight"):
        return reshaped(entry, entry.shape[0], 1, entry.shape[-1])
    if name.endswith((".shared_expert_gate.weight", "confidence_head.proj.weight")):
        return reshaped(entry, 1, entry.shape[-1])
    return entry


def _separate_rotary_pairs(stored: StoredTensor, head_size: int) -> StoredTensor:
    """Reorders each head's rows from x0 y0 x1 y1 ... to x0 x1 ... y0 y1 ..."""
    rows = stored.shape[0]
    if len(stored.shape) == 1:
        stored.to_float32()  # refuses a quantized bias, whose values cannot be moved singly
    if head_size % 2 or rows % head_size:
        raise damaged(stored.file, f"tensor {stored.name} is not whole heads of rotary pairs")
    pairs = stored.data.reshape(rows // head_size, head_size // 2, 2, -1)
    return with_values(stored, pairs.swapaxes(1, 2).reshape(stored.data.shape), stored.type)


def _log_of_decay(stored: StoredTensor) -> StoredTensor:
    """The converter stores -exp(A_log). Decimal's logarithm is the same on every platform."""
    rates = (-stored.to_float32()).ravel().tolist()
    if min(rates) < 0:
        raise damaged(stored.file, f"tensor {stored.name} (ssm_a) holds positive values")
    logs = [float(Decimal(max(rate, _SMALLEST_FLOAT)).ln()) for rate in rates]
    return with_values(stored, np.array(logs, np.float32), "F32")

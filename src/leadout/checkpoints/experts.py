"""Gives the experts of every architecture and file format one layout: a tensor for each.

Expert E of a layer becomes `LAYER.mlp.experts.E.gate_proj.weight`, and likewise `up_proj` and
`down_proj`, each [outputs, inputs], with a `.bias` where it has one. Opening one of them reads
nothing of the other experts.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from leadout.checkpoints.files import damaged, quoted, reading
from leadout.checkpoints.tensors import StoredTensor, TensorEntry
from leadout.checkpoints.views import (
    ComputedEntry,
    computed,
    misshapen,
    part,
    reshaped,
    with_values,
)

# The largest models have under 100,000 expert tensors. The limit stops a damaged header from
# filling the memory.
_MAX_TENSORS = 500_000
_MXFP4_VALUES = 32  # in a block, which holds them in 16 bytes and has a scale of one byte

_LAYER = r"(?a)(?P<layer>(?:model|mtp)\.layers\.\d+)\.(?:mlp\.|block_sparse_moe\.)?"
_STACK = re.compile(
    rf"{_LAYER}(?:experts\.)?(?P<projection>(?<=experts\.)(?:gate_up|gate|up|down)_proj|"
    r"input_linear|output_linear)(?:[._](?P<kind>weight|bias|blocks|scales))?"
)
_SINGLE = re.compile(rf"{_LAYER}(?P<rest>experts\.\d+\..*)")
_PROJECTIONS = MappingProxyType(
    {
        "gate_proj": ("gate",),
        "up_proj": ("up",),
        "down_proj": ("down",),
        "gate_up_proj": ("gate", "up"),
        "input_linear": ("gate", "up"),  # Granite's names
        "output_linear": ("down",),
    }
)


def separate_experts(
    entries: Mapping[str, TensorEntry], interleaved: bool = False
) -> dict[str, TensorEntry]:
    """Replaces each stack of experts, [experts, outputs, inputs], with its members.

    A stack that holds both gate and up has gate's outputs first. With `interleaved`, as in
    gpt-oss's safetensors, the two alternate, and unquantized stacks are [experts, inputs, outputs].
    """
    table = {}
    for name, entry in entries.items():
        if single := _SINGLE.fullmatch(name):
            ours = f"{single['layer']}.mlp.{single['rest']}"
            table[ours] = replace(entry, name=ours)
        elif not (stack := _STACK.fullmatch(name)):
            table[name] = entry
        elif stack["kind"] != "scales":
            if not entry.shape or len(table) + entry.shape[0] > _MAX_TENSORS:
                raise misshapen(entry)
            table |= {member.name: member for member in _members(entries, stack, interleaved)}
    return table


def _members(
    entries: Mapping[str, TensorEntry], stack: re.Match[str], interleaved: bool
) -> Iterator[TensorEntry]:
    entry, projections = entries[stack[0]], _PROJECTIONS[stack["projection"]]
    kind, count = "bias" if stack["kind"] == "bias" else "weight", len(projections)
    scales = _scales_of(entry, entries) if stack["kind"] == "blocks" else None
    if not scales and len(entry.shape) != (2 if kind == "bias" else 3):
        raise misshapen(entry)
    outputs, rest = divmod(entry.shape[-1 if interleaved and not scales else 1], count)
    if rest or not entry.size:
        raise misshapen(entry)
    for expert in range(entry.shape[0]):
        whole = _expert(entry, expert)
        for index, projection in enumerate(projections):
            name = f"{stack['layer']}.mlp.experts.{expert}.{projection}_proj.{kind}"
            alternate = slice(index, None, count)
            if scales:
                yield _mxfp4(name, whole, _expert(scales, expert), alternate, outputs)
            elif interleaved:
                shape, size = (outputs, *whole.shape[:-1]), whole.size // count
                member = replace(whole, name=name, shape=shape, size=size)
                yield computed(member, partial(_columns_as_rows, whole, alternate))
            else:
                yield part(whole, name, index * outputs, (index + 1) * outputs)


def _expert(stack: TensorEntry, expert: int) -> TensorEntry:
    return reshaped(part(stack, stack.name, expert, expert + 1), *stack.shape[1:])


def _columns_as_rows(entry: TensorEntry, columns: slice) -> StoredTensor:
    stored = entry.load()
    values = stored.data.view(f"u{stored.data.shape[1] // entry.shape[-1]}")
    return with_values(stored, values.reshape(entry.shape)[..., columns].T, stored.type)


def _scales_of(blocks: TensorEntry, entries: Mapping[str, TensorEntry]) -> TensorEntry:
    """Blocks are [experts, outputs, blocks, 16] bytes, and scales [experts, outputs, blocks]."""
    name = blocks.name.removesuffix("blocks") + "scales"
    if (scales := entries.get(name)) is None:
        raise damaged(blocks.file, f"it has {quoted(blocks.name)} without {quoted(name)}")
    if len(scales.shape) != 3 or scales.size != scales.shape[0] * scales.shape[1] * scales.shape[2]:
        raise misshapen(scales)
    if blocks.shape != (*scales.shape, 16) or blocks.size != 16 * scales.size:
        raise misshapen(blocks)
    return scales


def _mxfp4(
    name: str, blocks: TensorEntry, scales: TensorEntry, rows: slice, outputs: int
) -> TensorEntry:
    shape = outputs, scales.shape[1] * _MXFP4_VALUES

    def in_gguf_layout() -> StoredTensor:
        # Here byte i holds values 2i and 2i + 1. In GGUF it holds values i and i + 16.
        pairs = _bytes(blocks)[rows]
        values = np.stack([pairs & 15, pairs >> 4], -1).reshape(outputs, -1, _MXFP4_VALUES)
        packed = values[..., :16] | values[..., 16:] << 4
        data = np.concatenate([_bytes(scales)[rows, :, None], packed], -1).reshape(outputs, -1)
        data.flags.writeable = False
        return StoredTensor(name, blocks.file, "MXFP4", shape, data)

    size = outputs * scales.shape[1] * 17
    return ComputedEntry(name, blocks.file, "MXFP4", shape, blocks.offset, size, in_gguf_layout)


def _bytes(entry: TensorEntry) -> NDArray[np.uint8]:
    with reading(entry.file) as file:
        entry.check_within(file.seek(0, 2))
        file.seek(entry.offset)
        return np.frombuffer(file.read(entry.size), np.uint8).reshape(entry.shape)

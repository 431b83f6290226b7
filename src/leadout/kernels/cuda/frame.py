"""What the launches of one pass refer to: its shape, and the addresses of its memory."""

import ctypes
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from leadout.kernels._native import Sees
from leadout.kernels.cuda.driver import Card
from leadout.kernels.cuda.fusion import Ending, Steps
from leadout.kernels.cuda.sources import struct
from leadout.kernels.layer_state import CacheLayout
from leadout.kernels.operations import Value

BLOCK, RUN = 32, 256  # values
QUANTIZED_RUN_BYTES = 384
NO_ACTIVATION = -1

AttentionKind = tuple[bool, int, Sees, int]  # on scored rows or all; cache shape; what; window


@dataclass(frozen=True)
class PassShape:
    """All that a pass's launches depend on. Pairs are for all the rows, and for the scored ones."""

    rows: tuple[int, int]
    group_rows: tuple[int, int]  # the most rows that attend together
    groups: tuple[int, int]
    sequences: int  # these three are for recurrent layers; the last two are upper bounds
    steps: int
    scratch_tiles: int
    slots: Mapping[AttentionKind, int]  # an upper bound on how far a row reaches

    @classmethod
    def of(cls, numbers: Sequence[int], kinds: Sequence[AttentionKind]) -> "PassShape":
        """From the numbers of csrc/flat_batch.cpp."""
        rows, scored, size, groups, scored_size, scored_groups, sequences, steps, tiles, *slots = (
            numbers
        )
        by_kind = dict(zip(kinds, slots, strict=True))
        return cls(
            (rows, scored),
            (size, scored_size),
            (groups, scored_groups),
            sequences,
            steps,
            tiles,
            by_kind,
        )


class Memory(Protocol):
    def buffer(self, name: Hashable, size: int) -> int:
        """The address of at least `size` bytes, which every step that names them shares."""

    def constant(self, values: Sequence[float] | Sequence[Sequence[float]]) -> int:
        """The address of these floats, with rows padded to whole blocks, or 0 for none."""

    def table(self, name: Hashable, make: Callable[[], bytes]) -> int:
        """The address of what `make` returned when the name was first used."""


@dataclass(frozen=True)
class Frame:
    shape: PassShape
    card: Card
    layout: CacheLayout
    steps: Steps
    registers: Mapping[Value, int]
    memory: Memory
    tables: int  # the address of the pass's PassTables

    def rows(self, value: Value) -> int:
        return self.shape.rows[value.scored]

    def row_set(self, scored: bool) -> ctypes.Structure:
        first = self.shape.rows[0] if scored else 0
        return struct("RowSet", tables=self.tables, first=first, count=self.shape.rows[scored])

    def floats(self, value: Value | None) -> int:
        if value is None:
            return 0
        return self.memory.buffer(
            ("floats", self.registers[value]), float_bytes(self.rows(value), value.width)
        )

    def quantized(self, value: Value) -> int:
        size = quantized_bytes(self.rows(value), value.width)
        return self.memory.buffer(("quantized", self.registers[value]), size)

    def ending(self, ending: Ending, quantizes: bool = True) -> ctypes.Structure:
        value = ending.value
        return struct(
            "Ending",
            gate=self.floats(ending.gate),
            activation=NO_ACTIVATION if ending.activation is None else ending.activation.value,
            factor=ending.factor,
            addend=self.floats(ending.addend),
            floats=self.floats(value) if value in self.steps.as_floats else 0,
            quantized=self.quantized(value) if quantizes and value in self.steps.quantized else 0,
            blocks=blocks_in(value.width),
        )

    def cache_place(self, layer: int) -> ctypes.Structure:
        kind, place = self.layout.attention(layer)
        size = self.layout.groups[kind].element_bytes
        return struct(
            "CachePlace",
            group=place.group,
            layer=place.layer,
            heads=kind.heads,
            head_size=kind.head_size,
            element_bytes=size,
        )


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def blocks_in(width: int) -> int:
    return ceil_div(width, BLOCK)


def runs_in(width: int) -> int:
    return ceil_div(width, RUN)


def float_bytes(rows: int, width: int) -> int:
    return rows * blocks_in(width) * BLOCK * 4


def quantized_bytes(rows: int, width: int) -> int:
    return rows * runs_in(width) * QUANTIZED_RUN_BYTES

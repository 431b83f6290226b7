"""Read a GGUF file's metadata and table of tensors, quickly and in bounded memory."""

import mmap
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

from leadout.checkpoints.files import damaged, quoted, reading
from leadout.checkpoints.tensors import (
    BLOCKS,
    INTEGERS,
    TensorEntry,
    check_layout,
    stored_size,
    unsupported_type,
)
from leadout.errors import LeadoutError

MAGIC = b"GGUF"

# A vocabulary of 262,000 tokens with scores, types and merges is 1.3 million values in 16 MB.
MAX_HEADER_BYTES = 64_000_000
_MAX_VALUES = 3_000_000
_MAX_ENTRIES = 65_536
_MAX_DIMENSIONS = 4

_STRING, _ARRAY = 8, 9
_NUMBER_FORMATS = MappingProxyType(
    {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
)
_LENGTH = struct.Struct("<Q")
# ggml's type numbers. Those not in BLOCKS are listed so that an error can name them.
_TENSOR_TYPES = MappingProxyType({
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS",
    17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S",
    23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16",
    34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0",
})  # fmt: skip


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]  # arrays are lists
    entries: list[TensorEntry]  # under GGUF's names, with shapes outermost first


def read_header(path: Path) -> GgufHeader:
    with reading(path) as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise damaged(path, "it does not start as a GGUF file")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = _Parser(path, data).header()
            check_layout(header.entries, len(data))
            return header


def read_streamed_header(path: Path, chunks: Iterable[bytes]) -> GgufHeader:
    """Parse the header from a stream of `chunks`, reading at most twice the header's size."""
    data, tried = bytearray(), 0
    for chunk in chunks:
        data += chunk
        if len(data) >= max(2 * tried, len(MAGIC)):
            tried = len(data)
            with suppress(_TruncatedError):
                return _parse_start(path, data)
    return _parse_start(path, data)


def _parse_start(path: Path, data: bytearray) -> GgufHeader:
    if not data.startswith(MAGIC):
        raise LeadoutError(f"{path} does not start as a GGUF file; choose another")
    return _Parser(path, data).header()


class _TruncatedError(LeadoutError):
    """The data ends inside the header."""


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap | bytearray) -> None:
        self._path = path
        self._data = data
        self._position = len(MAGIC)
        self._end = min(len(data), MAX_HEADER_BYTES)
        self._values_left = _MAX_VALUES

    def header(self) -> GgufHeader:
        version, tensor_count, key_count = self._unpack("IQQ")
        if version not in (2, 3):
            kind = "big-endian" if version % 65536 == 0 else f"version {version}"
            raise LeadoutError(
                f"{self._path} is {kind} GGUF; use a little-endian file of version 2 or 3"
            )
        if max(tensor_count, key_count) > _MAX_ENTRIES:
            raise self._absurd(f"{tensor_count} tensors and {key_count} keys")
        metadata = {self._strings(1)[0]: self._value() for _ in range(key_count)}
        tensors = [self._tensor() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise self._absurd(f"an alignment of {quoted(alignment)}")
        start = self._position + -self._position % alignment
        entries = []
        for name, tensor_type, shape, offset in tensors:
            size = stored_size(tensor_type, shape) or 0
            entries.append(TensorEntry(name, self._path, tensor_type, shape, start + offset, size))
        return GgufHeader(metadata, entries)

    def _tensor(self) -> tuple[str, str, tuple[int, ...], int]:
        (name,) = self._strings(1)
        (rank,) = self._unpack("I")
        if rank > _MAX_DIMENSIONS:
            raise self._absurd(f"{rank} dimensions for tensor {quoted(name)}")
        *dimensions, code, offset = self._unpack(f"{rank}QIQ")
        tensor_type = _TENSOR_TYPES.get(code, f"number {code}")
        if tensor_type not in BLOCKS and not (name == "d2t" and tensor_type in INTEGERS):
            raise unsupported_type(self._path, name, tensor_type)
        return name, tensor_type, tuple(reversed(dimensions)), offset

    def _value(self) -> Any:
        (kind,) = self._unpack("I")
        return self._values(*self._unpack("IQ")) if kind == _ARRAY else self._values(kind, 1)[0]

    def _values(self, kind: int, count: int) -> list[Any]:
        self._values_left -= count
        if self._values_left < 0:
            raise self._absurd(f"more than {_MAX_VALUES} values")
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBER_FORMATS:
            raise self._absurd(f"values of type {kind}")
        return list(self._unpack(f"{count}{_NUMBER_FORMATS[kind]}"))

    def _strings(self, count: int) -> list[str]:
        # The hot loop, run for every token and merge: it calls no methods of ours.
        data, position, end, read_length = (
            self._data,
            self._position,
            self._end,
            _LENGTH.unpack_from,
        )
        strings = []
        for _ in range(count):
            start = position + 8
            position = start + read_length(data, position)[0] if start <= end else start
            if position > end:
                raise self._overrun(position)
            strings.append(data[start:position].decode("utf-8", "replace"))
        self._position = position
        return strings

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        start = self._position
        self._position += struct.calcsize("<" + layout)
        if self._position > self._end:
            raise self._overrun(self._position)
        return struct.unpack_from("<" + layout, self._data, start)

    def _overrun(self, position: int) -> LeadoutError:
        if position > MAX_HEADER_BYTES:
            return self._absurd(f"a length of {position} bytes")
        cause = f"it is truncated, at {self._end} bytes, inside its header"
        return _TruncatedError(*damaged(self._path, cause).args)

    def _absurd(self, claim: str) -> LeadoutError:
        return damaged(self._path, f"its header is absurd, with {claim}")

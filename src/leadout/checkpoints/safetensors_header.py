"""Read the table of tensors at the start of a safetensors file."""

from pathlib import Path
from typing import Any

from leadout.checkpoints.files import MAX_JSON_BYTES, damaged, parse_json, quoted, reading
from leadout.checkpoints.tensors import TensorEntry, check_layout

_MAX_DIMENSIONS = 8


def read_entries(path: Path) -> dict[str, TensorEntry]:
    with reading(path) as file:
        file_size = path.stat().st_size
        header_size = int.from_bytes(file.read(8), "little")
        if header_size > MAX_JSON_BYTES:
            raise damaged(path, f"its header claims an absurd {header_size} bytes")
        if 8 + header_size > file_size:
            raise damaged(path, f"it is truncated, at {file_size} bytes, inside its header")
        header = parse_json(file.read(header_size), path)
    header.pop("__metadata__", None)
    entries = {name: _entry(path, name, fields, 8 + header_size) for name, fields in header.items()}
    check_layout(entries.values(), file_size)
    return entries


def _entry(path: Path, name: str, fields: Any, data_start: int) -> TensorEntry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [start, end]} if (
            len(shape) <= _MAX_DIMENSIONS
            and all(type(number) is int and 0 <= number < 2**63 for number in (*shape, start, end))
            and start <= end
        ):
            return TensorEntry(name, path, dtype, tuple(shape), data_start + start, end - start)
    raise damaged(path, f"its header's entry for tensor {quoted(name)} is invalid")

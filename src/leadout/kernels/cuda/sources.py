"""The kernels' source: a program for each instance of a kernel, and its arguments' layout."""

import ctypes
import functools
import hashlib
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leadout.atomic import atomic_write
from leadout.errors import LeadoutError
from leadout.kernels import _native
from leadout.kernels._native import Format
from leadout.machine import cache_folder

SOURCE = Path(__file__).with_name("source")
SHARED = Path(_native.__file__).with_name("shared")  # the headers that the CPU's kernels use too
INCLUDED = SOURCE, SHARED.parent

_SCALARS = {
    "int": ctypes.c_int,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "uint64_t": ctypes.c_uint64,
}
_MEMBER = re.compile(r"^  (?:const )?(\w+)(\*?) (\w+)(?:\[(\d+)\])?;", re.MULTILINE)


@dataclass(frozen=True)
class Kernel:
    file: str
    function: str  # with its template's arguments
    arguments: str  # the struct that it takes
    threads: int  # in a block, at most

    def program(self) -> str:
        size = ctypes.sizeof(_structs()[self.arguments])
        return (
            f'#include "{self.file}"\nusing namespace leadout;\n'
            f"static_assert(sizeof({self.arguments}) == {size});\n"
            f"KERNEL({self.threads}, {self.arguments}) {{ {self.function}(arguments); }}\n"
        )


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: ctypes.Structure
    grid: tuple[int, ...]
    shared_bytes: int = 0
    threads: int = 0  # if fewer than the kernel's most


def struct(name: str, /, **members: Any) -> ctypes.Structure:
    """One of arguments.h. A pointer is an integer, an array a tuple, and the default is zero."""
    return _structs()[name](**members)


def format_name(held: Format) -> str:
    return f"Format::{held.name}"


@functools.cache
def _structs() -> Mapping[str, type[ctypes.Structure]]:
    structs: dict[str, Any] = {}
    text = (SOURCE / "arguments.h").read_text("utf-8")
    for name, body in re.findall(r"^struct (\w+) \{$(.*?)^\};", text, re.MULTILINE | re.DOTALL):
        fields = []
        for kind, is_pointer, member, count in _MEMBER.findall(body):
            own: Any = ctypes.c_uint64 if is_pointer else _SCALARS.get(kind) or structs[kind]
            fields.append((member, own * int(count) if count else own))
        # With no slots, a misspelt member is an error.
        structs[name] = type(name, (ctypes.Structure,), {"_fields_": fields, "__slots__": ()})
    return structs


@functools.cache
def digest_of(*folders: Path) -> str:
    files = (path for folder in folders for path in sorted(folder.iterdir()) if path.is_file())
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def cached(key: str, build: Callable[[], bytes]) -> Path:
    """A file with what `build` returns, which later processes reuse until the source changes."""
    name = hashlib.sha256(f"{digest_of(SOURCE, SHARED)} {key}".encode()).hexdigest()[:32]
    kept, temporary = cache_folder("kernels"), Path(_temporary().name) / name
    for path in (kept / name, temporary) if kept else (temporary,):
        with suppress(OSError):
            if path.is_file():
                return path
    data = build()
    if kept:
        with suppress(OSError, LeadoutError):  # the cache only saves time
            kept.mkdir(parents=True, exist_ok=True)
            with atomic_write(kept / name) as file:
                file.write(data)
            return kept / name
    temporary.write_bytes(data)
    return temporary


@contextmanager
def scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "output"


@functools.cache
def _temporary() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="leadout-kernels-")

"""Runs the CUDA kernels on a CPU, under LEADOUT_CUDA=emulate. It is for tests, and very slow."""

import ctypes
import functools
import os
import platform
import subprocess
from pathlib import Path

from leadout.errors import LeadoutError
from leadout.kernels.cuda import sources
from leadout.kernels.cuda.sources import Kernel

FOLDER = Path(__file__).parent
_FLAGS = (
    "-std=c++20",
    "-shared",
    "-fPIC",
    "-ffp-contract=off",
    "-fno-strict-aliasing",
    "-fno-math-errno",
)
_WARNINGS = ("-Wall", "-Wextra", "-Wno-unknown-pragmas", "-Wno-maybe-uninitialized", "-Werror")
# Fibers switch by jumps that the checked forms of these two would refuse.
_FIBERS = ("-U_FORTIFY_SOURCE", "-fcf-protection=none")
_VECTORS = ("-mavx2", "-mfma", "-mf16c") if platform.machine() == "x86_64" else ()


# `fails` makes every launch fail, and `flips_bits` changes every copy to the host.
SETTINGS = (
    "driver_version",
    "devices",
    "capability",
    "processors",
    "shared_bytes",
    "memory",
    "fails",
    "flips_bits",
)
COUNTS = (
    "used",
    "most_used",
    "launches",
    "graph_launches",
    "waits",
    "bytes_to_host",
    "bytes_to_gpu",
    "pinned",
)


class Card(ctypes.Structure):
    """The GPU that is emulated, which tests may change, and counts of what it did."""

    _fields_ = tuple((name, ctypes.c_int64) for name in (*SETTINGS, *COUNTS))


@functools.cache
def install() -> Card:
    """Load the stand-in for NVIDIA's library. The bindings then find it by its name."""
    files = FOLDER / "libcuda.cpp", FOLDER / "threads.cpp"
    options = (
        "-O2",
        "-ftree-vectorize",
        "-Wl,-soname,libcuda.so.1",
        "-Wl,-Bsymbolic-functions",
        *map(str, files),
        "-ldl",
    )
    library = ctypes.CDLL(str(_built("", options)), ctypes.RTLD_GLOBAL)
    return Card.in_dll(library, "emulated_card")


def compile_kernel(kernel: Kernel) -> bytes:
    """What the stand-in takes for a module's image."""
    checks = "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"
    # Kernels share the names of inline functions, and each must call its own.
    options = "-O1", *checks, "-fno-gnu-unique", "-fvisibility-inlines-hidden", "-xc++", "-"
    return os.fsencode(_built(kernel.program(), options)) + b"\0"


def _built(text: str, options: tuple[str, ...]) -> Path:
    def build() -> bytes:
        includes = (f"-I{folder}" for folder in (FOLDER, *sources.INCLUDED))
        with sources.scratch_file() as out:
            line = [
                "g++",
                *_FLAGS,
                *_WARNINGS,
                *_FIBERS,
                *_VECTORS,
                *includes,
                *options,
                "-o",
                str(out),
            ]
            try:
                subprocess.run(line, input=text, text=True, capture_output=True, check=True)
            except FileNotFoundError:
                raise LeadoutError(
                    "LEADOUT_CUDA=emulate needs g++; install it, or unset that"
                ) from None
            except subprocess.CalledProcessError as error:
                raise RuntimeError(error.stderr) from None
            return out.read_bytes()

    own = sources.digest_of(FOLDER)
    return sources.cached(f"emulated {own} {_VECTORS} {options[0]} {text}", build)

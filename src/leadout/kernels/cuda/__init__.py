"""NVIDIA GPUs, on kernels that give the CPU's exact bits. It is imported in full only on use."""

import functools
import os
from typing import TYPE_CHECKING

from leadout.errors import LeadoutError, missing_extra
from leadout.kernels._native import Cpu

if TYPE_CHECKING:
    from leadout.kernels.cuda.device import GpuDevice
    from leadout.kernels.cuda.driver import Driver

MODES = ("emulate", "overlap")


def mode() -> str | None:
    if (name := os.environ.get("LEADOUT_CUDA") or None) not in (None, *MODES):
        raise LeadoutError(f"LEADOUT_CUDA is {name!r}; set it to {' or '.join(MODES)}, or unset it")
    return name


def is_installed() -> bool:
    """Whether the cuda extra is. torch may have brought an older version of its packages."""
    from importlib.metadata import PackageNotFoundError, version

    try:
        return all(
            version(name).startswith("13.") for name in ("cuda-bindings", "nvidia-cuda-nvrtc")
        )
    except PackageNotFoundError:
        return False


def open_gpu(cpu: Cpu, index: int = 0, cap: int | None = None) -> "GpuDevice":
    """`cap` is the most bytes to allocate. Raises GpuError if there is no such GPU, or if it or its
    driver is too old."""
    if not is_installed():
        raise missing_extra("device=cuda", "cuda")
    from leadout.kernels.cuda.device import GpuDevice

    name = f"cuda:{index}" if index else "cuda"
    return GpuDevice(name, open_driver(index, mode()), cpu, mode() == "emulate", cap)


@functools.cache  # kernels stay loaded for the next model
def open_driver(index: int, how: str | None) -> "Driver":
    from leadout.kernels.cuda.driver import Driver

    if how == "emulate":
        from leadout.kernels.cuda import emulator

        emulator.install()
        return Driver(index, lambda kernel, _: emulator.compile_kernel(kernel), overlap=True)
    from leadout.kernels.cuda.compiler import compile_kernel

    return Driver(index, compile_kernel, overlap=how == "overlap")

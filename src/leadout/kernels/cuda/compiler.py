"""Compiles a kernel with NVRTC, which needs neither a CUDA toolkit nor a GPU."""

import os
from typing import Any

from cuda.bindings import nvrtc

from leadout.errors import GpuError
from leadout.kernels.cuda import sources
from leadout.kernels.cuda.sources import Kernel

# A multiply-add that the compiler fused, or a fast division, would change the bits.
EXACT = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
# NVRTC has no standard library, and the kernels need only these few names from it.
STANDARD_HEADERS = {
    b"cstddef": b"\n",
    b"cstdint": b"""#pragma once
        using int8_t = signed char; using uint8_t = unsigned char;
        using int16_t = short; using uint16_t = unsigned short;
        using int32_t = int; using uint32_t = unsigned;
        using int64_t = long long; using uint64_t = unsigned long long;
    """,
}


def compile_kernel(kernel: Kernel, capability: int) -> bytes:
    """The binary for GPUs of one compute capability, such as 89."""
    key = f"NVRTC {nvrtc.nvrtcVersion()[1:]} {capability} {EXACT} {kernel.program()}"
    return sources.cached(key, lambda: compile_afresh(kernel, capability)[0]).read_bytes()


def compile_afresh(kernel: Kernel, capability: int, *options: str) -> tuple[bytes, str]:
    """The binary, and the compiler's log."""
    headers, text = STANDARD_HEADERS, kernel.program().encode()
    program = _checked(
        nvrtc.nvrtcCreateProgram(text, b"kernel.cu", len(headers), [*headers.values()], [*headers])
    )
    try:
        line = (
            f"--gpu-architecture=sm_{capability}",
            "--std=c++20",
            "--device-as-default-execution-space",
            *(f"-I{folder}" for folder in sources.INCLUDED),
            *EXACT,
            *options,
        )
        (status,) = nvrtc.nvrtcCompileProgram(program, len(line), [*map(os.fsencode, line)])
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        nvrtc.nvrtcGetProgramLog(program, log)
        message = log.decode(errors="replace").strip("\0\n ")
        if status:
            error = GpuError(
                f"NVRTC cannot compile the kernels for compute capability {capability / 10} "
                f"({message.partition(chr(10))[0]}); upgrade nvidia-cuda-nvrtc"
            )
            error.add_note(message)
            raise error
        binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        nvrtc.nvrtcGetCUBIN(program, binary)
        return bytes(binary), message
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _checked(reply: tuple[Any, Any]) -> Any:
    status, value = reply
    if status:
        raise GpuError(f"NVRTC failed with {status.name}; reinstall the cuda extra")
    return value

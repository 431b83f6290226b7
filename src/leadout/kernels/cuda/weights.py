"""Matrices in a GPU's memory. Floats lie as on the CPU, and integers as source/integer_weights.h
says."""

from collections.abc import Sequence
from dataclasses import dataclass

from leadout.kernels._native import Format, run_bytes
from leadout.kernels.cuda.driver import Driver
from leadout.kernels.cuda.frame import blocks_in, ceil_div, runs_in
from leadout.kernels.cuda.memory import Region
from leadout.kernels.cuda.sources import Kernel, Launch, format_name, struct
from leadout.kernels.cuda.tiles import BLOCKS_PER_RUN, is_integer
from leadout.kernels.operations import DeviceMatrix

WARPS = 4


@dataclass(frozen=True)
class GpuMatrix:
    format: Format
    outputs: int
    inputs: int
    region: Region

    @property
    def nbytes(self) -> int:
        return self.region.size


def gpu_bytes(matrix: DeviceMatrix) -> int:
    """Integer weights are padded to whole runs."""
    held, inputs = matrix.format, matrix.inputs
    blocks = runs_in(inputs) * BLOCKS_PER_RUN if is_integer(held) else blocks_in(inputs)
    return blocks_in(matrix.outputs) * blocks * run_bytes(held) // BLOCKS_PER_RUN


def repack(driver: Driver, matrices: Sequence[DeviceMatrix], packed: int, to: int) -> None:
    """From the CPU's layout to the GPU's. The matrices are adjacent and differ only in outputs."""
    held, inputs = matrices[0].format, matrices[0].inputs
    if not is_integer(held):
        return driver.copy(to, packed, sum(matrix.nbytes for matrix in matrices))
    panels = sum(blocks_in(matrix.outputs) for matrix in matrices)
    arguments = struct(
        "RepackArguments", packed=packed, to=to, panels=panels, blocks=blocks_in(inputs)
    )
    grid = (ceil_div(2 * panels * runs_in(inputs), WARPS),)
    return driver.launch([Launch(repack_kernel(held), arguments, grid)], overlap=False)


def repack_kernel(held: Format) -> Kernel:
    return Kernel("tables.cu", f"repack<{format_name(held)}>", "RepackArguments", 32 * WARPS)

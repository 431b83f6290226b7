"""An NVIDIA GPU as a device."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from leadout.errors import OutOfMemoryError
from leadout.kernels._native import PAGE_SLOTS, CacheShape, Cpu, Format, Matrix, Pages, run_bytes
from leadout.kernels.cuda import NVRTC
from leadout.kernels.cuda.driver import Driver, Resource
from leadout.kernels.cuda.executor import GpuPass
from leadout.kernels.cuda.frame import GpuMatrix, blocks_in, runs_in
from leadout.kernels.cuda.memory import GpuPool, Region, Slabs
from leadout.kernels.cuda.sources import (
    SHARED,
    SOURCE,
    Kernel,
    Launch,
    digest_of,
    format_name,
    struct,
)
from leadout.kernels.cuda.tiles import is_integer
from leadout.kernels.operations import Computation

MOVES_PER_LAUNCH = 32
# Left free for activations, attention's scores and the driver's own needs, such as graphs.
WORKING_BYTES, WORKING_SHARE = 768 << 20, 8


@dataclass
class _Pools:
    """Whoever allocates can reclaim the pools' spare pages, without keeping the pools alive."""

    driver: Driver
    by_size: "weakref.WeakValueDictionary[int, GpuPool]"

    def allocate(self, size: int) -> Resource:
        try:
            return self.driver.allocate(size)
        except OutOfMemoryError:
            for pool in self.by_size.values():
                pool.trim()
            return self.driver.allocate(size)


class GpuDevice:
    """It holds one target and its drafters. Their memory is freed with them."""

    def __init__(self, name: str, driver: Driver, cpu: Cpu, emulated: bool) -> None:
        self.name, self.driver, self.cpu, self.emulated = name, driver, cpu, emulated
        self._pools = _Pools(driver, weakref.WeakValueDictionary())
        self.pools: list[GpuPool] = []
        self.allocate = self._pools.allocate
        # Pages have slabs of their own, which can be freed while the weights stay.
        self._constants, self._pages = (Slabs(self.allocate, not emulated) for _ in range(2))

    @property
    def identity(self) -> str:
        code = Path(__file__).parent
        kernels = digest_of(SOURCE, SHARED, code, code / "launches")
        return f"{self.driver.card.identity} {self.driver.overlap} {version(NVRTC)} {kernels}"

    def hold(self, matrix: Matrix) -> GpuMatrix:
        """Float weights lie as on the CPU. A kernel puts integer ones in its own order."""
        held, panels, blocks = matrix.format, blocks_in(matrix.outputs), blocks_in(matrix.inputs)
        size = (
            panels * runs_in(matrix.inputs) * run_bytes(held) if is_integer(held) else matrix.nbytes
        )
        with self.driver as driver:
            region = self._constants.take(size)
            if is_integer(held):
                staging = self.allocate(matrix.nbytes)
                driver.write(staging.handle, matrix.view())
                arguments = struct(
                    "RepackArguments",
                    to=region.address,
                    panels=panels,
                    blocks=blocks,
                    packed=staging.handle,
                )
                halves = 2 * panels * runs_in(matrix.inputs)
                driver.launch([Launch(repack_kernel(held), arguments, (-(-halves // 4),))])
            else:
                driver.write(region.address, matrix.view())
            driver.wait()  # with overlapping launches, a product may read its weights at any time
        return GpuMatrix(held, matrix.outputs, matrix.inputs, region)

    def upload(self, data: bytes) -> Region:
        with self.driver as driver:
            region = self._constants.take(len(data))
            driver.write(region.address, data)
        return region

    def pool(self, page_bytes: int) -> GpuPool:
        if (pool := self._pools.by_size.get(page_bytes)) is None:
            pool = GpuPool(page_bytes, self.driver, self._pages)
            self._pools.by_size[page_bytes] = pool
            self.pools.append(pool)
        return pool

    def move_slots(
        self, shape: CacheShape, pages: Pages, slots: Sequence[int], first: int, /
    ) -> None:
        moves = [
            (
                pages.address_of_slot(slot),
                pages.address_of_slot(to),
                slot % PAGE_SLOTS,
                to % PAGE_SLOTS,
            )
            for to, slot in enumerate(slots, first)
        ]
        kernel, grid = move_kernel(shape.element_bytes), (shape.layers * shape.heads,)
        arguments = partial(struct, "MoveArguments", head_size=shape.head_size)
        parts = (moves[at : at + MOVES_PER_LAUNCH] for at in range(0, len(moves), MOVES_PER_LAUNCH))
        with self.driver as driver:
            driver.launch(
                [Launch(kernel, arguments(count=len(p), moves=tuple(p)), grid) for p in parts]
            )

    def compile(self, computation: Computation) -> GpuPass:
        return GpuPass(self, computation)

    def free_memory(self) -> int:
        with self.driver as driver:
            free, total = driver.memory()
        spare = sum(pool.spare_bytes for pool in self.pools)
        return max(free + spare - min(WORKING_BYTES, total // WORKING_SHARE), 0)


def repack_kernel(held: Format) -> Kernel:
    return Kernel("tables.cu", f"repack<{format_name(held)}>", "RepackArguments", 128)


def move_kernel(element_bytes: int) -> Kernel:
    return Kernel("heads.cu", f"move_slots<uint{8 * element_bytes}_t>", "MoveArguments", 256)

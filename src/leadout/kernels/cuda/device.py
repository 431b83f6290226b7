"""An NVIDIA GPU as a device."""

import weakref
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from leadout.errors import OutOfMemoryError
from leadout.kernels._native import PAGE_SLOTS, CacheShape, Cpu, Matrix, Pages
from leadout.kernels.cuda.driver import Driver, Resource
from leadout.kernels.cuda.executor import GpuPass
from leadout.kernels.cuda.host_weights import Streamer
from leadout.kernels.cuda.memory import GpuPool, Region, Slabs
from leadout.kernels.cuda.ranking import GpuPendingTokens
from leadout.kernels.cuda.sources import (
    SHARED,
    SOURCE,
    Kernel,
    Launch,
    digest_of,
    struct,
)
from leadout.kernels.cuda.tiles import is_integer
from leadout.kernels.cuda.weights import GpuMatrix, gpu_bytes, repack
from leadout.kernels.operations import Computation
from leadout.machine import format_bytes

MOVES_PER_LAUNCH = 32
# Left free for activations, attention's scores and the driver's own needs, such as graphs.
WORKING_BYTES, WORKING_SHARE = 768 << 20, 2


class _Allocator:
    """Keeps a device's allocations under its cap, and reclaims spare pages before it gives up."""

    def __init__(self, driver: Driver, cap: int | None) -> None:
        self._driver, self._cap = driver, cap
        self._sizes = weakref.WeakKeyDictionary[Resource, int]()
        self.pools = weakref.WeakValueDictionary[int, GpuPool]()  # which refer to this object

    def memory(self) -> tuple[int, int]:
        """The free bytes, and all."""
        free, total = self._driver.memory()
        if self._cap is None:
            return free, total
        return min(free, self._cap - sum(self._sizes.values())), min(total, self._cap)

    def allocate(self, size: int) -> Resource:
        with self._driver:
            try:
                return self._allocate(size)
            except OutOfMemoryError:
                for pool in self.pools.values():
                    pool.trim()
                return self._allocate(size)

    def _allocate(self, size: int) -> Resource:
        if self._cap is not None and size > (free := self.memory()[0]):
            raise OutOfMemoryError(
                f"the GPU needs {format_bytes(size)} more, but {format_bytes(free)} is free under "
                "gpu_memory; raise that, or use fewer tokens"
            )
        self._sizes[allocation := self._driver.allocate(size)] = size
        return allocation


class GpuDevice:
    """It holds one target and its drafters. Their memory is freed with them."""

    def __init__(
        self, name: str, driver: Driver, cpu: Cpu, emulated: bool, cap: int | None
    ) -> None:
        """It allocates at most `cap` bytes."""
        self.name, self.driver, self.cpu, self.emulated = name, driver, cpu, emulated
        self._allocator = _Allocator(driver, cap)
        self.pools: list[GpuPool] = []
        self.streamer: Streamer | None = None  # for weights that stay on the host
        # Pages have slabs of their own, which can be freed while the weights stay.
        self._constants, self._pages = (
            Slabs(self._allocator.allocate, not emulated) for _ in range(2)
        )

    @property
    def identity(self) -> str:
        code = Path(__file__).parent
        kernels = digest_of(SOURCE, SHARED, code, code / "launches")
        modes = self.driver.overlap, bool(self.streamer)
        return f"{self.driver.card.identity} {modes} {version('nvidia-cuda-nvrtc')} {kernels}"

    def allocate(self, size: int) -> Resource:
        return self._allocator.allocate(size)

    def pending_tokens(self) -> GpuPendingTokens:
        return GpuPendingTokens(self)

    def hold(self, matrix: Matrix) -> GpuMatrix:
        with self.driver as driver:
            region = self._constants.take(gpu_bytes(matrix))
            if is_integer(matrix.format):
                staging = self.allocate(matrix.nbytes)
                driver.write(staging.handle, matrix.view())
                repack(driver, [matrix], staging.handle, region.address)
            else:
                driver.write(region.address, matrix.view())
            driver.wait()  # with overlapping launches, a product may read its weights at any time
        return GpuMatrix(matrix.format, matrix.outputs, matrix.inputs, region)

    def upload(self, data: bytes) -> Region:
        with self.driver as driver:
            region = self._constants.take(len(data))
            driver.write(region.address, data)
        return region

    def pool(self, page_bytes: int) -> GpuPool:
        if (pool := self._allocator.pools.get(page_bytes)) is None:
            pool = GpuPool(page_bytes, self.driver, self._pages)
            self._allocator.pools[page_bytes] = pool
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
        return GpuPass(self, computation, self.streamer)

    def free_memory(self) -> int:
        with self.driver:
            free, total = self._allocator.memory()
        spare = sum(pool.spare_bytes for pool in self.pools)
        return max(free + spare - min(WORKING_BYTES, total // WORKING_SHARE), 0)


def move_kernel(element_bytes: int) -> Kernel:
    return Kernel("heads.cu", f"move_slots<uint{8 * element_bytes}_t>", "MoveArguments", 256)

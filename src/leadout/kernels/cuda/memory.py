"""A GPU's memory: slabs that small allocations share, and the pools of cache pages."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from leadout.errors import OutOfMemoryError
from leadout.kernels.cuda.driver import Driver, Resource
from leadout.kernels.device import Bytes, Device, Page, Pool

ALIGNMENT = 256
GRANULE = 2 << 20  # the driver rounds a large allocation up to this
SLAB_BYTES, OPEN_SLABS = 64 << 20, 8


@dataclass(frozen=True)
class Region:
    """Part of an allocation, which lives as long as any of its parts."""

    allocation: Resource
    address: int
    size: int


class Slabs:
    """Packs allocations side by side. A model with experts has tens of thousands of matrices."""

    def __init__(self, allocate: Callable[[int], Resource], packs: bool) -> None:
        """The emulator checks the bounds of allocations, so there each region is one."""
        self._allocate, self._packs = allocate, packs
        self._unused: list[Region] = []  # the ends of slabs, smallest first

    def take(self, size: int) -> Region:
        if not self._packs:
            allocation = self._allocate(size)
            return Region(allocation, allocation.handle, size)
        padded = size + -size % ALIGNMENT
        free = next((each for each in self._unused if each.size >= padded), None) or self._new(
            padded
        )
        rest = Region(free.allocation, free.address + padded, free.size - padded)
        others = (each for each in self._unused if each is not free)
        self._unused = sorted((*others, rest), key=lambda each: each.size)[-OPEN_SLABS:]
        return Region(free.allocation, free.address, size)

    def close(self) -> None:
        """Stop filling the slabs, so that each can be freed with its last region."""
        self._unused = []

    def _new(self, size: int) -> Region:
        slab = size * max(SLAB_BYTES // size, 1)
        try:
            allocation = self._allocate(slab := slab + -slab % GRANULE)
        except OutOfMemoryError:
            allocation = self._allocate(slab := size)
        return Region(allocation, allocation.handle, slab)


class GpuPool(Pool):
    """Freed pages are kept for reuse, because the driver would make the host wait for each."""

    def __init__(self, page_bytes: int, driver: Driver, slabs: Slabs) -> None:
        super().__init__(page_bytes)
        self._driver, self._slabs = driver, slabs
        self._regions: dict[int, Region] = {}
        self._spare: list[int] = []

    @property
    def spare_bytes(self) -> int:
        return len(self._spare) * self.page_bytes

    def trim(self) -> None:
        """Give up the pages that are not in use."""
        self._slabs.close()
        while self._spare:
            self.directory.remove(number := self._spare.pop())
            del self._regions[number]

    def copy(self, to: Page, source: Page) -> None:
        with self._driver as driver:
            driver.copy(self.directory.address(to), self.directory.address(source), self.page_bytes)

    def read(self, page: Page) -> Bytes:
        data = np.empty(self.page_bytes, np.uint8)
        with self._driver as driver:
            driver.read(self.directory.address(page), data)
        return data

    def write(self, page: Page, data: Bytes) -> None:
        with self._driver as driver:
            driver.write(
                self.directory.address(page), np.ascontiguousarray(data).reshape(self.page_bytes)
            )

    def _take(self) -> int:
        with self._driver as driver:
            if self._spare:
                number = self._spare.pop()
            else:
                region = self._slabs.take(self.page_bytes)
                self._regions[number := self.directory.add_address(region.address)] = region
            driver.clear(self.directory.address(number), self.page_bytes)
        return number

    def _release(self, number: int) -> None:
        self._spare.append(number)


class Gpu(Device, Protocol):
    """What passes need of their device."""

    driver: Driver
    emulated: bool

    def allocate(self, size: int) -> Resource: ...

    def upload(self, data: bytes) -> Region: ...

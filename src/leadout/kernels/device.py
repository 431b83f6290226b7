"""What a model asks of the CPU or the GPU that runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from leadout.kernels._native import CacheShape, Cpu, KernelSpan, Matrix, PageDirectory, Pages
from leadout.kernels.operations import Computation, DeviceMatrix, Floats
from leadout.kernels.resident import PendingTokens, RunResident

Bytes = NDArray[np.uint8]


class Page(int):
    """A page's number in its pool. The page is free again once nothing refers to this object, so
    forks and snapshots share a page by holding the same one."""

    release: Callable[[int], None]

    def __del__(self) -> None:
        self.release(int(self))


class Pool(ABC):
    """A device's pages of one size, from which all caches draw."""

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes, self.directory = page_bytes, PageDirectory(page_bytes)

    def allocate(self, copy_of: Page | None = None) -> Page:
        """A page of zeros, or a copy. Raises OutOfMemoryError if the device is full."""
        page = Page(self._take())
        page.release = self._release
        if copy_of is not None:
            self.copy(page, copy_of)
        return page

    def table(self, pages: Sequence[int], first: int = 0) -> Pages:
        return Pages(self.directory, first, pages)

    @abstractmethod
    def copy(self, to: Page, source: Page) -> None: ...

    @abstractmethod
    def read(self, page: Page) -> Bytes:
        """The page's bytes, which are the same on every device. Any thread may ask for them."""

    @abstractmethod
    def write(self, page: Page, data: Bytes) -> None: ...

    @abstractmethod
    def _take(self) -> int:
        """The number of a new page of zeros."""

    @abstractmethod
    def _release(self, number: int) -> None:
        """The garbage collector calls this, at any moment and on any thread."""


class Pass(Protocol):
    @property
    def device(self) -> "Device": ...

    @property
    def computation(self) -> Computation: ...

    def run(self, spans: Sequence[KernelSpan], *given: Floats) -> list[Floats]:
        """Fill the spans' slots, and return the computation's results."""

    @property
    def run_resident(self) -> RunResident | None:
        """A `run` that does not wait, and leaves its results on the device. A CPU has none."""


class Device(Protocol):
    @property
    def name(self) -> str:
        """As in the `device` setting."""

    @property
    def identity(self) -> str:
        """Changes with the hardware, its driver and the kernels."""

    @property
    def cpu(self) -> Cpu:
        """The host's threads, which pack the weights for any device."""

    @property
    def pending_tokens(self) -> Callable[[], PendingTokens] | None:
        """Makes an empty list of pending tokens, for one step. A CPU has none."""

    def hold(self, matrix: Matrix) -> DeviceMatrix:
        """The matrix in this device's memory."""

    def pool(self, page_bytes: int) -> Pool: ...

    def move_slots(
        self, shape: CacheShape, pages: Pages, slots: Sequence[int], first: int, /
    ) -> None:
        """Copy `slots[i]` to slot `first + i`, in order."""

    def compile(self, computation: Computation) -> Pass: ...

    def free_memory(self) -> int:
        """The bytes that are left for weights and caches."""

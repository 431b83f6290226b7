"""A pass's results while they stay on the GPU, and the rows that a pass is given."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from leadout.kernels.cuda.driver import Arrival, Driver
from leadout.kernels.cuda.frame import BLOCK, blocks_in, float_bytes
from leadout.kernels.cuda.memory import Gpu
from leadout.kernels.cuda.ranking import GpuPendingTokens, Ranker
from leadout.kernels.operations import Floats
from leadout.kernels.resident import PendingTokens, RankRequest, ResidentRow, Rows


class GpuRows:
    def __init__(
        self, device: Gpu, ranker: Ranker, owner: object, address: int, rows: int, width: int
    ) -> None:
        """The memory at `address` lives as long as `owner`."""
        self.device, self._ranker, self.address = device, ranker, address
        self._rows, self.width = rows, width
        self._owner = owner

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, index: int) -> "GpuRow":
        return GpuRow(self, range(self._rows)[index])

    def move_aside(self) -> None:
        """Call this before the next pass overwrites the rows."""
        if size := float_bytes(self._rows, self.width):
            pool = self.device.pool(1 << (size - 1).bit_length())
            self._owner = page = pool.allocate()
            source, self.address = self.address, pool.directory.address(page)
            self.device.driver.copy(self.address, source, size)

    def fetch(self) -> Floats:
        with self.device.driver as driver:
            if not self._rows:
                driver.wait()
            return fetch_rows(driver, self.address, self._rows, self.width)

    def rank(
        self, requests: Sequence[RankRequest], pending: PendingTokens | None = None
    ) -> list[tuple[list[int], list[float]] | None]:
        with self.device.driver:
            return self._ranker.rank(
                self.address, self._checked(requests), cast(GpuPendingTokens | None, pending)
            )

    def choose(
        self, requests: Sequence[RankRequest], pending: PendingTokens, ids: NDArray[np.int64] | None
    ) -> list[list[int]]:
        with self.device.driver:
            return self._ranker.choose(
                self.address, self._checked(requests), cast(GpuPendingTokens, pending), ids
            )

    def _checked(self, requests: Sequence[RankRequest]) -> Sequence[RankRequest]:
        if not all(0 <= request.row < self._rows for request in requests):
            raise IndexError("the pass scored no such row")
        return requests


class GpuRow(ResidentRow):
    def __init__(self, rows: GpuRows, index: int) -> None:
        self._driver, self._index, self.width = rows.device.driver, index, rows.width
        self._held: GpuRows | Arrival = rows

    @property
    def address(self) -> int | None:
        """None once it is on its way to the host."""
        if isinstance(self._held, Arrival):
            return None
        return self._held.address + float_bytes(self._index, self.width)

    @property
    def has_arrived(self) -> bool:
        return isinstance(self._held, Arrival) and self._held.is_done

    def prefetch(self) -> None:
        with self._driver as driver:
            if (address := self.address) is not None:
                self._held = driver.read_later(address, np.empty(self.width, np.float32))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        self.prefetch()
        return cast(Arrival, self._held).result()


def fetch_rows(driver: Driver, address: int, count: int, width: int) -> Floats:
    rows = np.empty((count, blocks_in(width) * BLOCK), np.float32)
    if count:
        driver.read(address, rows)
    return np.ascontiguousarray(rows[:, :width])


def send_rows(driver: Driver, rows: Rows, address: int, count: int, width: int) -> None:
    if len(rows) != count or (isinstance(rows, np.ndarray | GpuRows) and _width(rows) != width):
        raise ValueError("an input has the wrong shape")
    if not count:
        return
    if isinstance(rows, np.ndarray):
        driver.write(address, padded(rows))
    elif isinstance(rows, GpuRows):
        driver.copy(address, rows.address, float_bytes(count, width))
    else:
        if width % BLOCK:
            driver.clear(address, float_bytes(count, width))
        for index in range(count):
            row = rows[index]
            _send_row(
                driver,
                row if isinstance(row, tuple) else (row,),
                address + float_bytes(index, width),
                width,
            )


def _send_row(driver: Driver, parts: Sequence[Any], address: int, width: int) -> None:
    if sum(map(_width, parts)) != width:
        raise ValueError("an input has the wrong shape")
    for part in parts:
        if isinstance(part, GpuRow) and (source := part.address) is not None:
            driver.copy(address, source, 4 * part.width)
        else:
            driver.write(address, np.ascontiguousarray(part, np.float32))
        address += 4 * _width(part)


def _width(rows: Floats | GpuRows | GpuRow) -> int:
    return rows.shape[-1] if isinstance(rows, np.ndarray) else rows.width


def padded(rows: Floats) -> Floats:
    if rows.shape[1] % BLOCK:
        return np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK)))
    return np.ascontiguousarray(rows)

"""A pass's logits while they stay on the GPU. See source/ranking.cu."""

from collections.abc import Sequence

import numpy as np

from leadout.kernels.cuda.frame import Memory, float_bytes
from leadout.kernels.cuda.memory import Gpu
from leadout.kernels.cuda.sources import Kernel, Launch, struct
from leadout.kernels.device import Page, RankRequest
from leadout.kernels.operations import Floats

RANK = Kernel("ranking.cu", "rank", "RankArguments", 1024)
SHARED_BYTES = 40 << 10
MOST_RANKED = 512  # also the largest top-k; the kernel finds fewer tokens than it has threads
_ANSWER = np.dtype([("id", np.int32), ("score", np.float32)])


class GpuRows:
    def __init__(self, device: Gpu, memory: Memory, address: int, rows: int, width: int) -> None:
        self._device, self._memory, self._address = device, memory, address
        self._rows, self._width = rows, width
        self._copy: Page | None = None

    def move_aside(self) -> None:
        """Call this before the next pass overwrites the rows."""
        if size := float_bytes(self._rows, self._width):
            pool = self._device.pool(1 << (size - 1).bit_length())
            self._copy = pool.allocate()
            source, self._address = self._address, pool.directory.address(self._copy)
            self._device.driver.copy(self._address, source, size)

    def row(self, index: int) -> Floats:
        row = np.empty(self._width, np.float32)
        with self._device.driver as driver:
            driver.read(self._address + float_bytes(range(self._rows)[index], self._width), row)
        return row

    def rank(self, requests: Sequence[RankRequest]) -> list[tuple[list[int], list[float]] | None]:
        packed = {n: each for n, request in enumerate(requests) if (each := self._packed(request))}
        ranked: list[tuple[list[int], list[float]] | None] = [None] * len(requests)
        if not packed:
            return ranked
        most, data = max(requests[n].count for n in packed), b"".join(packed.values())
        answers = np.empty((len(packed), 1 + most), _ANSWER)
        with self._device.driver as driver:
            given, out = (
                self._memory.buffer("requests", len(data)),
                self._memory.buffer("answers", answers.nbytes),
            )
            arguments = struct(
                "RankArguments",
                logits=self._address,
                size=self._width,
                requests=given,
                answers=out,
                most=most,
            )
            driver.write(given, data)
            driver.launch([Launch(RANK, arguments, (len(packed),), SHARED_BYTES)])
            driver.read(out, answers.view(np.uint8))
        for n, (count, *ids), scores in zip(
            packed, answers["id"].tolist(), answers["score"].tolist(), strict=True
        ):
            if count >= 0:
                ranked[n] = ids[:count], scores[1 : 1 + count]
        return ranked

    def _packed(self, request: RankRequest) -> bytes | None:
        row, count, temperature, top_k, top_p, min_p, key = request
        top_k = top_k if temperature and top_k < self._width else 0
        if not (0 < count <= MOST_RANKED and top_k <= MOST_RANKED) or (
            top_p < 1 and np.float32(top_p) == 1
        ):
            return None
        temperature = temperature and min(max(temperature, 1e-30), 1e30)  # as on the CPU
        members = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        return bytes(
            struct("RankRequest", key=key, row=range(self._rows)[row], count=count, **members)
        )

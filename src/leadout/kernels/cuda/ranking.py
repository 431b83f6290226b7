"""Ranks the tokens of logits that stay on the GPU. See source/ranking.cu."""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadout.kernels.cuda.frame import Memory, float_bytes
from leadout.kernels.cuda.memory import Gpu
from leadout.kernels.cuda.sources import Kernel, Launch, struct
from leadout.kernels.device import Page, Pool
from leadout.kernels.resident import Edits, RankRequest

RANK = Kernel("ranking.cu", "rank", "RankArguments", 1024)
FILL = Kernel("ranking.cu", "fill_tokens", "FillArguments", 128)
SHARED_BYTES = 40 << 10
MOST_RANKED = 512  # also the largest top-k; the kernel finds fewer tokens than it has threads
MOST_EDITED_ROWS = 128  # each needs a copy of its logits, so the host takes any others
PENDING_TOKENS = 8192  # in one step
_ANSWER = np.dtype([("id", np.int32), ("score", np.float32)])
# Each step has numbers of its own, so that a cache never takes an earlier step's draft for its own.
_STEPS = itertools.count()


class GpuPendingTokens:
    def __init__(self, device: Gpu) -> None:
        self._device, self._used, self._marks = device, 0, list[Any]()
        self.first = -2 - next(_STEPS) * PENDING_TOKENS % 2**30

    def address(self, token: int) -> int:
        return self._pool.directory.address(self._page) + (self.first - token) * _ANSWER.itemsize

    def reserve(self, count: int) -> int | None:
        """The first of so many new pending tokens, if there is room for them."""
        if self._used + count > PENDING_TOKENS:
            return None
        self._used += count
        return self.first - self._used + count

    def for_kernels(self) -> ctypes.Structure:
        return struct("Pending", chosen=self.address(self.first), first=self.first)

    def fill(self, tables: int, rows: int, tokens: int) -> None:
        """Put them into a pass's tables."""
        if self._used:
            members = {"tables": tables, "rows": rows, "tokens": tokens}
            arguments = struct("FillArguments", pending=self.for_kernels(), **members)
            self._device.driver.launch([Launch(FILL, arguments, (1,))])

    def mark(self) -> None:
        with self._device.driver as driver:
            self._marks.append(driver.mark())

    def fetch(self) -> Callable[[], tuple[list[int], list[float]]]:
        with self._device.driver as driver:
            chosen = np.empty(max(self._used, 1), _ANSWER)
            arrival = driver.read_later(self.address(self.first), chosen)

        def result() -> tuple[list[int], list[float]]:
            ids = arrival.result()["id"].tolist()
            with driver:
                return ids, driver.seconds_between(self._marks)

        return result

    @property
    def _pool(self) -> Pool:
        return self._device.pool(PENDING_TOKENS * _ANSWER.itemsize)

    @cached_property
    def _page(self) -> Page:
        return self._pool.allocate()


class Ranker:
    """Serves the logits of one recorded pass. Use it inside `with driver`."""

    def __init__(self, device: Gpu, memory: Memory, width: int) -> None:
        self._device, self._memory, self._width = device, memory, width
        self._tables: dict[str, int] = {}

    def rank(
        self, logits: int, requests: Sequence[RankRequest], pending: GpuPendingTokens | None
    ) -> list[tuple[list[int], list[float]] | None]:
        ranked: list[tuple[list[int], list[float]] | None] = [None] * len(requests)
        if not (taken := self._taken(requests)):
            return ranked
        answers = np.empty((len(taken), 1 + max(each.count for each in taken.values())), _ANSWER)
        out = self._memory.buffer("answers", answers.nbytes)
        self._launch(logits, [*taken.values()], pending, None, answers=out, is_exact=True)
        self._device.driver.read(out, answers)
        for n, (count, *ids), scores in zip(
            taken, answers["id"].tolist(), answers["score"].tolist(), strict=True
        ):
            if count >= 0:
                ranked[n] = ids[:count], scores[1 : 1 + count]
        return ranked

    def choose(
        self,
        logits: int,
        requests: Sequence[RankRequest],
        pending: GpuPendingTokens,
        ids: NDArray[np.int64] | None,
    ) -> list[list[int]]:
        # A draft need not be exact, so what the kernel cannot do is left out.
        edited = itertools.count()
        usable = [
            each if self._can_cut(each) else each._replace(top_k=0, top_p=1) for each in requests
        ]
        usable = [
            each._replace(edits=None)
            if each.edits and not self._can_edit(each, next(edited))
            else each
            for each in usable
        ]
        size = 1 + max(each.count for each in usable)
        if (first := pending.reserve(len(usable) * size)) is None:
            return [[] for _ in usable]
        self._launch(logits, usable, pending, ids, answers=pending.address(first), is_exact=False)
        starts = range(first - 1, first - len(usable) * size, -size)
        return [[*range(at, at - each.count, -1)] for at, each in zip(starts, usable, strict=True)]

    def _taken(self, requests: Sequence[RankRequest]) -> dict[int, RankRequest]:
        """Those that the kernel can answer exactly, by their index."""
        edited = itertools.count()
        return {
            n: each
            for n, each in enumerate(requests)
            if 0 < each.count <= MOST_RANKED
            and self._can_cut(each)
            and (not each.edits or self._can_edit(each, next(edited)))
        }

    def _can_cut(self, request: RankRequest) -> bool:
        rounds_to_one = request.top_p < 1 and np.float32(request.top_p) == 1
        return self._top_k(request) <= MOST_RANKED and not rounds_to_one

    def _can_edit(self, request: RankRequest, earlier: int) -> bool:
        return earlier < MOST_EDITED_ROWS and len(request.drafts) <= RANK.threads

    def _top_k(self, request: RankRequest) -> int:
        return request.top_k if request.temperature and request.top_k < self._width else 0

    def _launch(
        self,
        logits: int,
        requests: Sequence[RankRequest],
        pending: GpuPendingTokens | None,
        ids: NDArray[np.int64] | None,
        **members: int,
    ) -> None:
        data, edited = self._packed(requests)
        members |= self._columns(ids)
        arguments = struct(
            "RankArguments",
            logits=logits,
            stride=float_bytes(1, self._width) // 4,
            scratch=self._memory.buffer("edited", float_bytes(edited, self._width)),
            pending=pending.for_kernels() if pending else struct("Pending"),
            requests=(given := self._memory.buffer("requests", len(data))),
            most=max(each.count for each in requests),
            **members,
        )
        self._device.driver.write(given, data)
        self._device.driver.launch([Launch(RANK, arguments, (len(requests),), SHARED_BYTES)])

    def _columns(self, ids: NDArray[np.int64] | None) -> dict[str, int]:
        """A pass is always given the same `ids`."""
        if ids is None:
            return {"size": self._width, "tokens": self._width}

        def inverted() -> bytes:
            columns = np.full(ids.max() + 1, -1, np.int32)
            columns[ids] = np.arange(len(ids))
            return columns.tobytes()

        if not self._tables:
            self._tables = {
                "size": len(ids),
                "tokens": int(ids.max()) + 1,
                "ids": self._memory.table("ids", ids.astype(np.int32).tobytes),
                "columns": self._memory.table("columns", inverted),
            }
        return self._tables

    def _packed(self, requests: Sequence[RankRequest]) -> tuple[bytes, int]:
        """The requests and then what they refer to, and how many of them have edits."""
        packed, rest, offsets, edited = [], bytearray(), dict[Edits, int](), 0
        start = len(requests) * ctypes.sizeof(struct("RankRequest"))

        def offset_of(data: bytes) -> int:
            offset = start + len(rest)
            rest.extend(data + bytes(-len(data) % 4))
            return offset

        for request in requests:
            members: dict[str, float] = {"scratch": -1}
            if edits := request.edits:
                if edits not in offsets:
                    offsets[edits] = offset_of(edits.tokens.tobytes())
                members = {
                    "scratch": edited,
                    "edits": offsets[edits],
                    "edit_count": len(edits.tokens),
                    "drafts": offset_of(np.array(request.drafts, np.int32).tobytes()),
                    "draft_count": len(request.drafts),
                    "allowed": offset_of(request.allowed) if request.allowed else 0,
                    "repetition_penalty": edits.repetition_penalty,
                    "presence_penalty": edits.presence_penalty,
                    "frequency_penalty": edits.frequency_penalty,
                }
                edited += 1
            row, count, temperature, _, top_p, min_p, key, *_ = request
            temperature = temperature and min(max(temperature, 1e-30), 1e30)  # as on the CPU
            members |= {"temperature": temperature, "top_p": top_p, "min_p": min_p}
            packed.append(
                bytes(
                    struct(
                        "RankRequest",
                        key=key,
                        row=row,
                        count=count,
                        top_k=self._top_k(request),
                        **members,
                    )
                )
            )
        return b"".join((*packed, rest)), edited

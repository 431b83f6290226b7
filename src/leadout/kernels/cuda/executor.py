"""Runs a pass on a GPU. Its launches depend only on the pass's shape, so a shape that comes again
is replayed from a recorded graph."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from leadout.kernels import operations as ops
from leadout.kernels._native import KernelSpan, PassNeeds, flatten
from leadout.kernels.cuda.driver import Resource
from leadout.kernels.cuda.frame import AttentionKind, Frame, Memory, PassShape
from leadout.kernels.cuda.fusion import Pause, Steps, fuse
from leadout.kernels.cuda.host_weights import HostWork, Streamer, StreamIn, with_host_work
from leadout.kernels.cuda.launches import launches_of
from leadout.kernels.cuda.launches.attention import attention_kind
from leadout.kernels.cuda.memory import Gpu, Region
from leadout.kernels.cuda.ranking import FILL, RANK, GpuPendingTokens, Ranker
from leadout.kernels.cuda.results import GpuRows, fetch_rows, padded, send_rows
from leadout.kernels.cuda.sources import Kernel, Launch
from leadout.kernels.operations import Computation, Floats, Value
from leadout.kernels.resident import PendingTokens, Rows

KEPT_SHAPES = 128
TABLE_BYTES = 64 << 10  # the tables grow by this much at a time, which records all graphs anew
USUAL_ROWS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512


class Workspace:
    """One pass's memory besides its weights. A buffer grows to fit the largest shape so far."""

    def __init__(self, device: Gpu) -> None:
        self._device = device
        self._buffers: dict[Hashable, Region] = {}
        self._tables: dict[Hashable, Region] = {}
        self.moves = 0  # of buffers. Each makes the launches that were built before it stale

    def buffer(self, name: Hashable, size: int) -> int:
        held = self._buffers.get(name)
        if held is None or held.size < size:
            if held:
                # Doubling keeps moves rare, but would waste too much of a large buffer.
                size, self.moves = max(size, min(2 * held.size, 32 << 20)), self.moves + 1
                del self._buffers[name], held
            allocation = self._device.allocate(max(size, 1))
            held = self._buffers[name] = Region(allocation, allocation.handle, size)
        return held.address

    def constant(self, values: Sequence[float] | Sequence[Sequence[float]]) -> int:
        # The computation keeps the values alive, so their id stays theirs.
        return (
            self.table(id(values), lambda: padded(np.array(values, np.float32, ndmin=2)).tobytes())
            if len(values)
            else 0
        )

    def table(self, name: Hashable, make: Callable[[], bytes]) -> int:
        if name not in self._tables:
            self._tables[name] = self._device.upload(make())
        return self._tables[name].address


class NoMemory:
    """For launches that are built only to be counted, or to find their kernels."""

    def buffer(self, name: Hashable, size: int) -> int:
        return 0

    def constant(self, values: Sequence[float] | Sequence[Sequence[float]]) -> int:
        return 0

    def table(self, name: Hashable, make: Callable[[], bytes]) -> int:
        return 0


@dataclass
class _Stretch:
    """Launches with no work for the host among them, and what the host does after them."""

    launches: list[Launch]
    pause: Pause | None = None
    has_run: bool = False
    graph: Resource | None = None


class _Launcher:
    """Keeps the launches for each shape of one list of operations."""

    def __init__(
        self, device: Gpu, computation: Computation, kinds: Sequence[AttentionKind]
    ) -> None:
        self._card, self._layout, self._kinds = device.driver.card, computation.layout, kinds
        self._steps = fuse(with_host_work(computation, device))
        self._registers = _assign_registers(self._steps, computation)
        self._workspace, self._moves = Workspace(device), 0
        self._by_shape: OrderedDict[tuple[int, ...], tuple[Frame, list[_Stretch]]] = OrderedDict()

    def frame(self, numbers: Sequence[int], memory: Memory, tables: int) -> Frame:
        shape = PassShape.of(numbers, self._kinds)
        return Frame(shape, self._card, self._layout, self._steps, self._registers, memory, tables)

    def prepare(self, numbers: tuple[int, ...], table_bytes: int) -> tuple[Frame, list[_Stretch]]:
        """Allocates all that a pass of this shape needs."""
        workspace, by_shape = self._workspace, self._by_shape
        tables = workspace.buffer("tables", table_bytes + -table_bytes % TABLE_BYTES)
        while self._moves != workspace.moves or numbers not in by_shape:
            if self._moves != workspace.moves:
                by_shape.clear()
                self._moves = workspace.moves
            frame, stretches = self.frame(numbers, workspace, tables), [_Stretch([])]
            for value in self._steps.as_floats:  # also those that only the host touches
                frame.floats(value)
            for each in launches_of(frame):
                if isinstance(each, Launch):
                    stretches[-1].launches.append(each)
                else:
                    stretches[-1].pause = each
                    stretches.append(_Stretch([]))
            by_shape[numbers] = frame, stretches
            if len(by_shape) > KEPT_SHAPES:
                by_shape.popitem(last=False)
        by_shape.move_to_end(numbers)
        return by_shape[numbers]


class GpuPass:
    def __init__(self, device: Gpu, computation: Computation, streamer: Streamer | None) -> None:
        self.device, self.computation, self._streamer = device, computation, streamer
        operations, layout = computation.operations, computation.layout
        attends = (each for each in operations if isinstance(each, ops.Attend))
        self._kinds = [*dict.fromkeys(attention_kind(layout, each) for each in attends)]
        tokens, positions = map(computation.table_rows, (False, True))
        stores = any(isinstance(each, ops.Store) for each in operations)
        self._tokens = tokens
        self._needs = [
            PassNeeds(tokens, positions, stores, self._kinds, pending) for pending in (False, True)
        ]
        self._launcher = _Launcher(device, computation, self._kinds)
        streamed = streamer and streamer.streamed(computation, device)
        self._streaming = streamed and _Launcher(device, streamed, self._kinds)
        self._rankers = {
            value: Ranker(device, Workspace(device), value.width) for value in computation.results
        }
        self._last_results = weakref.WeakSet[GpuRows]()  # for as long as the engine holds them
        if not device.emulated:  # compiling takes seconds, which no answer should wait for
            with device.driver as driver:
                driver.load(self.usual_kernels())

    def run(self, spans: Sequence[KernelSpan], *given: Floats) -> list[Floats]:
        with self.device.driver as driver:
            frame = self._queue(spans, given)
            results = [self._fetch(frame, value) for value in self.computation.results]
            driver.wait()
        return results

    def run_resident(
        self, spans: Sequence[KernelSpan], *given: Rows, pending: PendingTokens | None = None
    ) -> list[GpuRows]:
        with self.device.driver:
            frame = self._queue(spans, given, cast(GpuPendingTokens | None, pending))
            results = {
                value: GpuRows(self.device, ranker, frame, *_place(frame, value))
                for value, ranker in self._rankers.items()
            }
            self._last_results.update(results.values())
        return [results[value] for value in self.computation.results]

    def usual_launches(self, rows: int, scored: int, slots: int = 1024) -> list[Launch]:
        """Those of one sequence's pass, with no addresses."""
        size, scored_size = (
            min(1 << max(count - 1, 0).bit_length(), 32) for count in (rows, scored)
        )
        groups = size, -(-rows // size), scored_size, -(-scored // scored_size)
        numbers = rows, scored, *groups, 1, rows, 1, *[slots] * len(self._kinds)
        listed = launches_of(self._launcher_for(rows).frame(numbers, NoMemory(), 0))
        return [each for each in listed if isinstance(each, Launch)]

    def usual_kernels(self) -> set[Kernel]:
        launches = (self.usual_launches(rows, rows if rows <= 64 else 1) for rows in USUAL_ROWS)
        return {RANK, FILL, *(launch.kernel for each in launches for launch in each)}

    def _launcher_for(self, rows: int) -> _Launcher:
        streams = self._streamer and rows >= self._streamer.rows
        return (streams and self._streaming) or self._launcher

    def _queue(
        self,
        spans: Sequence[KernelSpan],
        given: Sequence[Rows],
        pending: GpuPendingTokens | None = None,
    ) -> Frame:
        """The pass's results will be at the frame's addresses, until the next pass."""
        tables, numbers = flatten(
            spans, self.computation.layout.shapes, self._needs[pending is not None]
        )
        while self._last_results:
            self._last_results.pop().move_aside()
        driver, launcher = self.device.driver, self._launcher_for(numbers[0])
        frame, stretches = launcher.prepare((*numbers,), len(tables))
        driver.write(frame.tables, tables)
        if pending:
            pending.fill(frame.tables, sum(frame.shape.rows), self._tokens)
        self._send(frame, self.computation.given, given)
        for stretch in stretches:
            if launcher is self._streaming:
                driver.launch(stretch.launches, overlap=False)
            elif stretch.has_run and stretch.launches:
                stretch.graph = stretch.graph or driver.record(stretch.launches)
                driver.replay(stretch.graph)
            else:
                driver.launch(stretch.launches)
                stretch.has_run = True
            if isinstance(pause := stretch.pause, HostWork):
                inputs = (self._fetch(frame, value) for value in pause.inputs)
                self._send(frame, pause.outputs, pause.recorded.run(spans, *inputs))
            elif isinstance(pause, StreamIn) and self._streamer:
                self._streamer.bring(pause, self.device)
        return frame

    def _send(self, frame: Frame, values: Sequence[Value], given: Sequence[Rows]) -> None:
        for value, rows in zip(values, given, strict=True):
            send_rows(self.device.driver, rows, *_place(frame, value))

    def _fetch(self, frame: Frame, value: Value) -> Floats:
        return fetch_rows(self.device.driver, *_place(frame, value))


def _place(frame: Frame, value: Value) -> tuple[int, int, int]:
    return frame.floats(value), frame.rows(value), value.width


def _assign_registers(steps: Steps, computation: Computation) -> dict[Value, int]:
    """Values of one shape share a register when their lives do not overlap."""
    last_use = {value: step for step in steps.steps for value in (*step.outputs, *step.inputs)}
    registers = {value: number for number, value in enumerate(computation.given)}
    free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    for step in steps.steps:
        for value in step.outputs:
            if value not in registers:
                spare = free[value.width, value.scored]
                registers[value] = spare.pop() if spare else len(registers)
        for value in dict.fromkeys((*step.outputs, *step.inputs)):
            if last_use[value] is step and value not in computation.results:
                free[value.width, value.scored].append(registers[value])
    return registers

"""Runs a pass on a GPU. Its launches depend only on the pass's shape, so a shape that comes again
is replayed from a recorded graph."""

import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from leadout.kernels import operations as ops
from leadout.kernels._native import KernelSpan, PassNeeds, flatten
from leadout.kernels.cuda.driver import Resource
from leadout.kernels.cuda.frame import BLOCK, Frame, Memory, PassShape, blocks_in
from leadout.kernels.cuda.fusion import Steps, fuse
from leadout.kernels.cuda.launches import launches_of
from leadout.kernels.cuda.launches.attention import attention_kind
from leadout.kernels.cuda.memory import Region
from leadout.kernels.cuda.ranking import RANK, GpuRows
from leadout.kernels.cuda.sources import Kernel, Launch
from leadout.kernels.operations import Computation, Floats, Value

if TYPE_CHECKING:
    from leadout.kernels.cuda.device import GpuDevice

KEPT_SHAPES = 128
USUAL_ROWS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512


class Workspace:
    """One pass's memory besides its weights. A buffer grows to fit the largest shape so far."""

    def __init__(self, device: "GpuDevice") -> None:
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
            self.table(id(values), lambda: _padded(np.array(values, np.float32, ndmin=2)).tobytes())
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
class _Recording:
    frame: Frame
    launches: Sequence[Launch]
    has_run: bool = False
    graph: Resource | None = None


class GpuPass:
    def __init__(self, device: "GpuDevice", computation: Computation) -> None:
        self.device, self.computation = device, computation
        self._steps = fuse(computation)
        self._registers = _assign_registers(self._steps, computation)
        operations, layout = computation.operations, computation.layout
        attends = (each for each in operations if isinstance(each, ops.Attend))
        self._kinds = [*dict.fromkeys(attention_kind(layout, each) for each in attends)]
        tokens, positions = map(computation.table_rows, (False, True))
        stores = any(isinstance(each, ops.Store) for each in operations)
        self._needs = PassNeeds(tokens, positions, stores, self._kinds)
        self._workspace, self._moves = Workspace(device), 0
        self._ranking_memory = Workspace(device)
        self._recordings: OrderedDict[tuple[int, ...], _Recording] = OrderedDict()
        self._resident: Callable[[], GpuRows | None] = lambda: (
            None
        )  # the last pass's, if still held
        if not device.emulated:  # compiling takes seconds, which no answer should wait for
            with device.driver as driver:
                driver.load(self.usual_kernels())

    def run(self, spans: Sequence[KernelSpan], *given: Floats) -> list[Floats]:
        with self.device.driver:
            frame = self._start(spans, *given)
            return [self._fetch(frame, value) for value in self.computation.results]

    def run_resident(self, spans: Sequence[KernelSpan]) -> tuple[GpuRows, list[Floats]]:
        logits, *others = self.computation.results
        with self.device.driver as driver:
            frame = self._start(spans)
            if not (count := frame.rows(logits)):
                driver.wait()  # nothing else would, and the caller times the pass
            rows = GpuRows(
                self.device, self._ranking_memory, frame.floats(logits), count, logits.width
            )
            self._resident = weakref.ref(rows)
            return rows, [self._fetch(frame, value) for value in others]

    def _start(self, spans: Sequence[KernelSpan], *given: Floats) -> Frame:
        """Queue the pass. Its results stay at the frame's addresses until the next one."""
        tables, numbers = flatten(spans, self.computation.layout.shapes, self._needs)
        with self.device.driver as driver:
            if resident := self._resident():
                resident.move_aside()
            self._resident = lambda: None
            recording = self._recording((*numbers,), len(tables))
            frame = recording.frame
            driver.write(frame.tables, tables)
            for value, rows in zip(self.computation.given, given, strict=True):
                if rows.shape != (frame.rows(value), value.width):
                    raise ValueError("an input has the wrong shape")
                driver.write(frame.floats(value), _padded(rows))
            if recording.has_run and recording.launches:
                recording.graph = recording.graph or driver.record(recording.launches)
                driver.replay(recording.graph)
            else:
                driver.launch(recording.launches)
                recording.has_run = True
        return frame

    def _fetch(self, frame: Frame, value: Value) -> Floats:
        rows = np.empty((frame.rows(value), blocks_in(value.width) * BLOCK), np.float32)
        with self.device.driver as driver:
            driver.read(frame.floats(value), rows) if len(rows) else driver.wait()
        return np.ascontiguousarray(rows[:, : value.width])

    def usual_launches(self, rows: int, scored: int, slots: int = 1024) -> list[Launch]:
        """Those of one sequence's pass, with no addresses."""
        size, scored_size = (
            min(1 << max(count - 1, 0).bit_length(), 32) for count in (rows, scored)
        )
        groups = size, -(-rows // size), scored_size, -(-scored // scored_size)
        numbers = rows, scored, *groups, 1, rows, 1, *[slots] * len(self._kinds)
        return [*launches_of(self._frame(numbers, NoMemory(), 0))]

    def usual_kernels(self) -> set[Kernel]:
        launches = (self.usual_launches(rows, rows if rows <= 64 else 1) for rows in USUAL_ROWS)
        return {RANK, *(launch.kernel for each in launches for launch in each)}

    def _frame(self, numbers: Sequence[int], memory: Memory, tables: int) -> Frame:
        shape, card = PassShape.of(numbers, self._kinds), self.device.driver.card
        return Frame(
            shape, card, self.computation.layout, self._steps, self._registers, memory, tables
        )

    def _recording(self, numbers: tuple[int, ...], table_bytes: int) -> _Recording:
        workspace, recordings = self._workspace, self._recordings
        tables = workspace.buffer("tables", table_bytes + -table_bytes % (64 << 10))
        while self._moves != workspace.moves or numbers not in recordings:
            if self._moves != workspace.moves:
                recordings.clear()
                self._moves = workspace.moves
            frame = self._frame(numbers, workspace, tables)
            recordings[numbers] = _Recording(frame, [*launches_of(frame)])
            if len(recordings) > KEPT_SHAPES:
                recordings.popitem(last=False)
        recordings.move_to_end(numbers)
        return recordings[numbers]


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


def _padded(rows: Floats) -> Floats:
    if rows.shape[1] % BLOCK:
        return np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK)))
    return np.ascontiguousarray(rows)

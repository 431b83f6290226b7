"""The parts of a GPU's pass whose weights stay in the host's memory.

For a few rows the CPU computes them, and only activations cross the bus. For a long prefill their
weights cross it instead, one operation's while the operation before computes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from mmap import PAGESIZE

from leadout.kernels import operations as ops
from leadout.kernels._native import Format, Matrix
from leadout.kernels.cpu.program import CpuPass
from leadout.kernels.cuda.driver import Resource
from leadout.kernels.cuda.fusion import Pause
from leadout.kernels.cuda.memory import ALIGNMENT, Gpu, Region
from leadout.kernels.cuda.weights import GpuMatrix, gpu_bytes, repack
from leadout.kernels.operations import Computation, DeviceMatrix, Operation

FEWEST_STREAMED_ROWS = 65  # more than any tree of drafts


@dataclass(frozen=True, eq=False)
class HostWork(Pause):
    """Operations that the CPU runs, in the middle of a GPU's pass."""

    recorded: CpuPass


@dataclass(frozen=True, eq=False)
class StreamIn(Pause):
    """Brings the next operation's weights to the GPU. Those of a group lie end to end there."""

    groups: Sequence[tuple[int, Sequence[Matrix]]]  # each with its offset in the staging buffers


def is_on_host(operation: Operation) -> bool:
    return any(isinstance(matrix, Matrix) for matrix in operation.matrices)


def can_stream(operation: Operation) -> bool:
    """An embedding reads few of its weights, and a prefill scores few of its rows."""
    return isinstance(operation, ops.Multiply | ops.MixExperts) and not operation.inputs[0].scored


def with_host_work(computation: Computation, device: Gpu) -> Computation:
    """Each stretch of operations on the host's weights becomes one. It takes in what lies between
    them, unless that needs the GPU, so that activations cross as seldom as they can."""
    last_reader = {value: each for each in computation.operations for value in each.inputs}

    def merged(operations: Sequence[Operation]) -> HostWork:
        made = [value for each in operations for value in each.outputs]
        given = dict.fromkeys(v for each in operations for v in each.inputs if v not in made)
        results = [
            value
            for value in made
            if value in computation.results or last_reader.get(value) not in (None, *operations)
        ]
        part = Computation(computation.layout, operations, [*given], results)
        return HostWork(tuple(results), tuple(given), CpuPass(device, part))

    def needs_gpu(each: Operation) -> bool:
        uses_cache = each.writes_state or isinstance(each, ops.Attend)
        return uses_cache or (bool(each.matrices) and not is_on_host(each))

    listed: list[Operation] = []
    for _, stretch in groupby(computation.operations, needs_gpu):
        operations = [*stretch]
        if places := [place for place, each in enumerate(operations) if is_on_host(each)]:
            within = slice(places[0], places[-1] + 1)
            operations[within] = [merged(operations[within])]
        listed += operations
    return replace(computation, operations=listed)


def staging_bytes(operation: Operation) -> int:
    """The room that its weights need in each of the two staging buffers."""
    sizes = (sum(map(gpu_bytes, group)) for group in _grouped(operation.matrices))
    return sum(size + -size % ALIGNMENT for size in sizes)


def _grouped(matrices: Sequence[DeviceMatrix]) -> list[list[DeviceMatrix]]:
    groups: defaultdict[tuple[Format, int], list[DeviceMatrix]] = defaultdict(list)
    for matrix in dict.fromkeys(matrices):
        groups[matrix.format, matrix.inputs].append(matrix)
    return [*groups.values()]


class Streamer:
    """Weights arrive in one buffer, on a stream of their own. A kernel then repacks them into a
    second buffer, which frees the first for the next operation's."""

    def __init__(self, allocate: Callable[[int], Resource], size: int) -> None:
        self.rows = FEWEST_STREAMED_ROWS  # the fewest for which streaming beats the CPU
        self._arriving, self._ready, self._size = allocate(size), allocate(size), size
        self._pinned: dict[Matrix, Resource | None] = {}

    def streamed(self, computation: Computation, device: Gpu) -> Computation | None:
        """The same pass, with the weights that can be streamed read from the second buffer."""
        listed: list[Operation] = []
        for operation in computation.operations:
            if (
                is_on_host(operation)
                and can_stream(operation)
                and staging_bytes(operation) <= self._size
            ):
                listed += self._staged(operation)
            else:
                listed.append(operation)
        steps = [each for each in listed if isinstance(each, StreamIn)]
        self._pin(
            [matrix for step in steps for _, group in step.groups for matrix in group], device
        )
        return replace(computation, operations=listed) if steps else None

    def bring(self, step: StreamIn, device: Gpu) -> None:
        copies = []
        for offset, group in step.groups:
            for matrix in group:
                copies.append((self._arriving.handle + offset, matrix.view()))
                offset += matrix.nbytes
        with device.driver.written_ahead(copies):
            for offset, group in step.groups:
                repack(
                    device.driver,
                    group,
                    self._arriving.handle + offset,
                    self._ready.handle + offset,
                )

    def _staged(self, operation: Operation) -> Iterator[Operation]:
        staged: dict[DeviceMatrix, DeviceMatrix] = {}
        groups, offset = [], 0
        for group in _grouped(operation.matrices):
            groups.append((offset, [matrix for matrix in group if isinstance(matrix, Matrix)]))
            for matrix in group:
                region = Region(self._ready, self._ready.handle + offset, gpu_bytes(matrix))
                staged[matrix] = GpuMatrix(matrix.format, matrix.outputs, matrix.inputs, region)
                offset += region.size
            offset += -offset % ALIGNMENT
        yield StreamIn((), (), groups)
        yield operation.with_matrices(staged.__getitem__)

    def _pin(self, matrices: Sequence[Matrix], device: Gpu) -> None:
        """Pinned memory crosses the bus about twice as fast. It is pinned by whole pages."""
        new = {
            matrix.view().ctypes.data: matrix for matrix in matrices if matrix not in self._pinned
        }
        stretches: list[tuple[int, int, list[Matrix]]] = []
        for address, matrix in sorted(new.items()):
            start, end = address - address % PAGESIZE, address + matrix.nbytes
            owners = [matrix]
            if stretches and start < stretches[-1][1]:
                start, _, owners = stretches.pop()
                owners.append(matrix)
            stretches.append((start, end + -end % PAGESIZE, owners))
        with device.driver as driver:
            for start, end, owners in stretches:
                self._pinned |= dict.fromkeys(owners, driver.pin(start, end - start, owners))

"""Merges a pass's operations into steps, each of which takes one launch or a few.

A launch costs a few microseconds, and a whole layer of a small pass only some tens. Merging changes
no bit, since every operation still rounds as it would alone.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from leadout.kernels import operations as ops
from leadout.kernels._native import PAGE_SLOTS, Activation
from leadout.kernels.cuda.tiles import is_integer
from leadout.kernels.operations import Computation, Norm, Operation, Value

MAX_HEAD_JOBS = 4


class Pause(Operation):
    """Work for the host between two launches. See host_weights.py."""


@dataclass(frozen=True)
class Ending:
    """What a kernel does to a result before it writes it as `value`. See source/ending.h."""

    value: Value
    gate: Value | None = None  # whose activation multiplies the result
    activation: Activation | None = None
    factor: float = 1
    addend: Value | None = None


@dataclass(frozen=True)
class Fused:
    """An operation, and an ending for each of its outputs. A Multiply of two layers with one ending
    is gated: the activation of the first product multiplies the second."""

    operation: Operation
    endings: Sequence[Ending]

    @property
    def outputs(self) -> list[Value]:
        return [ending.value for ending in self.endings]

    @property
    def operands(self) -> list[Value]:
        return [value for e in self.endings for value in (e.gate, e.addend) if value]

    @property
    def inputs(self) -> list[Value]:
        return [*self.operation.inputs, *self.operands]


@dataclass(frozen=True)
class HeadJob:
    """Heads are normalized, rotated, and then written to `output` or stored in a layer's cache."""

    input: Value
    output: Value | None
    head_size: int
    norm: Norm | None = None
    frequencies: Sequence[float] = ()
    layer: int = 0
    is_values: bool = False


@dataclass(frozen=True)
class Heads:
    """Jobs that do not depend on each other: usually a layer's queries, keys and values."""

    jobs: Sequence[HeadJob]

    @property
    def outputs(self) -> list[Value]:
        return [job.output for job in self.jobs if job.output]

    @property
    def inputs(self) -> list[Value]:
        return [job.input for job in self.jobs]


Step = Fused | Heads


@dataclass(frozen=True)
class Steps:
    steps: Sequence[Step]
    as_floats: set[Value]  # the values that something reads in that form
    quantized: set[Value]


def fuse(computation: Computation) -> Steps:
    steps = _Fuser(computation).run()
    as_floats, quantized = {*computation.results}, set[Value]()
    for step in steps:
        if isinstance(step, Heads) or not (layers := _first_layers(step.operation)):
            as_floats.update(step.inputs)
            continue
        x, *others = step.inputs
        as_floats.update(others)
        for layer in layers:
            (quantized if is_integer(layer.matrix.format) else as_floats).add(x)

    def with_quantizing(values: Sequence[Value]) -> Iterator[Step]:
        as_floats.update(values)
        for value in (value for value in values if value in quantized):
            yield Fused(ops.Columns((value,), (value,), 0), [Ending(value)])

    listed = [*with_quantizing(computation.given)]
    for step in steps:
        listed.append(step)
        if isinstance(step, Heads) or not writes_blocks(step.operation, computation):
            listed += with_quantizing(step.outputs)
    return Steps(listed, as_floats, quantized)


def writes_blocks(operation: Operation, computation: Computation) -> bool:
    """Whether its kernel has whole blocks of results in a warp, as an ending needs."""
    if isinstance(operation, ops.Attend):
        return computation.layout.attention(operation.layer)[0].head_size % PAGE_SLOTS == 0
    return not isinstance(operation, ops.Recur | Pause)


def _first_layers(operation: Operation) -> Sequence[ops.Linear]:
    """The matrices that multiply its first input."""
    if isinstance(operation, ops.MixExperts):
        return [layer for layers in operation.experts.layers for layer in layers[:2]]
    return operation.layers if isinstance(operation, ops.Multiply) else ()


class _Fuser:
    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._readers: defaultdict[Value, list[Operation | None]] = defaultdict(list)
        for operation in computation.operations:
            for value in operation.inputs:
                self._readers[value].append(operation)
        for value in computation.results:
            self._readers[value].append(None)
        self._ready = {*computation.given}
        self._merged: set[Operation] = set()
        self._steps: list[Step] = []
        self._jobs: list[HeadJob] = []

    def run(self) -> list[Step]:
        for operation in self._computation.operations:
            if operation in self._merged:
                continue
            if isinstance(operation, ops.NormalizeHeads | ops.Rotate | ops.Store):
                self._add_heads(operation)
            else:
                self._end_heads()
                self._append(self._fused(operation))
        self._end_heads()
        return self._steps

    def _append(self, step: Step) -> None:
        self._steps.append(step)
        self._ready.update(step.outputs)

    def _only_reader(self, value: Value) -> Operation | None:
        readers = self._readers[value]
        return readers[0] if len(readers) == 1 and readers[0] not in self._merged else None

    def _fused(self, operation: Operation) -> Fused:
        endings = [Ending(value) for value in operation.outputs]
        if not writes_blocks(operation, self._computation):
            return Fused(operation, endings)
        # These three are a copy of one input, with an ending.
        copied = operation.inputs[-1:]
        if copied and (ending := self._absorbed(Ending(copied[0]), operation)):
            operation, endings = ops.Columns(copied, copied, 0), [ending]
        elif gated := self._gated(operation):
            endings = [gated]
        return Fused(operation, [*map(self._extended, endings)])

    def _gated(self, operation: Operation) -> Ending | None:
        if not isinstance(operation, ops.Multiply) or len(operation.layers) != 2:
            return None
        first, second = map(self._only_reader, operation.outputs)
        gate, up = (layer.matrix.format for layer in operation.layers)
        if not (isinstance(first, ops.Activate) and first is second and gate == up):
            return None
        if first.inputs != operation.outputs:
            return None
        self._merged.add(first)
        return Ending(first.outputs[0], activation=first.kind)

    def _extended(self, ending: Ending) -> Ending:
        while (reader := self._only_reader(ending.value)) and (
            longer := self._absorbed(ending, reader)
        ):
            self._merged.add(reader)
            ending = longer
        return ending

    def _absorbed(self, ending: Ending, reader: Operation) -> Ending | None:
        """The ending with `reader` after it, if the fixed order of an ending allows that."""
        others = [*reader.inputs]
        others.remove(ending.value)
        if ending.addend or not self._ready.issuperset(others):
            return None
        if isinstance(reader, ops.Add):
            return replace(ending, value=reader.outputs[0], addend=others[0])
        if ending.factor != 1:
            return None
        if isinstance(reader, ops.Scale):
            return replace(ending, value=reader.outputs[0], factor=reader.factor)
        is_gated = isinstance(reader, ops.Activate) and reader.inputs[1:] == (ending.value,)
        if isinstance(reader, ops.Activate) and is_gated and ending.activation is None:
            return Ending(reader.outputs[0], others[0], reader.kind)
        return None

    def _add_heads(self, operation: ops.NormalizeHeads | ops.Rotate | ops.Store) -> None:
        if isinstance(operation, ops.NormalizeHeads):
            job = self._job_for(operation.inputs[0], len(operation.norm.weight), extends=False)
            self._jobs.append(replace(job, norm=operation.norm, output=operation.outputs[0]))
        elif isinstance(operation, ops.Rotate):
            is_rotated = any(
                job.frequencies and job.output in operation.inputs for job in self._jobs
            )
            job = self._job_for(operation.inputs[0], operation.head_size, extends=not is_rotated)
            self._jobs.append(
                replace(job, frequencies=operation.frequencies, output=operation.outputs[0])
            )
        else:
            if any(job.output is None for job in self._jobs):  # a later store must win
                self._end_heads()
            size = self._computation.layout.attention(operation.layer)[0].head_size
            for is_values, value in enumerate(operation.inputs):
                job = self._job_for(value, size, extends=True)
                self._jobs.append(
                    replace(job, output=None, layer=operation.layer, is_values=bool(is_values))
                )

    def _job_for(self, value: Value, head_size: int, extends: bool) -> HeadJob:
        """The waiting job that makes `value`, if it can take on more, and otherwise a new one."""
        maker = next((job for job in self._jobs if job.output is value), None)
        if maker and extends and maker.head_size == head_size and self._only_reader(value):
            self._jobs = [job for job in self._jobs if job is not maker]
            return maker
        if maker or len(self._jobs) == MAX_HEAD_JOBS:
            self._end_heads()
        return HeadJob(value, value, head_size)

    def _end_heads(self) -> None:
        if self._jobs:
            self._append(Heads(self._jobs))
            self._jobs = []

"""Turns a pass's operations into a program that C++ replays, with no Python between kernels."""

from collections import defaultdict
from collections.abc import Sequence
from typing import cast

from leadout.kernels import operations as ops
from leadout.kernels._native import (
    KernelExpert,
    KernelExperts,
    KernelLinear,
    KernelSpan,
    Matrix,
    Product,
    Program,
)
from leadout.kernels.device import Device
from leadout.kernels.layer_state import CacheLayout
from leadout.kernels.operations import Computation, Floats

NO_REGISTER = -1


class CpuPass:
    run_resident = None

    def __init__(self, device: Device, computation: Computation) -> None:
        """Gives each value a register, reusing those of dead values so that they stay in cache."""
        self.device, self.computation = device, computation
        operations, results = computation.operations, computation.results
        last_use = {value: each for each in operations for value in (*each.outputs, *each.inputs)}
        self._program = program = Program(device.cpu, computation.layout.shapes)
        registers = {v: program.add_register(v.width, v.scored) for v in computation.given}
        free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        for operation in operations:
            for value in operation.outputs:
                spare = free[shape := (value.width, value.scored)]
                registers[value] = spare.pop() if spare else program.add_register(*shape)
            values = (*operation.outputs, *operation.inputs)
            _record(program, computation.layout, operation, [registers[v] for v in values])
            for value in dict.fromkeys(values):
                if last_use[value] is operation and value not in results:
                    free[value.width, value.scored].append(registers[value])
        self._given = [registers[value] for value in computation.given]
        self._results = [registers[value] for value in results]

    def run(self, spans: Sequence[KernelSpan], *given: Floats) -> list[Floats]:
        return self._program.run(spans, [*zip(self._given, given, strict=True)], self._results)


def _record(program: Program, layout: CacheLayout, op: ops.Operation, at: Sequence[int]) -> None:
    """`at` holds the registers of the outputs, and then those of the inputs."""
    out, x, last = at[0], at[min(1, len(at) - 1)], at[-1]
    match op:
        case ops.Embed():
            program.embed(out, cast(Matrix, op.table), op.by_position)
        case ops.Normalize(norm=norm):
            program.normalize(out, x, norm.weight, norm.bias, norm.epsilon, norm.centered)
        case ops.NormalizeHeads(norm=norm):
            program.normalize_heads(out, x, norm.weight, norm.epsilon)
        case ops.Multiply():
            pairs = zip(op.layers, at[:-1], strict=True)
            program.multiply(last, [Product(_linear(layer), to) for layer, to in pairs])
        case ops.Activate():
            program.activate(out, x, last if len(op.inputs) > 1 else NO_REGISTER, op.kind)
        case ops.Add():
            program.add(out, x, last)
        case ops.Join():
            program.join(out, x, last)
        case ops.Columns():
            program.columns(out, x, op.first)
        case ops.Scale():
            program.scale(out, x, op.factor)
        case ops.ScaleRows():
            program.scale_rows(out, x, last)
        case ops.ScaleByPosition():
            program.scale_by_position(out, x, op.period, op.growth)
        case ops.ConvolveRows():
            program.convolve_rows(out, x, last, op.base)
        case ops.Rotate():
            program.rotate(out, x, op.head_size, op.frequencies)
        case ops.Store():
            program.store(at[0], at[1], layout.attention(op.layer)[1])
        case ops.Attend():
            kind, place = layout.attention(op.layer)
            program.attend(out, x, place, op.sees, op.scale, op.bias, kind.window, op.sinks)
        case ops.MixExperts():
            program.mix_experts(out, x, last, _experts(op.experts))
        case ops.Recur():
            weights = op.convolution, op.log_rates, op.rate_biases, op.tiled
            program.recur(out, x, at[2], last, layout.recurrent(op.layer)[1], *weights)
        case _:
            assert isinstance(op, ops.Select)
            program.select(out, x)


def _linear(layer: ops.Linear) -> KernelLinear:
    return KernelLinear(cast(Matrix, layer.matrix), layer.bias)


def _experts(experts: ops.Experts) -> KernelExperts:
    scales = experts.scales or [1.0] * len(experts.layers)
    each = [
        KernelExpert(_linear(gate), _linear(up), _linear(down), scale)
        for (gate, up, down), scale in zip(experts.layers, scales, strict=True)
    ]
    settings = experts.per_row, experts.normalized, experts.activation
    return KernelExperts(each, *settings, *experts.clamp)

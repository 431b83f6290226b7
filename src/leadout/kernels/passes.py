"""Turns a list of kernel calls into a program that C++ replays."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from leadout.kernels._native import Cpu, KernelSpan, Program, StateShapes
from leadout.kernels.cpu import Floats

NO_ROWS, SCORED_ROWS, ALL_ROWS = range(3)


@dataclass(frozen=True, eq=False)
class Value:
    """Activations: [rows, width], for every row of a pass or for its scored rows only."""

    width: int
    scored: bool = False


@dataclass(frozen=True)
class Call:
    # Takes the program, the outputs' registers and then the arguments. None takes the scored rows.
    record: Callable[..., None] | None
    outputs: Sequence[Value]
    arguments: Sequence[Any]
    writes_state: bool = False  # then it runs for every row, whatever becomes of its outputs
    weight_bytes: int = 0  # that it reads for one row

    @property
    def inputs(self) -> list[Value]:
        return [argument for argument in self.arguments if isinstance(argument, Value)]


@dataclass(frozen=True)
class Pass:
    cpu: Cpu
    program: Program
    inputs: Sequence[int]
    results: Sequence[int]
    weight_bytes: int  # what a pass of one row reads

    def run(self, spans: Sequence[KernelSpan], *inputs: Floats) -> list[Floats]:
        return self.program.run(spans, [*zip(self.inputs, inputs, strict=True)], self.results)


def compile_pass(
    cpu: Cpu,
    shapes: StateShapes,
    calls: Sequence[Call],
    given: Sequence[Value],
    results: Sequence[Value],
) -> Pass:
    """Gives each value a register, reusing those of dead values so that they stay in cache."""
    calls, results = _on_needed_rows(calls, results)
    last_use = {value: call for call in calls for value in (*call.outputs, *call.inputs)}
    program = Program(cpu, shapes)
    registers = {value: program.add_register(value.width, False) for value in given}
    free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    for call in calls:
        for value in call.outputs:
            spare = free[shape := (value.width, value.scored)]
            registers[value] = spare.pop() if spare else program.add_register(*shape)
        arguments = (*call.outputs, *call.arguments)
        record = call.record or Program.select
        record(program, *(registers[a] if isinstance(a, Value) else a for a in arguments))
        for value in dict.fromkeys((*call.outputs, *call.inputs)):
            if last_use[value] is call and value not in results:
                free[value.width, value.scored].append(registers[value])
    inputs, outputs = ([registers[value] for value in each] for each in (given, results))
    return Pass(cpu, program, inputs, outputs, sum(call.weight_bytes for call in calls))


def _on_needed_rows(
    calls: Sequence[Call], results: Sequence[Value]
) -> tuple[list[Call], list[Value]]:
    """Runs on the scored rows alone whatever feeds no layer's state. So a prefill skips most of the
    last layer, and all the layers that only share earlier keys and values."""
    needed = defaultdict(int, {v: SCORED_ROWS if v.scored else ALL_ROWS for v in results})
    levels = []
    for call in reversed(calls):
        levels.append(ALL_ROWS if call.writes_state else max(needed[v] for v in call.outputs))
        for value in call.inputs:
            needed[value] = max(needed[value], levels[-1])

    kept: list[Call] = []
    narrow: dict[Value, Value] = {}  # the scored rows of each value that has them apart

    def scored(value: Value) -> Value:
        if value not in narrow:
            narrow[value] = Value(value.width, scored=True)
            kept.append(Call(None, [narrow[value]], [value]))
        return narrow[value]

    for call, level in zip(calls, reversed(levels), strict=True):
        if level == ALL_ROWS:
            kept.append(call)
        elif level == SCORED_ROWS and call.record is None:
            narrow[call.outputs[0]] = scored(call.inputs[0])
        elif level == SCORED_ROWS:
            arguments = [scored(a) if isinstance(a, Value) else a for a in call.arguments]
            narrow |= {value: Value(value.width, scored=True) for value in call.outputs}
            outputs = [narrow[value] for value in call.outputs]
            kept.append(replace(call, outputs=outputs, arguments=arguments))
    return kept, [narrow[value] if value.scored else value for value in results]

"""Records a pass as a list of kernel calls, to be replayed with no Python in between."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.kernels._native import Activation, Cpu, KernelSpan, Matrix, Program, Sees
from leadout.kernels.cpu import Floats
from leadout.kernels.layer_state import CacheLayout

NO_REGISTER = -1


@dataclass(frozen=True, eq=False)
class Value:
    """Activations: [rows, width], for every row of a pass or for its scored rows only."""

    width: int
    scored: bool = False


@dataclass(frozen=True)
class Linear:
    matrix: Matrix
    bias: Sequence[float] = ()


@dataclass(frozen=True)
class Norm:
    weight: Sequence[float]
    epsilon: float
    bias: Sequence[float] = ()
    centered: bool = False  # LayerNorm rather than RMSNorm


@dataclass(frozen=True)
class Pass:
    cpu: Cpu
    program: Program
    inputs: Sequence[int]
    results: Sequence[int]
    weight_bytes: int  # what one pass reads, however many rows it has

    def run(self, spans: Sequence[KernelSpan], *inputs: Floats) -> list[Floats]:
        return self.program.run(spans, [*zip(self.inputs, inputs, strict=True)], self.results)


class Graph:
    def __init__(self, cpu: Cpu, layout: CacheLayout | None = None) -> None:
        self._cpu, self._layout = cpu, layout or CacheLayout()
        self._given: list[Value] = []
        self._calls: list[tuple[Callable[..., None], tuple[Any, ...]]] = []
        self._weight_bytes = 0

    def given(self, width: int) -> Value:
        """Rows that the caller hands to each pass."""
        self._given.append(Value(width))
        return self._given[-1]

    def embed(self, table: Matrix, by_position: bool = False) -> Value:
        return self._call(Program.embed, Value(table.inputs), table, by_position)

    def normalize(self, x: Value, norm: Norm) -> Value:
        settings = norm.weight, norm.bias, norm.epsilon, norm.centered
        return self._call(Program.normalize, _like(x), x, *settings)

    def normalize_heads(self, heads: Value, norm: Norm) -> Value:
        """An RMSNorm of each head by itself."""
        return self._call(Program.normalize_heads, _like(heads), heads, norm.weight, norm.epsilon)

    def multiply(self, x: Value, *layers: Linear) -> list[Value]:
        """x times each layer, in one round of the threads."""
        outputs = [Value(layer.matrix.outputs, x.scored) for layer in layers]
        self._weight_bytes += sum(layer.matrix.nbytes for layer in layers)

        def record(program: Program, source: int, *targets: int) -> None:
            pairs = zip(layers, targets, strict=True)
            program.multiply(source, [(layer.matrix, layer.bias, out) for layer, out in pairs])

        self._calls.append((record, (x, *outputs)))
        return outputs

    def activate(self, x: Value, kind: Activation, times: Value | None = None) -> Value:
        return self._call(Program.activate, _like(x), x, times or NO_REGISTER, kind)

    def add(self, a: Value, b: Value) -> Value:
        return self._call(Program.add, _like(a), a, b)

    def join(self, left: Value, right: Value) -> Value:
        return self._call(Program.join, Value(left.width + right.width, left.scored), left, right)

    def scale(self, x: Value, factor: float) -> Value:
        return self._call(Program.scale, _like(x), x, factor)

    def rotate(self, heads: Value, head_size: int, frequencies: Sequence[float]) -> Value:
        """`frequencies` are radians per position, for each of a head's leading pairs of values."""
        return self._call(Program.rotate, _like(heads), heads, head_size, frequencies)

    def head_size(self, layer: int) -> int:
        return self._layout.attention(layer)[0].head_size

    def store(self, keys: Value, values: Value, layer: int) -> None:
        self._calls.append((Program.store, (keys, values, self._layout.attention(layer)[1])))

    def attend(
        self,
        queries: Value,
        layer: int,
        scale: float,
        sees: Sees = Sees.ANCESTORS,
        bias: Sequence[float] = (),
    ) -> Value:
        """`bias` is [head, 2 * reach + 1], by the key's position less the query's."""
        kind, place = self._layout.attention(layer)
        settings = place, sees, scale, bias, kind.window
        return self._call(Program.attend, _like(queries), queries, *settings)

    def scored_rows(self, x: Value) -> Value:
        return self._call(Program.select, Value(x.width, scored=True), x)

    def finish(self, *results: Value) -> Pass:
        """Give each value a register, reusing those of dead values so that they stay in cache."""
        last_use = {
            value: index
            for index, (_, arguments) in enumerate(self._calls)
            for value in arguments
            if isinstance(value, Value)
        }
        program = Program(self._cpu, [*self._layout.groups.values()])
        registers = {value: program.add_register(value.width, False) for value in self._given}
        free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
        for index, (record, arguments) in enumerate(self._calls):
            values = list(dict.fromkeys(item for item in arguments if isinstance(item, Value)))
            for value in values:
                if value not in registers:
                    shape = value.width, value.scored
                    spare = free[shape]
                    registers[value] = spare.pop() if spare else program.add_register(*shape)
            record(program, *(registers[a] if isinstance(a, Value) else a for a in arguments))
            for value in values:
                if last_use[value] == index and value not in results:
                    free[value.width, value.scored].append(registers[value])
        inputs, outputs = ([registers[value] for value in each] for each in (self._given, results))
        return Pass(self._cpu, program, inputs, outputs, self._weight_bytes)

    def _call(self, record: Callable[..., None], out: Value, *arguments: Any) -> Value:
        self._calls.append((record, (out, *arguments)))
        return out


def _like(x: Value) -> Value:
    return Value(x.width, x.scored)

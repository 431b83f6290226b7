"""Records a pass as a list of kernel calls, to be replayed with no Python in between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.kernels._native import (
    Activation,
    Cpu,
    KernelExpert,
    KernelExperts,
    KernelLinear,
    Matrix,
    Product,
    Program,
    Sees,
)
from leadout.kernels.layer_state import CacheLayout
from leadout.kernels.passes import Call, Pass, Value, compile_pass

NO_REGISTER = -1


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
class Experts:
    """Gated feed-forward blocks, of which a router chooses `per_row` for each row."""

    layers: Sequence[Sequence[Linear]]  # each expert's gate, up and down
    per_row: int
    activation: Activation = Activation.SILU
    normalized: bool = True  # whether the weights of the chosen experts are made to sum to 1
    scales: Sequence[float] = ()  # by expert, a factor on its weight
    clamp: tuple[float, float] = (0, 0)  # the limit and the sharpness of gpt-oss's activation


class Graph:
    def __init__(self, cpu: Cpu, layout: CacheLayout | None = None) -> None:
        self._cpu, self.layout = cpu, layout or CacheLayout()
        self._given: list[Value] = []
        self._calls: list[Call] = []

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

        def record(program: Program, *registers: int) -> None:
            pairs = zip(layers, registers[:-1], strict=True)
            program.multiply(registers[-1], [Product(_native(layer), out) for layer, out in pairs])

        outputs = [Value(layer.matrix.outputs, x.scored) for layer in layers]
        self._calls.append(Call(record, tuple(outputs), [x], weight_bytes=_bytes(layers)))
        return outputs

    def activate(self, x: Value, kind: Activation, times: Value | None = None) -> Value:
        return self._call(Program.activate, _like(x), x, times or NO_REGISTER, kind)

    def add(self, a: Value, b: Value) -> Value:
        return self._call(Program.add, _like(a), a, b)

    def join(self, left: Value, right: Value) -> Value:
        return self._call(Program.join, Value(left.width + right.width, left.scored), left, right)

    def columns(self, x: Value, first: int, count: int) -> Value:
        return self._call(Program.columns, Value(count, x.scored), x, first)

    def scale(self, x: Value, factor: float | Value) -> Value:
        """A factor that is a value has one column."""
        if isinstance(factor, Value):
            return self._call(Program.scale_rows, _like(x), x, factor)
        return x if factor == 1 else self._call(Program.scale, _like(x), x, factor)

    def scale_by_position(self, x: Value, period: int, growth: float) -> Value:
        """x * (1 + growth * log(1 + position // period))."""
        return self._call(Program.scale_by_position, _like(x), x, period, growth)

    def rotate(self, heads: Value, head_size: int, frequencies: Sequence[float]) -> Value:
        """`frequencies` are radians per position, for each of a head's leading pairs of values."""
        return self._call(Program.rotate, _like(heads), heads, head_size, frequencies)

    def head_size(self, layer: int) -> int:
        return self.layout.attention(layer)[0].head_size

    def store(self, keys: Value, values: Value, layer: int) -> None:
        arguments = keys, values, self.layout.attention(layer)[1]
        self._calls.append(Call(Program.store, (), arguments, writes_state=True))

    def attend(
        self,
        queries: Value,
        layer: int,
        scale: float,
        sees: Sees = Sees.ANCESTORS,
        bias: Sequence[float] = (),
        sinks: Sequence[float] = (),
    ) -> Value:
        """`bias` is [head, 2 * reach + 1], by the key's position less the query's. `sinks` are, for
        each head, the score of one more key whose value is zero."""
        kind, place = self.layout.attention(layer)
        settings = place, sees, scale, bias, kind.window, sinks
        return self._call(Program.attend, _like(queries), queries, *settings)

    def recur(
        self,
        inputs: Sequence[Value],
        layer: int,
        convolution: Sequence[Sequence[float]],
        log_rates: Sequence[float],
        rate_biases: Sequence[float],
        tiled: bool,
    ) -> Value:
        """A Gated DeltaNet layer. `inputs` are its channels, decays and step sizes, before their
        activations. See DeltaNet in csrc/recurrent_layout.h for the rest."""
        kind, index = self.layout.recurrent(layer)
        out = Value(kind.value_heads * kind.value_size)
        arguments = *inputs, index, convolution, log_rates, rate_biases, tiled
        self._calls.append(Call(Program.recur, [out], arguments, writes_state=True))
        return out

    def mix_experts(self, x: Value, router_logits: Value, experts: Experts) -> Value:
        scales = experts.scales or [1.0] * len(experts.layers)
        each = [
            KernelExpert(_native(gate), _native(up), _native(down), scale)
            for (gate, up, down), scale in zip(experts.layers, scales, strict=True)
        ]
        settings = experts.per_row, experts.normalized, experts.activation, *experts.clamp
        arguments, out = (x, router_logits, KernelExperts(each, *settings)), _like(x)
        read = experts.per_row * _bytes(experts.layers[0])
        self._calls.append(Call(Program.mix_experts, [out], arguments, weight_bytes=read))
        return out

    def scored_rows(self, x: Value) -> Value:
        return self._call(None, Value(x.width, scored=True), x)

    def finish(self, *results: Value) -> Pass:
        return compile_pass(self._cpu, self.layout.shapes, self._calls, self._given, results)

    def _call(self, record: Callable[..., None] | None, out: Value, *arguments: Any) -> Value:
        self._calls.append(Call(record, [out], arguments))
        return out


def _like(x: Value) -> Value:
    return Value(x.width, x.scored)


def _native(layer: Linear) -> KernelLinear:
    return KernelLinear(layer.matrix, layer.bias)


def _bytes(layers: Sequence[Linear]) -> int:
    return sum(layer.matrix.nbytes for layer in layers)

"""Records what a pass computes, one operation at a time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from leadout.kernels import operations as ops
from leadout.kernels._native import Activation, Sees
from leadout.kernels.device import Device, Pass
from leadout.kernels.layer_state import CacheLayout
from leadout.kernels.operations import DeviceMatrix, Experts, Linear, Norm, Operation, Value

NO_ROWS, SCORED_ROWS, ALL_ROWS = range(3)


class Graph:
    """See operations.py for what each method computes."""

    def __init__(self, device: Device, layout: CacheLayout | None = None) -> None:
        self._device, self.layout = device, layout or CacheLayout()
        self._given: list[Value] = []
        self._operations: list[Operation] = []

    def given(self, width: int) -> Value:
        """Rows that the caller hands to each pass."""
        self._given.append(Value(width))
        return self._given[-1]

    def embed(self, table: DeviceMatrix, by_position: bool = False) -> Value:
        return self._add(ops.Embed, Value(table.inputs), (), table, by_position)

    def normalize(self, x: Value, norm: Norm) -> Value:
        return self._add(ops.Normalize, _like(x), (x,), norm)

    def normalize_heads(self, heads: Value, norm: Norm) -> Value:
        return self._add(ops.NormalizeHeads, _like(heads), (heads,), norm)

    def multiply(self, x: Value, *layers: Linear) -> list[Value]:
        outputs = [Value(layer.matrix.outputs, x.scored) for layer in layers]
        self._operations.append(ops.Multiply(tuple(outputs), (x,), layers))
        return outputs

    def activate(self, x: Value, kind: Activation, times: Value | None = None) -> Value:
        return self._add(ops.Activate, _like(x), (x, times) if times else (x,), kind)

    def add(self, a: Value, b: Value) -> Value:
        return self._add(ops.Add, _like(a), (a, b))

    def join(self, left: Value, right: Value) -> Value:
        return self._add(ops.Join, Value(left.width + right.width, left.scored), (left, right))

    def columns(self, x: Value, first: int, count: int) -> Value:
        return self._add(ops.Columns, Value(count, x.scored), (x,), first)

    def scale(self, x: Value, factor: float | Value) -> Value:
        """A factor that is a value has one column."""
        if isinstance(factor, Value):
            return self._add(ops.ScaleRows, _like(x), (x, factor))
        return x if factor == 1 else self._add(ops.Scale, _like(x), (x,), factor)

    def scale_by_position(self, x: Value, period: int, growth: float) -> Value:
        return self._add(ops.ScaleByPosition, _like(x), (x,), period, growth)

    def convolve_rows(self, x: Value, factors: Value, base: Sequence[Sequence[float]]) -> Value:
        return self._add(ops.ConvolveRows, _like(x), (x, factors), base)

    def rotate(self, heads: Value, head_size: int, frequencies: Sequence[float]) -> Value:
        return self._add(ops.Rotate, _like(heads), (heads,), head_size, frequencies)

    def head_size(self, layer: int) -> int:
        return self.layout.attention(layer)[0].head_size

    def store(self, keys: Value, values: Value, layer: int) -> None:
        self._operations.append(ops.Store((), (keys, values), layer))

    def attend(
        self,
        queries: Value,
        layer: int,
        scale: float,
        sees: Sees = Sees.ANCESTORS,
        bias: Sequence[float] = (),
        sinks: Sequence[float] = (),
    ) -> Value:
        return self._add(ops.Attend, _like(queries), (queries,), layer, scale, sees, bias, sinks)

    def recur(
        self,
        inputs: Sequence[Value],
        layer: int,
        convolution: Sequence[Sequence[float]],
        log_rates: Sequence[float],
        rate_biases: Sequence[float],
        tiled: bool,
    ) -> Value:
        kind = self.layout.recurrent(layer)[0]
        out = Value(kind.value_heads * kind.value_size)
        settings = layer, convolution, log_rates, rate_biases, tiled
        return self._add(ops.Recur, out, tuple(inputs), *settings)

    def mix_experts(self, x: Value, router_logits: Value, experts: Experts) -> Value:
        return self._add(ops.MixExperts, _like(x), (x, router_logits), experts)

    def scored_rows(self, x: Value) -> Value:
        return self._add(ops.Select, Value(x.width, scored=True), (x,))

    def computation(self, *results: Value) -> ops.Computation:
        operations, narrowed = _on_needed_rows(self._operations, results)
        return ops.Computation(self.layout, operations, [*self._given], narrowed)

    def finish(self, *results: Value) -> Pass:
        return self._device.compile(self.computation(*results))

    def _add(
        self, kind: type[Operation], out: Value, inputs: tuple[Value, ...], *settings: Any
    ) -> Value:
        self._operations.append(kind((out,), inputs, *settings))
        return out


def _like(x: Value) -> Value:
    return Value(x.width, x.scored)


def _on_needed_rows(
    operations: Sequence[Operation], results: Sequence[Value]
) -> tuple[list[Operation], list[Value]]:
    """Whatever feeds no layer's state runs on the scored rows alone. So a prefill skips most of the
    last layer, and all the layers that only share earlier keys and values."""
    needed = defaultdict(int, {v: SCORED_ROWS if v.scored else ALL_ROWS for v in results})
    levels = []
    for operation in reversed(operations):
        wanted = max((needed[value] for value in operation.outputs), default=NO_ROWS)
        if operation.reads_other_rows and wanted == SCORED_ROWS:
            wanted = ALL_ROWS
        levels.append(ALL_ROWS if operation.writes_state else wanted)
        for value in operation.inputs:
            needed[value] = max(needed[value], levels[-1])

    kept: list[Operation] = []
    narrow: dict[Value, Value] = {}  # for a value, the one that holds only its scored rows

    def scored(value: Value) -> Value:
        if value not in narrow:
            narrow[value] = Value(value.width, scored=True)
            kept.append(ops.Select((narrow[value],), (value,)))
        return narrow[value]

    for operation, level in zip(operations, reversed(levels), strict=True):
        if level == ALL_ROWS:
            kept.append(operation)
        elif level == SCORED_ROWS and isinstance(operation, ops.Select):
            narrow[operation.outputs[0]] = scored(operation.inputs[0])
        elif level == SCORED_ROWS:
            inputs = tuple(map(scored, operation.inputs))
            narrow |= {value: Value(value.width, scored=True) for value in operation.outputs}
            outputs = tuple(narrow[value] for value in operation.outputs)
            kept.append(replace(operation, outputs=outputs, inputs=inputs))
    return kept, [narrow[value] if value.scored else value for value in results]

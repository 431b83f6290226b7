"""What a pass computes, as plain data that any device can compile.

The arithmetic of each operation is frozen, down to the order of its sums. Every device must give
the bits of tests/kernels/reference.py, which spells it out.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from leadout.kernels._native import Activation, Format, Sees
from leadout.kernels.layer_state import CacheLayout

Floats = NDArray[np.float32]


class DeviceMatrix(Protocol):
    """Weights in the memory of one device."""

    @property
    def format(self) -> Format: ...

    @property
    def outputs(self) -> int: ...

    @property
    def inputs(self) -> int: ...

    @property
    def nbytes(self) -> int: ...


Replacer = Callable[[DeviceMatrix], DeviceMatrix]


@dataclass(frozen=True)
class Linear:
    matrix: DeviceMatrix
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


@dataclass(frozen=True, eq=False)
class Value:
    """Activations: [rows, width], for every row of a pass or for its scored rows only."""

    width: int
    scored: bool = False


@dataclass(frozen=True, eq=False)
class Operation:
    outputs: tuple[Value, ...]
    inputs: tuple[Value, ...]
    # One that writes to the cache runs for every row, whatever becomes of its outputs.
    writes_state: ClassVar[bool] = False
    reads_other_rows: ClassVar[bool] = False  # so it cannot run on the scored rows alone

    @property
    def weight_bytes(self) -> int:
        """Of the matrices that it reads for one row."""
        return 0

    @property
    def matrices(self) -> Sequence[DeviceMatrix]:
        return ()

    def with_matrices(self, replaced: Replacer) -> Self:
        return self


@dataclass(frozen=True, eq=False)
class Embed(Operation):
    """The table's row for each token, or for each position."""

    table: DeviceMatrix
    by_position: bool

    @property
    def matrices(self) -> Sequence[DeviceMatrix]:
        return [self.table]

    def with_matrices(self, replaced: Replacer) -> Self:
        return replace(self, table=replaced(self.table))


@dataclass(frozen=True, eq=False)
class Normalize(Operation):
    norm: Norm


@dataclass(frozen=True, eq=False)
class NormalizeHeads(Operation):
    """An RMSNorm of each head by itself. A head is as wide as the norm's weight."""

    norm: Norm


@dataclass(frozen=True, eq=False)
class Multiply(Operation):
    """One input times each layer, with an output for each."""

    layers: Sequence[Linear]

    @property
    def weight_bytes(self) -> int:
        return _bytes(self.layers)

    @property
    def matrices(self) -> Sequence[DeviceMatrix]:
        return [layer.matrix for layer in self.layers]

    def with_matrices(self, replaced: Replacer) -> Self:
        return replace(self, layers=_replaced(self.layers, replaced))


@dataclass(frozen=True, eq=False)
class Activate(Operation):
    """The activation of the first input, times the second if there is one."""

    kind: Activation


class Add(Operation):
    pass


class Join(Operation):
    """The columns of two inputs, side by side."""


@dataclass(frozen=True, eq=False)
class Columns(Operation):
    first: int


@dataclass(frozen=True, eq=False)
class Scale(Operation):
    factor: float


class ScaleRows(Operation):
    """The first input times the second, which has one column."""


@dataclass(frozen=True, eq=False)
class ScaleByPosition(Operation):
    """x * (1 + growth * log(1 + position // period))."""

    period: int
    growth: float


@dataclass(frozen=True, eq=False)
class ConvolveRows(Operation):
    """Mixes each row of the first input with the rows before it in its span, which is a chain.

    From +0, and for rising t, out[r][c] = fma(base[t][c] + factor, x[r - t][c], out[r][c]). Taps
    that reach before the span's first row are skipped. The second input is [tap, group] for each
    row, and has the factor for each of a row's equal groups of columns.
    """

    base: Sequence[Sequence[float]]  # [tap, column]
    reads_other_rows = True


@dataclass(frozen=True, eq=False)
class Rotate(Operation):
    head_size: int
    frequencies: Sequence[float]  # radians per position, for each of a head's leading pairs


@dataclass(frozen=True, eq=False)
class Store(Operation):
    """Puts keys and values into the slots of their rows."""

    layer: int
    writes_state = True


@dataclass(frozen=True, eq=False)
class Attend(Operation):
    layer: int
    scale: float
    sees: Sees
    bias: Sequence[float]  # [head, 2 * reach + 1], by the key's position less the query's
    sinks: Sequence[float]  # for each head, the score of one more key whose value is zero


@dataclass(frozen=True, eq=False)
class MixExperts(Operation):
    """Its inputs are the rows and their router's logits."""

    experts: Experts

    @property
    def weight_bytes(self) -> int:
        return self.experts.per_row * _bytes(self.experts.layers[0])

    @property
    def matrices(self) -> Sequence[DeviceMatrix]:
        return [layer.matrix for layers in self.experts.layers for layer in layers]

    def with_matrices(self, replaced: Replacer) -> Self:
        layers = [_replaced(each, replaced) for each in self.experts.layers]
        return replace(self, experts=replace(self.experts, layers=layers))


@dataclass(frozen=True, eq=False)
class Recur(Operation):
    """A Gated DeltaNet layer. Its inputs are the channels, decays and step sizes, before their
    activations. See DeltaNet in csrc/shared/recurrent_layout.h for the rest."""

    layer: int
    convolution: Sequence[Sequence[float]]  # [tap, channel]
    log_rates: Sequence[float]
    rate_biases: Sequence[float]
    tiled: bool
    writes_state = True


class Select(Operation):
    """The scored rows of its input."""


@dataclass(frozen=True)
class Computation:
    """A whole pass. Each value is written once, before it is read."""

    layout: CacheLayout
    operations: Sequence[Operation]
    given: Sequence[Value]  # by the caller
    results: Sequence[Value]

    @property
    def weight_bytes(self) -> int:
        """What a pass of one row reads."""
        return sum(operation.weight_bytes for operation in self.operations)

    def table_rows(self, by_position: bool) -> int:
        """A bound on the tokens, or on the positions, that the pass can embed."""
        embeds = (each for each in self.operations if isinstance(each, Embed))
        rows = (each.table.outputs for each in embeds if each.by_position == by_position)
        return min(rows, default=2**31 - 1)


def _replaced(layers: Iterable[Linear], replaced: Replacer) -> list[Linear]:
    return [Linear(replaced(layer.matrix), layer.bias) for layer in layers]


def _bytes(layers: Iterable[Linear]) -> int:
    return sum(layer.matrix.nbytes for layer in layers)

"""The kinds of state that a layer can keep between passes, and where a cache puts each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from leadout.kernels._native import CacheLayer, CacheShape, RecurrentShape, StateShapes


@dataclass(frozen=True)
class Attention:
    """Keys and values. With a `window`, a token sees that many positions, its own being the last,
    and older ones are freed."""

    heads: int
    head_size: int
    window: int = 0


@dataclass(frozen=True)
class Shared:
    """No state of its own: the layer attends to an earlier layer's keys and values."""

    layer: int


@dataclass(frozen=True)
class Recurrent:
    """A Gated DeltaNet's state: a matrix for each value head, and the inputs of its convolution."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution


LayerState = Attention | Shared | Recurrent


class CacheLayout:
    """Attention layers of one kind and shape form a group, which shares its pages. All recurrent
    layers have one shape."""

    def __init__(self, layers: Sequence[LayerState] = (), element_bytes: int = 2) -> None:
        self.element_bytes, self.is_q8 = element_bytes, element_bytes == 1
        counts: Counter[Attention] = Counter()
        self._attention: dict[int, tuple[Attention, CacheLayer]] = {}
        self._recurrent: dict[int, tuple[Recurrent, int]] = {}
        for layer, state in enumerate(layers):
            if isinstance(state, Shared):
                self._attention[layer] = self._attention[state.layer]
            elif isinstance(state, Recurrent):
                self._recurrent[layer] = state, len(self._recurrent)
            else:
                counts[state] += 1
                self._attention[layer] = (
                    state,
                    CacheLayer([*counts].index(state), counts[state] - 1),
                )
        self.groups = {
            kind: CacheShape(count, kind.heads, kind.head_size, element_bytes)
            for kind, count in counts.items()
        }
        self.recurrent_shape: RecurrentShape | None = None
        if self._recurrent:
            (kind,) = {kind for kind, _ in self._recurrent.values()}
            self.recurrent_shape = RecurrentShape(len(self._recurrent), *astuple(kind))
        self.shapes = StateShapes([*self.groups.values()], self.recurrent_shape)

    def attention(self, layer: int) -> tuple[Attention, CacheLayer]:
        return self._attention[layer]

    def recurrent(self, layer: int) -> tuple[Recurrent, int]:
        return self._recurrent[layer]

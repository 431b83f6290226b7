"""The kinds of state that a layer can keep between passes, and where a cache puts each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from leadout.kernels._native import CacheLayer, CacheShape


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


LayerState = Attention | Shared


class CacheLayout:
    """Layers of one kind and shape form a group, which shares its pages."""

    def __init__(self, layers: Sequence[LayerState] = (), element_bytes: int = 2) -> None:
        counts: Counter[Attention] = Counter()
        self._places: list[tuple[Attention, CacheLayer]] = []
        for state in layers:
            if isinstance(state, Shared):
                self._places.append(self._places[state.layer])
                continue
            counts[state] += 1
            self._places.append((state, CacheLayer([*counts].index(state), counts[state] - 1)))
        self.groups = {
            kind: CacheShape(count, kind.heads, kind.head_size, element_bytes)
            for kind, count in counts.items()
        }

    def attention(self, layer: int) -> tuple[Attention, CacheLayer]:
        return self._places[layer]

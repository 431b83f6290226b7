"""The logits of a drafter that scores only part of the vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadout.kernels import Floats


@dataclass(frozen=True)
class SparseLogits:
    """As an array, it is the whole row: `whole()`, or else minus infinity for the other tokens."""

    ids: NDArray[np.int64]
    values: Floats
    size: int  # of the whole row
    whole: Callable[[], Floats] | None = None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return self.whole() if self.whole else self.spread(self.values, -np.inf)

    def spread(self, values: Floats, otherwise: float) -> Floats:
        """A whole row, from a value for each scored token."""
        row = np.full(self.size, otherwise, np.float32)
        row[self.ids] = values
        return row

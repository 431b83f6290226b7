"""Token ids that a step can extend and compare without reading the whole context."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from leadout.kernels._drafting import Tokens

__all__ = ["Ids", "Path", "Tokens"]

Ids = NDArray[np.int32]
Path = tuple[int, ...]  # draft tokens, from the end of the committed text to a node of the tree

Sequence.register(Tokens)

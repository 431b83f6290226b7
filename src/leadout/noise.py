"""Counter-based randomness: a draw depends on where it is used, and not on earlier draws."""

import operator
from collections.abc import Iterable
from functools import reduce

import numpy as np
from numpy.typing import ArrayLike

from leadout.errors import LeadoutError
from leadout.kernels import gumbel_top, mix, uniform

_BY_POSITION, _FRESH = range(2)


class Noise:
    """The randomness for one step, which starts `position` tokens into the answer."""

    def __init__(self, seed: int, position: int = 0, choice: int = 0) -> None:
        try:
            seed, position, choice = (operator.index(n) % 2**64 for n in (seed, position, choice))
        except TypeError:
            raise LeadoutError("Noise takes whole numbers: a seed, and a position") from None
        self._key = mix(mix(0, seed), choice)
        self._position = position
        self._draws = 0

    def at(self, position: int) -> "Noise":
        """The same answer's noise, for a step that starts at another position."""
        noise = Noise.__new__(Noise)
        noise._key, noise._position, noise._draws = self._key, position, 0
        return noise

    def keys(self, offsets: Iterable[int]) -> list[int]:
        """The keys of the noise that `choose` uses at these offsets, for a device to draw it."""
        base, position = mix(self._key, _BY_POSITION), self._position
        return [mix(base, (position + offset) % 2**64) for offset in offsets]

    def choose(self, probs: ArrayLike, offset: int = 0) -> int:
        """argmax(log p + g) for the token `offset` places into the step. The Gumbel noise g is the
        same for the target and for every drafter."""
        return _winner(probs, self._key_at(offset))

    def draw(self, probs: ArrayLike) -> int:
        """A token drawn with fresh noise. `probs` need not sum to one."""
        return _winner(probs, self._fresh_key())

    def uniform(self) -> float:
        """A fresh number, strictly between 0 and 1."""
        return uniform(self._fresh_key(), 0)

    def _key_at(self, offset: int) -> int:
        return self.keys([int(offset)])[0]

    def _fresh_key(self) -> int:
        # No two steps start at the same position, so the position identifies the step.
        self._draws += 1
        return reduce(mix, (_FRESH, self._position, self._draws), self._key)


def contenders(
    noise: Noise, probs: ArrayLike, offset: int, count: int
) -> tuple[list[int], list[float]]:
    """The token that `choose` picks and the runners-up, with their log p + g."""
    return gumbel_top(np.ascontiguousarray(probs, np.float32), noise._key_at(offset), count)


def _winner(probs: ArrayLike, key: int) -> int:
    weights = np.ascontiguousarray(probs, np.float32)
    if weights.ndim != 1 or not (tokens := gumbel_top(weights, key, 1)[0]):
        raise LeadoutError("cannot draw a token; pass one row of probabilities, not all zero")
    return tokens[0]

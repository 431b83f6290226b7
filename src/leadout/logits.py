"""Logits as the engine reads them, which lets a GPU avoid copying them to the host."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from leadout.kernels import Edits, Floats, PendingTokens, distribution, gumbel_top, top


class Truncation(NamedTuple):
    """The sampling settings that turn logits into p, in the order in which they apply."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


GREEDY = Truncation()


@dataclass(slots=True)
class Adjustment:
    """Bias, penalties and masks, for a device to apply before it ranks. Lists are by row."""

    edits: Edits
    drafts: Sequence[Sequence[int]]
    # Adjusts the logits of the row with this index, where the device leaves the choice to the host.
    on_host: Callable[[int, Floats], Floats] | None = None
    # With a grammar, its masks. An empty one allows all, and None leaves the row to the host.
    allowed: Sequence[bytes | None] | None = None


@dataclass(slots=True)
class Ranking:
    """Asks for the `count` best tokens of some rows, with ties going to the lower id.

    At temperature 0 a token's score is its logit. Otherwise it is log p + g, where g is the Gumbel
    noise of the row's key. A count of 1 asks for the token that the target writes, so its answer
    must be exact, and empty if the row holds a NaN or has no finite largest logit. A larger count
    only ever serves a drafter.
    """

    rows: Sequence[int]
    count: int
    truncation: Truncation = GREEDY
    keys: Sequence[int] = ()  # one for each row, unless the temperature is 0
    adjustment: Adjustment | None = None  # only DeviceLogits take one


Ranked = tuple[list[int], list[float]]  # token ids and their scores, best first


class RankedRows(Protocol):
    def __getitem__(self, index: int, /) -> Ranked:
        """The answer for `rows[index]` of a Ranking."""


class Logits(ABC):
    """[scored rows of all spans, vocabulary]. They are read before the model's next pass."""

    @abstractmethod
    def rank(self, rankings: Sequence[Ranking]) -> Sequence[RankedRows]:
        """An answer for each ranking. One call serves a whole pass, so the host waits only once."""

    @abstractmethod
    def row(self, index: int) -> Floats:
        """A whole row, for log-probabilities, users' processors, beams and the other rules."""


class DeviceLogits(Logits):
    @abstractmethod
    def choose(self, rankings: Sequence[Ranking], pending: PendingTokens) -> list[list[int]]:
        """Each row's best tokens, as pending ones. They are only drafts, and need not be exact."""


class DeviceRow(NamedTuple):
    logits: DeviceLogits
    row: int


class HostLogits(Logits):
    def __init__(self, values: Floats) -> None:
        self._values = values

    def rank(self, rankings: Sequence[Ranking]) -> Sequence[RankedRows]:
        return [_RankedOnDemand(self._values, ranking) for ranking in rankings]

    def row(self, index: int) -> Floats:
        row: Floats = self._values[index]
        return row


@dataclass(slots=True)
class _RankedOnDemand:
    """Verification reads only the rows on the accepted path, so a CPU ranks no others."""

    values: Floats
    ranking: Ranking

    def __getitem__(self, index: int) -> Ranked:
        ranking = self.ranking
        row = self.values[ranking.rows[index]]
        if ranking.truncation.temperature:
            try:
                probs = distribution(row, *ranking.truncation)
            except ValueError:
                return [], []
            return gumbel_top(probs, ranking.keys[index], ranking.count)
        if ranking.count > 1:
            return top(row, ranking.count)
        best = row.item(token := int(row.argmax()))  # argmax finds any NaN
        return ([token], [best]) if math.isfinite(best) else ([], [])


@dataclass(frozen=True)
class SparseLogits:
    """The logits of a drafter that scores only part of the vocabulary.

    As an array, it is the whole row: `whole()`, or else minus infinity for the other tokens.
    """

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


@dataclass(frozen=True)
class TokenLogprob:
    """The target's own log-probabilities, before any sampling setting."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # (token id, log-probability), likeliest first


def token_logprob(token: int, logprobs: Floats, alternatives: int) -> TokenLogprob:
    likeliest = zip(*top(logprobs, min(alternatives, len(logprobs))), strict=True)
    return TokenLogprob(token, float(logprobs[token]), list(likeliest))

"""Results that stay in a GPU's memory, so that the host need not wait for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from leadout.kernels._native import KernelSpan
from leadout.kernels.operations import Floats

# See TokenEdit in cuda/source/arguments.h.
TOKEN_EDIT = np.dtype(
    [("id", "i4"), ("bias", "f4"), ("count", "i4"), ("is_seen", "i4"), ("masked_drafts", "i4")]
)


@dataclass(frozen=True, eq=False)
class Edits:
    """What a sequence's settings do to the logits after its committed text. The device extends the
    penalties to each row's drafts."""

    tokens: NDArray[Any]  # of TOKEN_EDIT, with distinct ids
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float


class RankRequest(NamedTuple):
    """Asks for the best tokens of a row. See Ranking in leadout/logits.py."""

    row: int
    count: int  # type: ignore[assignment]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    key: int
    edits: Edits | None = None
    drafts: Sequence[int] = ()  # before the row, for the edits
    allowed: bytes | None = None  # a grammar's bit for each token


class PendingTokens(Protocol):
    """The drafts that a GPU chooses in one step. Passes take them before the host has read them, as
    numbers below -1: `first` stands for the first of them, `first - 1` for the next, and so on."""

    @property
    def first(self) -> int: ...

    def mark(self) -> None:
        """Note when the GPU gets this far."""

    def fetch(self) -> Callable[[], tuple[list[int], list[float]]]:
        """Queue their copy to the host. The function returns their ids, with -1 where a drafter had
        no token, and the seconds from each mark to the next."""


class ResidentRow(ABC):
    @abstractmethod
    def prefetch(self) -> None:
        """Move it to the host, where it arrives with the next wait."""

    @property
    @abstractmethod
    def has_arrived(self) -> bool: ...

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats: ...


class ResidentRows(Protocol):
    """They stay valid for as long as this object lives."""

    @property
    def width(self) -> int: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> ResidentRow: ...

    def fetch(self) -> Floats:
        """Waits for the pass."""

    def rank(
        self, requests: Sequence[RankRequest], pending: PendingTokens | None = None
    ) -> Sequence[tuple[list[int], list[float]] | None]:
        """Ids and scores, or None where the host has to rank the row itself."""

    def choose(
        self, requests: Sequence[RankRequest], pending: PendingTokens, ids: NDArray[np.int64] | None
    ) -> list[list[int]]:
        """The best tokens as pending ones, without a wait. `ids` has each column's token."""


# A row of a pass's input. A tuple holds its parts, side by side.
Row = Floats | ResidentRow | tuple[Floats | ResidentRow, ...]
Rows = Floats | ResidentRows | Sequence[Row]


class RunResident(Protocol):
    def __call__(
        self, spans: Sequence[KernelSpan], *given: Rows, pending: PendingTokens | None = None
    ) -> Sequence[ResidentRows]: ...

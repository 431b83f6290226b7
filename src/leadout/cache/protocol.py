"""What a cache may offer beyond `leadout.Cache`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol, Self, runtime_checkable

from leadout.errors import OutOfMemoryError


class CacheFullError(OutOfMemoryError):
    """A cache could not grow. The pass has not begun, so every cache still holds what it did."""


@runtime_checkable
class Forkable(Protocol):
    def fork(self) -> Self:
        """An independent copy."""


class BoundedCache(ABC):
    """A cache that may forget the past: it frees keys that have left a sliding window, and folds
    tokens into a recurrent state. So it cannot always go back to an earlier length."""

    @abstractmethod
    def __len__(self) -> int:
        """The slots that are filled."""

    @abstractmethod
    def snapshot_bytes(self, lengths: Sequence[int]) -> int:
        """The most memory that snapshots at these lengths take. 0 if the cache needs none."""

    @abstractmethod
    def commit(self, length: int, snapshots: Sequence[int] = ()) -> None:
        """No rejection will drop the first `length` slots, which may include those of the next
        span. The cache keeps a snapshot at each length in `snapshots` that it can still reach, and
        frees all others."""

    @abstractmethod
    def reachable(self, length: int) -> int:
        """What `keep(length)` would return."""

    @abstractmethod
    def keep(self, length: int, slots: Sequence[int] = ()) -> int:
        """As `Cache.keep`, but returns how many of the first `length` slots it could keep. If that
        falls short, `slots` are dropped too, and the caller prefills the rest again."""

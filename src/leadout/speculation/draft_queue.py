"""Lets a GPU run a step's drafter passes and the target's pass with one wait, at the end.

The drafter's choices stay on the GPU, as pending tokens. The planner grows the tree from their
ranks alone, and the host learns their ids together with the target's tokens.
"""

from collections.abc import Callable

from leadout.cache.cached_tokens import CachedTokens
from leadout.kernels import PendingTokens
from leadout.kernels._drafting import CallTimer


class DraftQueue:
    """Serves one step."""

    def __init__(self, pending: PendingTokens, clock: Callable[[], float]) -> None:
        self.pending, self._clock = pending, clock
        self.caches: set[CachedTokens] = set()  # those that may hold pending tokens
        self.finished_at: float | None = None  # when the GPU had done the drafters' passes
        self._timers: list[CallTimer | None] = []

    @property
    def is_used(self) -> bool:
        return self.finished_at is not None

    def begin_call(self) -> None:
        if self.finished_at is None:
            self.finished_at = self._clock()
            self.pending.mark()

    def end_call(self, timer: CallTimer | None) -> None:
        self.pending.mark()
        self._timers.append(timer)

    def fetch(self) -> Callable[[], list[int]]:
        """Call this before the step's wait, and the function after it. That returns the ids."""
        result = self.pending.fetch()

        def resolve() -> list[int]:
            ids, seconds = result()
            for cache in self.caches:
                cache.resolve(self.pending.first, ids)
            for timer, own in zip(self._timers, seconds, strict=True):
                if timer:
                    timer.observe(own)
            self.finished_at = (self.finished_at or 0) + sum(seconds)
            return ids

        return resolve

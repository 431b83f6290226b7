"""All that the target and the drafters have cached for one sequence."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, Self

from leadout.cache.cached_tokens import CachedTokens
from leadout.cache.protocol import BoundedCache
from leadout.cache.snapshots import Boundaries


class DrafterCache(ABC):
    """A drafter's state that, like CachedTokens, follows whatever text it is shown. So it can be
    handed on with a reused prefix."""

    @abstractmethod
    def fork(self) -> Self | None:
        """An independent copy, if one can be made."""


@dataclass
class Misses:
    """Why a sequence prefilled tokens that had been read before."""

    reread: dict[str, int] = field(default_factory=dict)  # the tokens, by cause
    differs_at: int | None = None  # where its prompt leaves an earlier text that goes on

    def add(self, cause: str, tokens: int) -> None:
        # The dict is replaced, since another thread may be logging it.
        self.reread = {**self.reread, cause: self.reread.get(cause, 0) + tokens}


@dataclass
class SequenceCaches:
    source: tuple[int, ...]  # an encoder-decoder's prompt; otherwise empty
    salt: str | None = None  # only sequences with the same one share their prefixes
    target: CachedTokens | None = None  # None until the sequence is first scheduled
    drafter_states: dict[int, dict[str, Any]] = field(default_factory=dict)
    follows_user: bool = True  # whether the prompt's last message is the user's, and not a tool's
    boundaries: Boundaries | None = None  # None unless the target's cache needs snapshots
    snapshots: list[int] = field(default_factory=list)  # the target's, the most useful first
    misses: Misses = field(default_factory=Misses)
    ready_at: float | None = None  # the `perf_counter` when the prefill could first begin

    @property
    def bounded(self) -> BoundedCache | None:
        """The target's own cache, if it is one that can take snapshots."""
        cache = self.target.contents[1] if self.target else None
        return cache if isinstance(cache, BoundedCache) else None

    def drafter_state(self, drafter: int) -> dict[str, Any]:
        return self.drafter_states.setdefault(drafter, {})

    def emptied(self) -> "SequenceCaches":
        return replace(self, target=None, drafter_states={}, snapshots=[])

    def handed_on(self) -> "SequenceCaches":
        """The same caches, for another sequence. A drafter's state that is not a cache may hold
        the first sequence's text, so it is left out."""
        states = {
            drafter: state
            for drafter, state in self.drafter_states.items()
            if all(isinstance(value, CachedTokens | DrafterCache) for value in state.values())
        }
        return SequenceCaches(self.source, self.salt, self.target, states)

    def fork(self) -> "SequenceCaches | None":
        """An independent copy, if the target's cache can make one."""
        if not (self.target and (target := self.target.fork())):
            return None
        forks = {
            drafter: {name: cache.fork() for name, cache in state.items()}
            for drafter, state in self.handed_on().drafter_states.items()
        }
        states = {drafter: state for drafter, state in forks.items() if None not in state.values()}
        return SequenceCaches(self.source, self.salt, target, states)

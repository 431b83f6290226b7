"""All that the target and the drafters have cached for one sequence."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Self

from leadout.cache.cached_tokens import CachedTokens


class DrafterCache(ABC):
    """A drafter's state that, like CachedTokens, follows whatever text it is shown. So it can be
    handed on with a reused prefix."""

    @abstractmethod
    def fork(self) -> Self | None:
        """An independent copy, if one can be made."""


@dataclass
class SequenceCaches:
    source: tuple[int, ...]  # an encoder-decoder's prompt; otherwise empty
    snapshots: list[int] = field(default_factory=list)  # see `CachedTokens.snapshots`
    target: CachedTokens | None = None  # None until the sequence is first scheduled
    drafter_states: dict[int, dict[str, Any]] = field(default_factory=dict)
    salt: str | None = None  # only sequences with the same one share their prefixes

    def drafter_state(self, drafter: int) -> dict[str, Any]:
        return self.drafter_states.setdefault(drafter, {})

    def emptied(self) -> "SequenceCaches":
        return SequenceCaches(self.source, self.snapshots, salt=self.salt)

    def handed_on(self) -> "SequenceCaches":
        """The same caches, for another sequence. Whatever else a drafter has noted about a text
        stays with that text."""
        states = {
            drafter: state
            for drafter, state in self.drafter_states.items()
            if all(isinstance(value, CachedTokens | DrafterCache) for value in state.values())
        }
        return SequenceCaches(self.source, [], self.target, states, self.salt)

    def fork(self) -> "SequenceCaches | None":
        """An independent copy, if the target's cache can make one."""
        if not (self.target and (target := self.target.fork())):
            return None
        forks = {
            drafter: {name: cache.fork() for name, cache in state.items()}
            for drafter, state in self.handed_on().drafter_states.items()
        }
        states = {drafter: state for drafter, state in forks.items() if None not in state.values()}
        return SequenceCaches(self.source, [], target, states, self.salt)

"""Chooses where a cache keeps snapshots.

A recurrent state or a sliding window can go back only to a snapshot. So one is kept wherever a
later prompt is likely to diverge from this text, and others at intervals that grow with the
distance from its end. A position is the number of tokens before it.
"""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from leadout.cache.tokens import Tokens

INTERVAL = 128  # between the snapshots that are closest to the end
# A template's opening of the answer is about this long, and the next turn often words it otherwise.
OPENING_TOKENS = 8


@dataclass(frozen=True)
class Boundaries:
    """The positions in a prompt where later prompts are likely to diverge. 0 stands for none."""

    first_message: int = 0  # its end, which other conversations with this system prompt share
    last_message: int = 0  # its end, since templates reword the answer that follows
    # The last user message. Templates drop the thoughts after it when the user speaks again.
    user_start: int = 0
    user_end: int = 0
    divergences: tuple[int, ...] = ()  # where earlier prompts have already diverged

    @staticmethod
    def of(prompt: Tokens, end_tokens: Collection[int]) -> "Boundaries":
        """Those of a prompt whose last message is the user's."""
        ends = (np.flatnonzero(np.isin(prompt.array()[:-1], [*end_tokens])) + 1).tolist()
        if not ends or ends[-1] < len(prompt) - 4 * OPENING_TOKENS:
            ends.append(len(prompt) - OPENING_TOKENS)
        ends = [0, *(end for end in ends if end > OPENING_TOKENS)]
        if len(ends) == 1:
            return Boundaries()
        return Boundaries(ends[1], ends[-1], user_start=ends[-2], user_end=ends[-1])

    def essential(self) -> list[int]:
        """The positions that are worth keeping on disk too, the most useful first."""
        named = self.last_message, self.user_end, self.first_message, *reversed(self.divergences)
        # A long message often differs only near its end, in a question or in the time of day.
        return [*named, *behind(self.user_end)[1:2], *behind(self.first_message)[1:2]]

    def wanted(self, length: int) -> list[int]:
        """All the positions for a text that has grown to `length`, the most useful first."""
        recent, first = behind(length), behind(self.first_message)
        further = self.user_start, *behind(self.user_end)[2:3], *first[2:3]
        return [*self.essential(), *recent[:2], *further, *recent[2:], *first[3:5]]


def behind(end: int) -> list[int]:
    """Positions before `end`: one within INTERVAL tokens, one within twice as many, one within four
    times as many, and so on. They lie on a fixed grid, so when the text grows, each position in
    the new list is either in the old one or after the old end."""
    positions, interval = [end - end % INTERVAL], INTERVAL
    while 2 * interval <= end:
        positions.append(end - end % interval - interval)
        interval *= 2
    return positions


def affordable(
    positions: Iterable[int], nbytes: Callable[[Sequence[int]], int], budget: float
) -> list[int]:
    """The distinct positions whose snapshots fit in `budget` bytes. Earlier items take priority."""
    chosen: list[int] = []
    for position in dict.fromkeys(positions):
        if position > 0 and nbytes([*chosen, position]) <= budget:
            chosen.append(position)
    return chosen

"""Compares the tokens that were written with the chances that they had."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from leadout.kernels import Floats, top

WATCHED = 8  # of the likeliest tokens at each place; a bias in the rest takes from these


@dataclass
class Count:
    places: int = 0
    expected: float = 0.0
    observed: int = 0

    def add(self, places: int, chance: float, hit: bool) -> None:
        self.places += places
        self.expected += places * chance
        self.observed += places * hit

    def chance(self) -> float:
        """Chernoff's bound on a count this far from the expected one, to either side."""
        hits = self.observed, self.expected
        misses = self.places - self.observed, self.places - self.expected
        return 2 * math.exp(-sum(_surprise(*counts) for counts in (hits, misses)))


class Tally:
    """Counts each token after each beginning of an answer, which fixes the distribution of whole
    answers. Most beginnings are rare, so it also pools places, by the token before and by rank."""

    def __init__(self) -> None:
        self._counts: defaultdict[tuple[str, str], Count] = defaultdict(Count)

    def add(self, before: Sequence[int], token: int, probs: Floats, times: int) -> None:
        likeliest = zip(*top(probs, WATCHED), strict=True)
        for rank, (candidate, chance) in enumerate(likeliest, 1):
            if chance > 0:
                for event in (
                    ("rank", f"the target's choice number {rank}"),
                    ("pair", f"token {candidate} after {list(before[-1:])}"),
                    ("answer", f"token {candidate} in answers that begin {list(before)}"),
                ):
                    self._counts[event].add(times, chance, token == candidate)
        if probs[token] == 0:
            self._counts["rank", f"token {token}, where it has no chance,"].add(times, 0, True)

    def least_likely(self) -> tuple[float, str]:
        """The count that fits worst, in words, after the chance that any fits so badly by luck."""
        sizes = Counter(kind for kind, _ in self._counts)
        chance, (kind, event) = min(
            (count.chance() * sizes[key[0]] * len(sizes), key)
            for key, count in self._counts.items()
        )
        count = self._counts[kind, event]
        words = f"{event} came {count.observed} times where {count.expected:.0f} were due"
        return min(1.0, chance), words


def _surprise(observed: int, expected: float) -> float:
    if observed == 0:
        return 0.0
    return observed * math.log(observed / expected) if expected > 0 else math.inf

"""Compares how often tokens were sampled with their probabilities."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from leadout.kernels import Floats, top

# The likeliest tokens to count at each position. A bias in the others shows in these too.
WATCHED = 8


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
        """The two-sided Chernoff bound on a count this far from its expectation."""
        hits = self.observed, self.expected
        misses = self.places - self.observed, self.places - self.expected
        return 2 * math.exp(-sum(_surprise(*counts) for counts in (hits, misses)))


class Tally:
    """Counts each token after each prefix of an answer, which determines the distribution of whole
    answers. Most prefixes are rare, so counts are also pooled by previous token and by rank."""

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
        """The p-value of the worst count, with Bonferroni's correction, and that count in words."""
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

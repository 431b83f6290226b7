"""Turns what drafters claim into the probability that a draft is accepted."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

Votes = Mapping[int, Mapping[int, float]]  # by drafter, its confidence in each token it named
Pattern = tuple[tuple[int, bool], ...]  # which drafters proposed anything, and whether this token

AGREEMENT = 1.0  # log-odds for a second drafter's naming the same token
DISSENT = 0.6  # weight of the confidence that a drafter put elsewhere
DRIFT = 0.0005


@dataclass(slots=True)
class _Curve:
    """rate = sigmoid(slope * claim + shift), by online Bayesian logistic regression."""

    slope: float = 1.0
    shift: float = 0.0
    slope_variance: float = 0.1
    shift_variance: float = 0.5
    covariance: float = 0.0

    def rate(self, claim: float) -> float:
        return 1 / (1 + math.exp(-min(max(self.slope * claim + self.shift, -12), 6)))

    def learn(self, claim: float, right: bool) -> None:
        rate = self.rate(claim)
        weight = max(rate * (1 - rate), 0.02)
        for_slope = self.slope_variance * claim + self.covariance
        for_shift = self.covariance * claim + self.shift_variance
        damping = 1 / (1 + weight * (for_slope * claim + for_shift))
        self.slope = max(0.0, self.slope + for_slope * damping * (right - rate))
        self.shift += for_shift * damping * (right - rate)
        self.slope_variance += DRIFT / 10 - weight * damping * for_slope**2
        self.shift_variance += DRIFT - weight * damping * for_shift**2
        self.covariance -= weight * damping * for_slope * for_shift


class Calibration:
    def __init__(self) -> None:
        self._curves: dict[Pattern, _Curve] = {}

    def for_new_sequence(self) -> "Calibration":
        """A copy that starts from what is known, but is quick to change its mind."""
        copy = Calibration()
        for pattern, curve in self._curves.copy().items():  # a step may be adding one
            copy._curves[pattern] = replace(curve, shift_variance=curve.shift_variance + 0.05)
        return copy

    def acceptance_rate(self, votes: Votes, token: int) -> float:
        curve, claim = self._read(votes, token)
        return curve.rate(claim)

    def learn(self, votes: Votes, chosen: int) -> None:
        for token in {token for named in votes.values() for token in named}:
            curve, claim = self._read(votes, token)
            curve.learn(claim, token == chosen)

    def _read(self, votes: Votes, token: int) -> tuple[_Curve, float]:
        pattern, claim = [], -AGREEMENT
        for drafter, named in sorted(votes.items()):
            if token in named:
                confidence = min(max(named[token], 0.002), 0.998)
                claim += math.log(confidence / (1 - confidence)) + AGREEMENT
            elif named:
                claim += DISSENT * math.log(max(1 - sum(named.values()), 0.02))
            else:
                continue
            pattern.append((drafter, token in named))
        key = tuple(pattern)
        if key not in self._curves:
            self._curves[key] = _Curve()
        return self._curves[key], claim

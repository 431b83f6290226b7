"""What is saved of an experiment, and the figures that follow from it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np

from leadout.atomic import atomic_write
from leadout.errors import LeadoutError

PLAIN, DEFAULTS = "plain", "defaults"
RESAMPLES = 2000


class Run(TypedDict):
    tokens: int  # after the first, which the prefill gives
    seconds: float
    text: str


class Sample(TypedDict):
    overlaps: dict[str, list[float]]  # by draft, Σ min(p, q) at each position
    runs: dict[str, Run]  # by variant
    scores: dict[str, float]  # by variant, ROUGE-2 or whether the tests pass


class CaseResult(TypedDict):
    max_tokens: int
    row_costs: list[float]  # seconds for a pass of 1, 2, ... rows
    c: dict[str, float]
    gamma: dict[str, int]
    samples: list[Sample]


class Result(TypedDict):
    target: str
    machine: str
    cases: dict[str, CaseResult]


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% bootstrap interval over prompts."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} ({self.low:{spec}}–{self.high:{spec}})"


def variant(draft: str, gamma: int) -> str:
    return f"{draft}, γ={gamma}"


def save(result: Result, path: Path) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(result, indent=1).encode())


def load(path: Path) -> Result:
    try:
        result: Result = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LeadoutError(f"cannot read {path} ({error}); rerun that experiment") from None
    return result


def alpha(samples: Sequence[Sample], draft: str) -> Estimate:
    return _ratio([(sum(s["overlaps"][draft]), len(s["overlaps"][draft])) for s in samples])


def score(samples: Sequence[Sample], name: str) -> Estimate:
    return _ratio([(sample["scores"][name], 1) for sample in samples])


def speedup(samples: Sequence[Sample], name: str) -> Estimate:
    """By time per token, since under sampling the two sides write different texts."""
    pairs = [(sample["runs"][PLAIN], sample["runs"][name]) for sample in samples]
    return _ratio([(a["seconds"], a["tokens"], b["tokens"], b["seconds"]) for a, b in pairs])


def _ratio(rows: Sequence[Sequence[float]]) -> Estimate:
    """The columns' totals a, b, c, d, ... as (a / b)(c / d)..., with a row for each prompt."""
    table = np.array(rows, np.float64)
    picks = np.random.default_rng(0).integers(len(table), size=(RESAMPLES, len(table)))
    totals = np.vstack([table.sum(axis=0), table[picks].sum(axis=1)])
    with np.errstate(divide="ignore", invalid="ignore"):  # an answer may end at its first token
        ratios = (totals[:, ::2] / totals[:, 1::2]).prod(axis=1)
    low, high = np.nanpercentile(ratios[1:], [2.5, 97.5])
    return Estimate(float(ratios[0]), float(low), float(high))

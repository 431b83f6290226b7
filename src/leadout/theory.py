"""What speculation should give: the formulas of Leviathan, Kalman and Matias (arXiv 2211.17192).

`alpha` is the chance that a draft token is accepted, taken as independent between positions, and
`gamma` is the draft length.

`row_costs` is the measured cost of a target pass, in any unit: a mapping from rows to cost, or a
sequence whose item i is the cost of i + 1 rows. It is divided by the cost of one row and is linear
between measurements. Past the last one it follows the last segment, or stays level if that falls.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from numbers import Integral, Real

from leadout.errors import LeadoutError

__all__ = ["best_draft_length", "expected_tokens", "operations", "speedup"]

_RowCosts = Mapping[int, float] | Sequence[float]


def expected_tokens(alpha: float, gamma: int) -> float:
    """Tokens per target pass: (1 − α^(γ+1)) / (1 − α)."""
    if not (_is_number(alpha) and 0 <= alpha <= 1):
        raise LeadoutError(f"alpha is a chance and must lie between 0 and 1, not {alpha!r}")
    _check_length("gamma", gamma)
    if alpha == 1:
        return float(gamma + 1)
    return (1 - float(alpha) ** (gamma + 1)) / (1 - float(alpha))


def speedup(alpha: float, gamma: int, c: float = 0, *, row_costs: _RowCosts | None = None) -> float:
    """Plain decoding time over speculative decoding time.

    `c` is the time of a draft step over that of a one-row target pass. Without `row_costs`,
    γ + 1 rows take as long as one.
    """
    tokens = expected_tokens(alpha, gamma)
    _check_ratio("c", c)
    target_cost = 1 if row_costs is None else _relative_cost(row_costs, gamma + 1)
    return tokens / (gamma * c + target_cost)


def operations(
    alpha: float, gamma: int, c_hat: float = 0, *, row_costs: _RowCosts | None = None
) -> float:
    """Work per token, as a multiple of plain decoding's.

    `c_hat` (ĉ) is the draft's work per token over the target's. Without `row_costs`, γ + 1 rows
    are γ + 1 times the work of one.
    """
    tokens = expected_tokens(alpha, gamma)
    _check_ratio("c_hat", c_hat)
    target_cost = gamma + 1 if row_costs is None else _relative_cost(row_costs, gamma + 1)
    return (gamma * c_hat + target_cost) / tokens


def best_draft_length(
    alpha: float, c: float, *, row_costs: _RowCosts | None = None, max_length: int = 64
) -> int:
    """The shortest γ up to `max_length` with the highest speed-up; 0 when no draft pays."""
    _check_length("max_length", max_length)
    speedups = [speedup(alpha, gamma, c, row_costs=row_costs) for gamma in range(max_length + 1)]
    # At α = c a draft of one ties with none, and rounding must not break that tie.
    good_enough = max(speedups) * (1 - 1e-12)
    return next(gamma for gamma, value in enumerate(speedups) if value >= good_enough)


def _relative_cost(row_costs: _RowCosts, rows: int) -> float:
    """v(rows): the cost of a pass over `rows` rows, over the cost of one row."""
    costs = dict(row_costs if isinstance(row_costs, Mapping) else enumerate(row_costs, 1))
    for count, cost in costs.items():
        if not (_is_number(count) and count >= 1 and _is_number(cost) and cost > 0):
            raise LeadoutError(
                f"row_costs needs positive costs for 1 row or more, not {cost!r} for {count!r} rows"
            )
    if 1 not in costs or len(costs) < 2:
        raise LeadoutError("row_costs needs the cost of 1 row and of at least one larger pass")
    for low, high in pairwise(sorted(costs)):
        slope = (costs[high] - costs[low]) / (high - low)
        if rows <= high:
            return (costs[low] + slope * (rows - low)) / costs[1]
    # A falling last segment is noise: following it would make long drafts free.
    return (costs[high] + max(slope, 0) * (rows - high)) / costs[1]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _check_length(name: str, value: object) -> None:
    if not isinstance(value, Integral) or value < 0:
        raise LeadoutError(f"{name} must be a whole number, 0 or more, not {value!r}")


def _check_ratio(name: str, value: float) -> None:
    if not (_is_number(value) and value >= 0):
        raise LeadoutError(f"{name} must be a finite number, 0 or more, not {value!r}")

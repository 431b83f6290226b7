import math

import numpy as np
import pytest

from leadout import theory
from leadout.errors import LeadoutError
from leadout.theory import best_draft_length, expected_tokens, operations, speedup

# Table 1 of Leviathan et al.: alpha, gamma, operations, speed.
TABLE_1 = [
    (0.6, 2, 1.53, 1.96),
    (0.7, 3, 1.58, 2.53),
    (0.8, 2, 1.23, 2.44),
    (0.8, 5, 1.63, 3.69),
    (0.9, 2, 1.11, 2.71),
    (0.9, 10, 1.60, 6.86),
]


@pytest.mark.parametrize(("alpha", "gamma", "work", "speed"), TABLE_1)
def test_table_1(alpha, gamma, work, speed):
    assert round(operations(alpha, gamma), 2) == work
    assert round(speedup(alpha, gamma), 2) == speed
    assert round(expected_tokens(alpha, gamma), 2) == speed


def test_only_the_four_formulas_are_public():
    assert theory.__all__ == ["best_draft_length", "expected_tokens", "operations", "speedup"]


def test_the_drafts_cost_counts():
    assert round(speedup(0.75, 7, c=0.02), 1) == 3.2  # the paper's T5-small, English to German
    assert operations(0.5, 1, c_hat=0.25) == pytest.approx(2.25 / 1.5)


def test_drafts_that_are_always_or_never_accepted():
    assert (expected_tokens(0, 4), expected_tokens(1, 4), expected_tokens(0, 0)) == (1, 5, 1)
    assert (operations(0, 4), operations(1, 4)) == (5, 1)
    assert best_draft_length(0, 0) == 0
    assert best_draft_length(1, 0.1) == 64
    assert best_draft_length(1, 0.1, max_length=5) == 5


def test_drafting_pays_exactly_when_alpha_exceeds_c():
    for alpha in np.linspace(0, 1, 21):
        for c in np.linspace(0, 1, 21):
            assert (best_draft_length(alpha, c) > 0) == (alpha > c)


def test_the_best_length_is_the_peak():
    assert best_draft_length(0.8, 0.05) == 8
    assert speedup(0.8, 7, 0.05) < speedup(0.8, 8, 0.05) > speedup(0.8, 9, 0.05)


@pytest.mark.parametrize(("rows", "cost"), [(1, 1), (3, 1), (4, 1), (6, 1.25), (8, 1.5), (12, 2)])
def test_row_costs_are_normalised_interpolated_and_extrapolated(rows, cost):
    measured = {8: 120, 1: 80, 4: 80}
    assert speedup(1, rows - 1, row_costs=measured) == pytest.approx(rows / cost)
    assert operations(1, rows - 1, row_costs=measured) == pytest.approx(cost / rows)


@pytest.mark.parametrize("container", [list, np.array])
def test_a_sequence_of_costs_starts_at_one_row(container):
    assert speedup(1, 2, row_costs=container([2.0, 3.0, 4.0])) == pytest.approx(1.5)


def test_a_falling_cost_is_not_extrapolated():
    assert speedup(1, 9, row_costs=[10, 8]) == pytest.approx(10 / 0.8)


def test_row_costs_move_the_best_length():
    assert best_draft_length(0.9, 0, row_costs=[1, 1, 1, 1, 2]) == 3
    assert best_draft_length(0.9, 0, row_costs=[1, 2]) == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"alpha": 1.1}, "alpha"),
        ({"alpha": math.nan}, "alpha"),
        ({"alpha": "0.5"}, "alpha"),
        ({"gamma": -1}, "gamma"),
        ({"gamma": 1.5}, "gamma"),
        ({"c": -1}, "c must"),
        ({"row_costs": []}, "1 row"),
        ({"row_costs": [1]}, "larger pass"),
        ({"row_costs": {2: 1, 4: 2}}, "1 row"),
        ({"row_costs": [0, 1]}, "positive"),
    ],
)
def test_impossible_arguments_are_refused_by_name(change, cause):
    with pytest.raises(LeadoutError, match=cause):
        speedup(**{"alpha": 0.5, "gamma": 2, **change})

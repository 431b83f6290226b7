import numpy as np
import pytest

from leadout.kernels._drafting import MAX_ROWS, RowCosts


def flat_then_steep(rows):
    return max(0.1, 0.012 * rows)


def trained(curve, passes=300, seed=0):
    random, costs = np.random.default_rng(seed), RowCosts()
    for rows in random.integers(1, 25, passes):
        costs.observe(int(rows), curve(rows) * random.lognormal(0, 0.05))
    return costs


@pytest.mark.parametrize("curve", [flat_then_steep, lambda rows: 0.01 + 0.01 * rows])
def test_the_curve_is_learnt_from_noisy_timings(curve):
    costs = trained(curve)
    for rows in (1, 4, 8, 16, 24):
        assert costs(rows) == pytest.approx(curve(rows), rel=0.12)


def test_a_slow_spell_moves_the_level_and_leaves_the_shape():
    costs = trained(flat_then_steep)
    shape = costs(16) / costs(1)
    for _ in range(40):
        costs.observe(8, 2 * flat_then_steep(8))
    assert costs(1) == pytest.approx(0.2, rel=0.15)
    assert costs(16) / costs(1) == pytest.approx(shape, rel=0.15)


def test_one_stall_hardly_counts():
    costs = trained(flat_then_steep)
    before = costs(4)
    costs.observe(4, 30.0)
    assert costs(4) == pytest.approx(before, rel=0.1)


def test_a_stall_in_the_first_timing_is_forgotten_at_the_second():
    costs = RowCosts()
    costs.observe(1, 5.0)
    costs.observe(1, 0.1)
    assert costs(1) == pytest.approx(0.1, rel=0.01)


def test_more_rows_never_cost_less():
    costs = trained(lambda rows: 1 / rows)
    seconds = [costs(rows) for rows in range(1, 2 * MAX_ROWS)]
    assert seconds == sorted(seconds)

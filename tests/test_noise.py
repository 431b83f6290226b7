import numpy as np
import pytest
from scipy.stats import kstest

from leadout import LeadoutError
from leadout.rules import Noise

FLAT = np.ones(10_000)


def test_a_choice_depends_on_its_position_and_not_on_the_step_or_earlier_draws():
    noise = Noise(7, position=2)
    noise.draw(FLAT)
    assert noise.choose(FLAT, 3) == Noise(7, position=5).choose(FLAT)
    others = Noise(7, 5), Noise(7, 6), Noise(-7, 5), Noise(7, 5, choice=1)
    assert len({other.choose(FLAT) for other in others}) == len(others)


def test_fresh_numbers_are_uniform_and_never_shared_between_steps_or_seeds():
    noises = [Noise(seed, position) for seed in range(20) for position in range(20)]
    numbers = [noise.uniform() for noise in noises for _ in range(20)]
    assert len(set(numbers)) == len(numbers)
    assert kstest(numbers, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("probs", [[], [0, 0], [[1, 0]], [np.nan]])
def test_nothing_is_drawn_from_a_row_without_a_chance(probs):
    with pytest.raises(LeadoutError, match="one row"):
        Noise(0).draw(probs)


def test_a_seed_is_a_whole_number():
    with pytest.raises(LeadoutError, match="whole numbers"):
        Noise(0.5)

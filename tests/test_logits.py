import numpy as np
import pytest

from leadout.kernels import distribution
from leadout.logits import GREEDY, HostLogits, Ranking, Truncation
from leadout.noise import Noise

CUTS = Truncation(0.8, 20, 0.9, 0.01)


def test_a_rows_best_token_is_the_one_that_the_noise_chooses():
    values = np.random.default_rng(0).normal(size=(8, 50)).astype(np.float32)
    noise, rows, depths = Noise(3, 0, 1).at(11), [7, 2, 5, 0], [0, 1, 1, 2]
    rankings = [Ranking(rows, count, CUTS, noise.keys(depths)) for count in (1, 4)]
    chosen, contenders = HostLogits(values).rank(rankings)
    for place, (row, depth) in enumerate(zip(rows, depths, strict=True)):
        expected = Noise(3, 11 + depth, 1).choose(distribution(values[row], *CUTS))
        assert chosen[place][0] == contenders[place][0][:1] == [expected]


def test_without_a_temperature_tokens_go_by_logit_and_then_by_id():
    logits = HostLogits(np.float32([[1, 3, 2, 3]]))
    one, three = logits.rank([Ranking([0], 1), Ranking([0], 3)])
    assert (one[0], three[0]) == (([1], [3]), ([1, 3, 2], [3, 3, 2]))


@pytest.mark.parametrize("cuts", [GREEDY, CUTS])
@pytest.mark.parametrize("row", [[1, np.nan], [1, np.inf], [-np.inf, -np.inf]])
def test_a_row_without_a_finite_largest_logit_has_no_choice(row, cuts):
    (chosen,) = HostLogits(np.float32([row])).rank([Ranking([0], 1, cuts, [5])])
    assert chosen[0] == ([], [])

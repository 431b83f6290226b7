import numpy as np
import pytest

from leadout.kernels import Activation, Experts, Linear, open_cpu
from tests.support.one_step import pack, run


def mix(logits, per_row, **options):
    """Expert e turns a row of ones into unit vector e, so the result shows each expert's weight."""
    cpu, (rows, count) = open_cpu(2), np.shape(logits)
    mean = Linear(pack(cpu, np.full((1, count), 1 / count)))
    layers = [(mean, mean, Linear(pack(cpu, np.eye(count)[:, [e]]))) for e in range(count)]

    def step(graph, x):
        given = graph.embed(pack(cpu, np.nan_to_num(logits, nan=0, posinf=3e38, neginf=-3e38)))
        routed = given if np.isfinite(logits).all() else graph.scale(given, np.inf)
        return graph.mix_experts(x, routed, Experts(layers, per_row, Activation.RELU, **options))

    return run(cpu, np.ones((rows, count)), step)


def test_a_tie_goes_to_the_lower_expert():
    expected = [[0.5, 0.5, 0, 0], [0.12, 0.88, 0, 0], [0, 0, 0.5, 0.5]]
    result = mix([[1, 1, 1, 1], [0, 2, 0, 0], [0, 0, 5, 5]], 2)
    np.testing.assert_allclose(result, expected, atol=0.002)


def test_weights_may_be_shares_of_all_the_experts_and_scaled():
    result = mix([[0, 0, 0, 0]], 2, normalized=False, scales=[1, 3, 5, 7])
    assert result.tolist() == [[0.25, 0.75, 0, 0]]


def test_a_router_that_gives_no_numbers_still_chooses_real_experts():
    result = mix([[np.nan, 1, np.nan, -1], [np.inf, np.inf, -np.inf, np.nan]], 3)
    assert (result[:, 3] == 0).all()  # no logit there compares as larger than an earlier one


@pytest.mark.parametrize("per_row", [0, 5])
def test_a_row_must_choose_some_of_the_experts(per_row):
    with pytest.raises(ValueError, match="some of the experts"):
        mix([[0, 0, 0, 0]], per_row)

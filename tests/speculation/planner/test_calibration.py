import numpy as np
import pytest

from leadout.speculation.planner.calibration import Calibration


def taught(truth, labels=1500):
    random, calibration = np.random.default_rng(0), Calibration()
    for claim in random.uniform(0.05, 0.95, labels):
        calibration.learn({0: {7: claim}}, 7 if random.random() < truth(claim) else 8)
    return calibration


@pytest.mark.parametrize("truth", [lambda c: c, lambda c: c**2, lambda c: 0.3, lambda c: 0.0])
def test_claims_become_the_rate_at_which_they_held(truth):
    calibration = taught(truth)
    for claim in (0.2, 0.5, 0.8):
        assert calibration.acceptance_rate({0: {7: claim}}, 7) == pytest.approx(
            truth(claim), abs=0.12
        )


def test_a_second_drafter_raises_the_rate_by_agreeing_and_lowers_it_by_not():
    calibration = Calibration()
    alone = calibration.acceptance_rate({0: {7: 0.5}}, 7)
    assert calibration.acceptance_rate({0: {7: 0.5}, 1: {7: 0.5}}, 7) > alone
    assert calibration.acceptance_rate({0: {7: 0.5}, 1: {9: 0.9}}, 7) < alone
    assert calibration.acceptance_rate({0: {7: 0.5}, 1: {}}, 7) == alone


def test_a_sequence_learns_apart_from_the_one_that_it_started_from():
    first = taught(lambda claim: claim)
    before = first.acceptance_rate({0: {7: 0.8}}, 7)
    second = first.for_new_sequence()
    for _ in range(30):
        second.learn({0: {7: 0.8}}, 8)
    assert second.acceptance_rate({0: {7: 0.8}}, 7) < before - 0.2
    assert first.acceptance_rate({0: {7: 0.8}}, 7) == before

import numpy as np
import pytest

from leadout.cache.tokens import Tokens
from leadout.kernels._drafting import DrafterRecord, Nodes, Planner, RowCosts


def voted(*votes):
    """A tree in which each drafter has proposed these tokens, with these confidences."""
    tree = Nodes(Tokens.of([1]), (), 10)
    for drafter, named in enumerate(votes):
        tree.attach(0, drafter, [*named], [*named.values()], [-1] * len(named), 1, False)
    return tree


def untaught():
    return Planner(RowCosts(), [DrafterRecord(1)] * 2, 64)


def taught(truth, labels=1500):
    random, planner = np.random.default_rng(0), untaught()
    for claim in random.uniform(0.05, 0.95, labels):
        planner.end_step(voted({7: claim}), [0], [7 if random.random() < truth(claim) else 8], 1)
    return planner


def rate_of_7(planner, *votes):
    planner.chain_length(tree := voted(*votes))
    return tree.acceptance(tree.find([7]))


@pytest.mark.parametrize("truth", [lambda c: c, lambda c: c**2, lambda c: 0.3, lambda c: 0.0])
def test_claims_become_the_rate_at_which_they_held(truth):
    planner = taught(truth)
    for claim in (0.2, 0.5, 0.8):
        assert rate_of_7(planner, {7: claim}) == pytest.approx(truth(claim), abs=0.12)


def test_a_second_drafter_raises_the_rate_by_agreeing_and_lowers_it_by_not():
    planner = untaught()
    alone = rate_of_7(planner, {7: 0.5})
    assert rate_of_7(planner, {7: 0.5}, {7: 0.5}) > alone
    assert rate_of_7(planner, {7: 0.5}, {9: 0.9}) < alone
    assert rate_of_7(planner, {7: 0.5}, {}) == alone


def test_a_sequence_learns_apart_from_the_one_that_it_started_from():
    first = taught(lambda claim: claim)
    before, second = rate_of_7(first, {7: 0.8}), first.for_new_sequence(1, 2)
    for _ in range(30):
        second.end_step(voted({7: 0.8}), [0], [8], 1)
    assert rate_of_7(second, {7: 0.8}) < before - 0.2
    assert rate_of_7(first, {7: 0.8}) == before

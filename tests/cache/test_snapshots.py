from leadout.cache.snapshots import INTERVAL, Boundaries, affordable, behind
from leadout.cache.tokens import Tokens


def test_going_back_costs_in_proportion_to_the_distance():
    for end in range(1000, 40000, 997):
        positions = [*behind(end), 0]
        assert len(positions) <= 10
        for target in range(0, end, 61):
            cost = target - max(at for at in positions if at <= target)
            assert cost <= max(INTERVAL, 3 * (end - target))


def test_a_growing_text_never_wants_a_snapshot_that_it_has_freed():
    for end in range(1, 9000, 7):
        for growth in 1, 130, 700:
            assert all(at in behind(end) or at > end or not at for at in behind(end + growth))


def test_boundaries_follow_the_end_tokens():
    prompt = [*[5] * 99, 2, *[5] * 49, 2, *[5] * 29, 2, 7, 7]
    assert Boundaries.of(Tokens.of(prompt), {2}) == Boundaries(100, 180, 150, 180)
    assert Boundaries.of(Tokens.of([5] * 99), {2}) == Boundaries(91, 91, 0, 91)
    assert Boundaries.of(Tokens.of([5, 2, 5]), {2}) == Boundaries()


def test_the_most_useful_snapshots_get_the_memory():
    assert affordable([64, 0, 32, 64, 96, 128], lambda kept: 10 * len(kept), 35) == [64, 32, 96]

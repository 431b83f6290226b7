import pytest

from leadout import Chunk
from leadout.bench.runs import Pair, Run, alternate
from leadout.bench.summary import loops, mean_speedup, speedup


def run(tokens, seconds, first=1.0):
    return Run("", "length", 0, 1, [Chunk("", [0]), Chunk("", [*tokens])], [first, seconds])


def pair(plain, speculative):
    return Pair(run(range(10), plain), run(range(10), speculative))


def test_a_speedup_is_total_time_over_total_time():
    pairs = [pair(9, 3), pair(1, 1)]
    found = speedup(pairs)
    assert (found.low, found.value, found.high) == pytest.approx((1, 2.5, 3))
    assert speedup(pairs, end_to_end=True).value == pytest.approx(12 / 6)
    assert speedup(pairs[:1]).low is None


def test_categories_weigh_the_same_in_the_mean():
    assert mean_speedup([[pair(90, 30)] * 5, [pair(1, 1)]]).value == pytest.approx(2)


def test_a_shorter_answer_is_no_speedup():
    assert speedup([Pair(run(range(10), 10), run(range(5), 5))]).value == pytest.approx(1)


def test_an_answer_that_stops_early_differs_where_it_stops():
    assert Pair(run([4, 5, 6], 1), run([4, 5], 1)).first_difference == 3
    assert pair(1, 1).first_difference is None


def test_only_an_answer_that_ends_repeating_itself_loops():
    assert loops([*range(50), *[1, 2, 3] * 11])
    assert not loops([*[1, 2, 3] * 11, *range(50)])
    assert not loops([*range(40)] * 2)


def test_sides_swap_their_order_but_not_their_results():
    order = []
    sides = [lambda name=name: order.append(name) or name for name in "ab"]
    assert alternate(sides, 0) == alternate(sides, 1) == ["a", "b"]
    assert order == [*"abba"]

"""Truncation, ranking and draws, against plain NumPy."""

import itertools

import numpy as np
import pytest
import scipy

from leadout.kernels import distribution, gumbel_top, log_softmax, top, total, uniform


def random_logits(size):
    return np.random.default_rng(size).normal(0, 3, size).astype(np.float32)


def slow_distribution(logits, temperature, top_k, top_p, min_p):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    kept = scipy.special.softmax(logits[order].astype(float) / temperature)
    if top_p < 1:
        kept = kept[np.cumsum(kept) - kept < top_p]
    kept = kept[kept >= min_p * kept[0]]
    probs = np.zeros(len(logits))
    probs[order[: len(kept)]] = kept / kept.sum()
    return probs


@pytest.mark.parametrize("size", [1, 31, 33, 1000])
@pytest.mark.parametrize("ties", [False, True])
def test_cuts_match_numpy_and_ties_go_to_the_lower_id(cpu, size, ties):
    logits = np.round(random_logits(size)) if ties else random_logits(size)
    for cuts in itertools.product([0.7, 1, 5], [0, 1, 7, 5000], [1, 0.93, 0.31, 1e-9], [0, 0.1, 1]):
        expected = slow_distribution(logits, *cuts)
        np.testing.assert_allclose(distribution(logits, *cuts), expected, rtol=1e-5, err_msg=cuts)


def test_greedy_takes_the_first_of_equal_peaks(cpu):
    assert distribution(np.float32([1, 4, -np.inf, 4]), 0).tolist() == [0, 1, 0, 0]


def test_extreme_temperatures_leave_banned_tokens_banned(cpu):
    logits = np.float32([1, 4, -np.inf])
    assert distribution(logits, 1e-300).tolist() == [0, 1, 0]
    assert distribution(logits, 1e300).tolist() == [0.5, 0.5, 0]


@pytest.mark.parametrize("logits", [[], [-np.inf] * 40, [0, np.inf], [np.nan] + [0] * 40])
def test_logits_with_no_finite_peak_are_refused(cpu, logits):
    with pytest.raises(ValueError, match="finite"):
        distribution(np.float32(logits), 1)
    with pytest.raises(ValueError, match="finite"):
        log_softmax(np.float32(logits))


def test_log_softmax_and_total_match_double_precision(cpu):
    logits = random_logits(1001)
    exact = logits.astype(float)
    np.testing.assert_allclose(log_softmax(logits), scipy.special.log_softmax(exact), atol=3e-6)
    assert total(logits) == pytest.approx(exact.sum(), rel=1e-12)


@pytest.mark.parametrize("count", [0, 1, 5, 64, 2000])
def test_top_ranks_like_a_stable_sort(count):
    values = np.round(random_logits(1001))
    values[::7] = -np.inf
    order = [int(i) for i in np.argsort(-values, kind="stable") if i % 7][:count]
    assert top(values, count) == (order, values[order].tolist())


@pytest.mark.parametrize("count", [0, 1, 4])
def test_gumbel_draws_equal_a_reference_that_skips_nothing(count):
    weights = distribution(random_logits(333), 2, top_k=200)
    ids = np.flatnonzero(weights)
    for key in range(100):
        noise = -np.log(-np.log([uniform(key, int(i)) for i in ids]))
        scores = np.log(weights[ids].astype(float)) + noise
        best = np.argsort(-scores)[:count]
        drawn, drawn_scores = gumbel_top(weights, key, count)
        assert drawn == ids[best].tolist()
        np.testing.assert_allclose(drawn_scores, scores[best], atol=1e-12)


def test_draws_follow_their_weights():
    weights = np.float32([8, 4, 2, 1, 1])
    counts = np.bincount([gumbel_top(weights, key, 1)[0][0] for key in range(16000)])
    assert scipy.stats.chisquare(counts, weights * 1000).pvalue > 0.001

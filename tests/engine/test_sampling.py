from collections import Counter

import numpy as np
import pytest
from scipy.stats import chisquare

import leadout
from leadout import Draft, LeadoutError
from tests.support.rig import PROMPT, Rig, Scripted, assert_mixed, outcome

RULES = pytest.mark.parametrize("rule", ["coupled", "rejection", "block"])
CUTS = [{}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}, {"top_k": 9, "top_p": 0.8, "min_p": 0.1}]


def expected(entry, temperature, top_k=None, top_p=1.0, min_p=0.0):
    """The distribution that the settings make of a position's log-probabilities."""
    ids, logprobs = map(np.array, zip(*entry.top[:top_k], strict=True))
    probs = np.exp(logprobs / temperature)
    probs /= probs.sum()
    kept = (np.cumsum(probs) - probs < top_p) & (probs >= min_p * probs[0])
    return dict(zip(ids[kept].tolist(), probs[kept] / probs[kept].sum(), strict=True))


@RULES
@pytest.mark.parametrize("cuts", CUTS[1:])
@pytest.mark.parametrize("draft_length", [2, None])
def test_truncation_holds_at_every_position(rig, rule, cuts, draft_length):
    chosen = {"rule": rule, "draft_length": draft_length, "logprobs": 300, "seed": 0}
    out = rig.generate(PROMPT, max_tokens=80, temperature=1.3, **chosen, **cuts)
    assert all(entry.token_id in expected(entry, 1.3, **cuts) for entry in out.logprobs)
    assert any(entry.token_id != entry.top[0][0] for entry in out.logprobs)
    assert_mixed(out)


@RULES
@pytest.mark.parametrize("draft_length", [2, None])
def test_answers_follow_the_targets_distribution(tiny_pairs, rule, draft_length):
    # A draft of another family of weights is far from the target, so a wrong q would show.
    llm, cuts = Rig(tiny_pairs["llama"][0], tiny_pairs["gpt2"][0]), {"temperature": 3, "top_k": 2}
    bias = {50: 99.0, 60: 99.0, 70: 99.0}
    chances = {(): 1.0}
    for _ in range(4):
        longer = {}
        for path, chance in chances.items():
            entry = llm.generate([5, *path], max_tokens=1, logprobs=300).logprobs[0]
            entry.top[:] = [pair for pair in entry.top if pair[0] in bias]
            longer |= {(*path, t): chance * p for t, p in expected(entry, **cuts).items()}
        chances = longer
    chosen = {"rule": rule, "draft_length": draft_length, "logit_bias": bias, **cuts}
    outs = [llm.generate([5], max_tokens=4, seed=seed, **chosen) for seed in range(600)]
    counts = Counter(tuple(out.token_ids) for out in outs)
    assert counts.keys() <= chances.keys()
    assert chisquare([counts[p] for p in chances], [600 * c for c in chances.values()])[1] > 1e-3
    assert_mixed(*outs)


@RULES
@pytest.mark.parametrize("sharp", [{"temperature": t} for t in (0, 1e-6, 1e-300)] + [{"top_k": 1}])
def test_a_sharp_distribution_is_greedy(rig, rule, sharp):
    chosen = {"temperature": 1, "draft_length": 3, "rule": rule} | sharp
    out = rig.generate(PROMPT, max_tokens=30, **chosen)
    assert outcome(out) == outcome(rig.generate(PROMPT, max_tokens=30, speculate=False))
    assert_mixed(out)


@RULES
def test_all_tokens_but_one_may_be_masked_but_not_all(rig, rule):
    chosen = {"temperature": 1, "draft_length": 3, "rule": rule, "max_tokens": 9}
    out = rig.generate(PROMPT, logit_bias=dict.fromkeys(range(299), -np.inf), **chosen)
    assert out.token_ids == [299] * 9
    with pytest.raises(LeadoutError, match="no token"):
        rig.generate(PROMPT, logit_bias=dict.fromkeys(range(300), -np.inf), **chosen)


@RULES
def test_a_dead_end_is_an_error_only_if_the_answer_goes_there(tiny_llama, rule):
    def nothing_after_zero(tokens, logits):
        return logits - np.inf if tokens[-1] == 0 else logits

    llm = Rig(tiny_llama, Scripted(lambda query: Draft([0, 0])))
    chosen = {"logits_processors": [nothing_after_zero], "rule": rule, "draft_length": 2}
    out = llm.generate(PROMPT, max_tokens=9, **chosen)
    assert out.token_ids == llm.generate(PROMPT, max_tokens=9, speculate=False).token_ids
    assert out.stats.drafted > 0

    def then_zero(tokens, logits):
        logits[0] += 99 * (len(tokens) == 2)
        return logits

    chosen["logits_processors"].append(then_zero)
    with pytest.raises(LeadoutError, match="no token"):
        llm.generate([5], max_tokens=9, **chosen)


def test_presence_and_frequency_penalties_count_the_answer_so_far(rig):
    penalties = {"presence_penalty": -3.0, "frequency_penalty": 0.7}
    out = rig.same(max_tokens=60, logprobs=300, draft_length=4, **penalties)
    for index, entry in enumerate(out.logprobs):
        counts = Counter(out.token_ids[:index])
        scores = {t: value - 0.7 * counts[t] + 3.0 * (t in counts) for t, value in entry.top}
        assert entry.token_id == max(scores, key=scores.get)
    assert max(counts.values()) > 2
    assert_mixed(out)


@pytest.mark.parametrize("draft_length", [4, None])
def test_a_processor_sees_the_tokens_before_its_position_and_none_after(rig, draft_length):
    def by_history(tokens, logits):
        logits[np.arange(300) % 3 != (sum(tokens) + len(tokens)) % 3] = -np.inf
        return logits

    out = rig.same([5], max_tokens=40, logits_processors=[by_history], draft_length=draft_length)
    for index, token in enumerate(out.token_ids):
        assert token % 3 == (5 + sum(out.token_ids[:index]) + 1 + index) % 3
    assert_mixed(out)


def test_a_stateful_processor_is_shown_each_position_once(rig, caplog):
    def record(tokens, logits):
        lengths.append(len(tokens))
        return logits

    record.stateful, lengths = True, []
    rig.generate([5], max_tokens=9, logits_processors=[record], draft_length=4)
    assert lengths == list(range(1, 10))
    assert "stateful" in caplog.text


@pytest.mark.parametrize("result", [None, np.zeros(7), np.full(300, np.nan), ["a"] * 300])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_a_processors_bad_result_is_refused(rig, result, num_beams):
    with pytest.raises(LeadoutError, match="processor"):
        rig.generate([5], logits_processors=[lambda *_: result], num_beams=num_beams)


def test_any_64_bit_seed_repeats_and_a_fresh_one_is_reported(rig):
    def write(seed):
        return rig.generate(PROMPT, max_tokens=20, temperature=2, seed=seed)

    outs = [write(seed) for seed in (0, 1, -2, -(2**63), 2**64 - 1, 2**32, None, None)]
    assert len({tuple(out.token_ids) for out in outs}) == len(outs)
    assert outs[0].seed == 0
    assert all(write(out.seed).token_ids == out.token_ids for out in outs)


def test_a_rule_of_the_users_own_is_used_and_checked(rig):
    chosen = {"max_tokens": 30, "temperature": 1, "seed": 0, "draft_length": 3}
    out = rig.generate(PROMPT, rule=leadout.rules.block, **chosen)
    assert outcome(out) == outcome(rig.generate(PROMPT, rule="block", **chosen))
    for result in (None, [], [300], [1, 1], ["a"]):
        with pytest.raises(LeadoutError, match="rule"):
            rig.generate(PROMPT, rule=lambda *_, result=result: result, **chosen)


def test_lenience_accepts_more_and_says_that_it_is_lossy(rig, tiny_llama):
    chosen = {"max_tokens": 150, "temperature": 1, "seed": 0, "draft_length": 3}
    exact, lossy = (rig.generate([5], rule="rejection", lenience=n, **chosen) for n in (1, 0.1))
    assert (exact.lossy, lossy.lossy) == (False, True)
    assert lossy.stats.target_calls < exact.stats.target_calls
    with pytest.raises(LeadoutError, match="no draft"):
        Rig(tiny_llama).generate([5], rule="rejection", lenience=0.5, **chosen)

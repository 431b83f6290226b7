"""The whole engine keeps the distribution, and each test of that would notice if it did not."""

from collections import defaultdict
from functools import partial

import pytest

from leadout import check, rules

SAMPLES = 500
PENALTIES = {"repetition_penalty": 1.5, "presence_penalty": 0.3, "frequency_penalty": 0.5}
CASES = {
    "one draft": {"draft_length": 1},
    "five drafts": {"draft_length": 5},
    "planned": {"draft_length": None},
    "truncated": {"temperature": 0.7, "top_k": 4, "top_p": 0.85, "min_p": 0.1},
    "penalized and planned": {**PENALTIES, "draft_length": None},
    "lookup": {"drafter": "lookup"},
    "lookup planned": {"drafter": "lookup", "draft_length": None},
    "end tokens": {"logit_bias": {4: 2.0}, "min_tokens": 2, "stop": "ca"},
}


@pytest.mark.parametrize("rule", ["rejection", "block"])
@pytest.mark.parametrize("case", CASES)
def test_answers_have_the_targets_distribution(rule, case):
    report = check(rule=rule, samples=SAMPLES, **CASES[case])
    assert report.exact, str(report)
    assert SAMPLES / 4 < report.accepted < 0.9 * report.drafted


@pytest.mark.parametrize("case", CASES)
def test_a_lenient_rule_fails_the_same_test(case):
    assert check(rule=partial(rules.rejection, lenience=0.5), samples=SAMPLES, **CASES[case]).biased


def test_the_coupled_rule_with_planned_trees_has_the_targets_distribution():
    assert check(rule="coupled", samples=SAMPLES, draft_length=None).exact


def test_planned_lengths_vary_with_the_drawn_tokens():
    lengths = defaultdict(list)

    def watched(drafts, draft_probs, target_probs, noise):
        if drafts:
            lengths[bool(draft_probs[0][drafts[0]] > 0.05)].append(len(drafts))
        return rules.block(drafts, draft_probs, target_probs, noise)

    assert check(rule=watched, samples=300, draft_length=None, max_tokens=24).exact
    sure, unsure = (sum(lengths[key]) / len(lengths[key]) for key in (True, False))
    assert len(set(lengths[True] + lengths[False])) >= 3
    assert sure > unsure + 1

import numpy as np
import pytest

import leadout
from leadout import Draft, LeadoutError, check, rules
from tests.support.tiny_models import write_llama, write_t5


class Drawing:
    """Draws from one distribution and reports another."""

    def __init__(self, drawn, reported):
        self.drawn, self.reported, self.rng = drawn, reported, np.random.default_rng(0)

    def propose(self, queries):
        tokens = self.rng.choice(len(self.drawn), len(queries), p=self.drawn)
        return [Draft([token], probs=[self.reported]) for token in tokens]


class Constant:
    def __init__(self, *tokens):
        self.tokens = tokens

    def propose(self, queries):
        return [Draft(self.tokens) for _ in queries]


def redraws_from_the_target(drafts, q, p, noise):
    accepted = len(tokens := rules.rejection(drafts, q, p, noise)) - 1
    return [*tokens[:-1], noise.draw(p[accepted])]


def takes_the_bonus_from_the_wrong_row(drafts, q, p, noise):
    return rules.rejection(drafts, q, [*p[:-1], p[0]], noise)


@pytest.mark.parametrize("rule", [redraws_from_the_target, takes_the_bonus_from_the_wrong_row])
def test_the_usual_mistakes_in_a_rule_are_caught(rule):
    report = check(rule=rule, samples=1000)
    assert not report
    assert str(report).startswith("biased: ")


def test_a_drafter_passes_only_with_the_probs_that_it_drew_from():
    probs = [0.5, 0.2, 0.2, 0.1, 0]
    assert str(check(Drawing(probs, probs), samples=500)).startswith("exact")
    assert check(Drawing(probs, [0.25] * 4 + [0]), samples=500).biased
    assert check(Drawing(probs, [0.25] * 4 + [0]), "coupled", samples=500).exact


def test_one_token_that_the_target_never_writes_is_enough():
    report = check(Constant(3), lambda drafts, *_: [*drafts, 3], samples=1, logit_bias={3: -np.inf})
    assert report.biased


@pytest.mark.parametrize(
    "options",
    [
        {"drafter": Constant()},
        {"drafter": Constant(77)},
        {"drafter": Constant(3), "logit_bias": {3: -np.inf}},
        {"rule": lambda drafts, q, p, noise: [noise.draw(p[0])], "drafter": Constant()},
        {"speculate": False},
    ],
)
def test_nothing_passes_without_accepted_drafts(options):
    report = check(samples=100, **options)
    assert not report.exact
    assert str(report).startswith("inconclusive")


def test_a_seed_repeats_the_report_even_with_the_planner():
    first, again, other = (check(samples=50, draft_length=None, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("write", [write_llama, write_t5])
def test_a_loaded_model_is_checked_with_its_own_draft_or_another(tmp_path, write):
    llm = leadout.load(write(tmp_path / "target"), write(tmp_path / "draft", noise=0.02), threads=1)
    options = {"llm": llm, "logit_bias": {10: 1000, 11: 1000}, "temperature": 20}
    assert check(**options).exact
    reported = np.bincount([10, 11], minlength=300) / 2
    assert check(Drawing(np.eye(300)[10], reported), **options).biased


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"samples": 0}, "samples"),
        ({"llm": "gpt2"}, "leadout.load"),
        ({"drafter": Constant}, "instance"),
        ({"rule": "lenient"}, "rule must be"),
        ({"temprature": 1}, "temperature"),
        ({"prompt": "Hello"}, "token ids"),
        ({"regex": "a+"}, "cannot follow"),
        ({"stream": True}, "no option"),
        ({"rule": "coupled", "temperature": 0, "num_beams": 2}, "beam search"),
    ],
)
def test_bad_options_are_refused(options, cause):
    with pytest.raises(LeadoutError, match=cause):
        check(**options)

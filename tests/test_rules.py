"""The rules' distributions, worked out exactly by following every branch of their randomness."""

import itertools
import math
from collections import Counter
from functools import partial

import numpy as np
import pytest
from scipy.stats import chisquare

from leadout import LeadoutError
from leadout.rules import Noise, block, coupled, rejection

RULES = [coupled, rejection, block]
SIZE, LENGTH = 3, 3


class Unknown:
    """A uniform number, times `scale`. Comparing it takes the branch that the script says."""

    def __init__(self, script, scale=1.0):
        self.script, self.scale = script, scale

    def __mul__(self, factor):
        return Unknown(self.script, self.scale * factor)

    def __lt__(self, bar):
        chance = min(1, bar / self.scale) if self.scale else float(bar > 0)
        return self.script.draw([1 - chance, chance]) == 1

    def __ge__(self, bar):
        return not self < bar


class Script:
    """Stands in for Noise: makes the given choices, and notes the other ways on from there."""

    def __init__(self, choices):
        self.choices, self.made, self.others, self.chance = choices, [], [], 1.0

    def uniform(self):
        return Unknown(self)

    def draw(self, weights, offset=0):
        weights = np.asarray(weights, float)
        if len(self.made) < len(self.choices):
            choice = self.choices[len(self.made)]
        else:
            choice, *others = weights.nonzero()[0].tolist()
            self.others += [[*self.made, other] for other in others]
        self.made.append(choice)
        self.chance *= weights[choice] / weights.sum()
        return choice

    choose = draw


def step_distribution(rule, draft, target, stops=lambda drafts: len(drafts) == LENGTH):
    outcomes, scripts = Counter(), [[]]
    while scripts:
        script, drafts = Script(scripts.pop()), ()
        while not stops(drafts):
            drafts += (script.draw(draft[drafts]),)
        q, p = (
            [model[drafts[:n]] for n in range(len(drafts) + extra)]
            for model, extra in ((draft, 0), (target, 1))
        )
        tokens = tuple(rule(drafts, q, p, script))
        outcomes[tokens] += script.chance
        scripts += script.others
    return outcomes


def error(outcomes, target):
    """The largest error in a whole sequence's chance, when plain decoding finishes the step."""

    def chance(tokens, start):
        return math.prod(target[tokens[:n]][tokens[n]] for n in range(start, len(tokens)))

    return max(
        abs(sum(outcomes[s[:n]] * chance(s, n) for n in range(1, len(s) + 1)) - chance(s, 0))
        for s in itertools.product(range(SIZE), repeat=LENGTH + 1)
    )


def accepted(outcomes):
    return sum(chance * (len(tokens) - 1) for tokens, chance in outcomes.items())


def random_model(seed, keep=SIZE, temperature=1.0):
    """A distribution for every context, over `keep` tokens."""
    rng, model = np.random.default_rng(seed), {}
    for length in range(LENGTH + 1):
        for context in itertools.product(range(SIZE), repeat=length):
            logits = rng.normal(size=SIZE)
            logits[rng.permutation(SIZE)[keep:]] = -np.inf
            weights = np.exp((logits - logits.max()) / temperature)
            model[context] = weights / weights.sum()
    return model


PAIRS = {
    "unrelated": (random_model(0), random_model(1)),
    "equal": (random_model(1), random_model(1)),
    "equal but for rounding": (random_model(1, temperature=1 + 1e-7), random_model(1)),
    "close": (random_model(1, temperature=1.3), random_model(1)),
    "zeros in both": (random_model(2, keep=2), random_model(3, keep=2)),
    "one-hot draft": (random_model(4, keep=1), random_model(5)),
    "one token left": (random_model(6), random_model(7, keep=1)),
    "nearly greedy": (random_model(8, temperature=1e-6), random_model(8, temperature=1e-6)),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("pair", PAIRS)
def test_sequences_have_the_targets_distribution(rule, pair):
    assert error(step_distribution(rule, *PAIRS[pair]), PAIRS[pair][1]) < 1e-6


@pytest.mark.parametrize("rule", RULES)
def test_a_draft_may_stop_on_what_it_has_drawn(rule):
    outcomes = step_distribution(
        rule, *PAIRS["unrelated"], lambda drafts: len(drafts) == LENGTH or 0 in drafts
    )
    assert error(outcomes, PAIRS["unrelated"][1]) < 1e-6


@pytest.mark.parametrize("rule", [rejection, block])
def test_dropping_a_drawn_draft_is_biased(rule):
    def dropping(drafts, q, p, noise):
        kept = [*drafts, 0].index(0)
        return rule(drafts[:kept], q[:kept], p[: kept + 1], noise)

    assert error(step_distribution(dropping, *PAIRS["unrelated"]), PAIRS["unrelated"][1]) > 0.01


@pytest.mark.parametrize("pair", PAIRS)
def test_block_accepts_at_least_as_many_as_rejection(pair):
    ours, theirs = (accepted(step_distribution(rule, *PAIRS[pair])) for rule in (block, rejection))
    assert ours >= theirs + (0.01 if pair == "unrelated" else -1e-6)
    if pair == "equal":
        assert theirs == pytest.approx(LENGTH)


@pytest.mark.parametrize("pair", ["unrelated", "zeros in both", "one-hot draft"])
def test_lenience_accepts_more_and_keeps_within_its_bound(pair):
    (draft, target), means = PAIRS[pair], []
    for lenience in 1, 0.5, 0.3, 0.1:
        outcomes = step_distribution(partial(rejection, lenience=lenience), draft, target)
        reach = Counter()
        for tokens, chance in outcomes.items():
            reach.update({tokens[:n]: chance for n in range(len(tokens) + 1)})
        for tokens in filter(None, reach):
            goes_on = sum(reach[(*tokens[:-1], token)] for token in range(SIZE))
            assert reach[tokens] / goes_on <= target[tokens[:-1]][tokens[-1]] / lenience + 1e-6
        assert (error(outcomes, target) > 1e-3) == (lenience < 1)
        means.append(accepted(outcomes))
    assert means == sorted(means)  # level once every draft that p allows is accepted
    assert means[1] > means[0]


@pytest.mark.parametrize("rule", RULES)
def test_real_noise_gives_the_targets_distribution(rule):
    q, p, counts, hits = [0.6, 0.3, 0.1], [0.2, 0.3, 0.5], np.zeros(3), 0
    for seed in range(3000):
        noise = Noise(seed)
        tokens = rule([noise.choose(q)], [q], [p, p], noise)
        counts[tokens[0]] += 1
        hits += len(tokens) - 1
    assert chisquare(counts, np.array(p) * 3000).pvalue > 1e-3
    assert 0.5 < hits / 3000 < 0.63  # Σ min(p, q) is 0.6, and independent draws would give 0.26


@pytest.mark.parametrize("rule", RULES)
def test_lists_and_arrays_of_any_layout_give_the_same_plain_ints(rule):
    q, p = [[0.5, 0.25, 0.25]] * 2, [[0.25, 0.25, 0.5]] * 3
    forms = np.array, np.float16, np.float32, np.asfortranarray
    for form, seed in itertools.product(forms, range(10)):
        probs = form(q), form(p)
        probs[1].setflags(write=False)
        tokens = rule(np.array([0, 1]), *probs, Noise(np.int64(seed)))
        assert tokens == rule([0, 1], q, p, Noise(seed))
        assert {type(token) for token in tokens} == {int}
    assert rule([], [], [[0, 1]], Noise(0)) == [1]


HALVES = [0.5, 0.5]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("drafts", "q", "p", "cause"),
    [
        ([0], [HALVES], [HALVES], "not 1 and 1"),
        ([0], [], [HALVES] * 2, "not 0 and 2"),
        ([0], [HALVES], HALVES, "shape"),
        ([0], [[0.5, 0.25, 0.25]], [HALVES] * 2, "shape"),
        ([], [], [[HALVES]], "shape"),
        ([], [], [[]], "sum to 1"),
        *(([0], [HALVES], [HALVES, row], "sum to 1") for row in ([2, 1], [2, -1], [np.nan, 1])),
        *(([token], [[1, 0]], [HALVES] * 2, "no chance") for token in (1, 2, -2, 0.0, "a")),
        (0, [HALVES], [HALVES] * 2, "list of token ids"),
        ([0], None, [HALVES] * 2, "rows of probabilities"),
        ([0], [["a", "b"]], [HALVES] * 2, "rows of probabilities"),
    ],
)
def test_bad_arguments_are_refused(rule, drafts, q, p, cause):
    with pytest.raises(LeadoutError, match=cause):
        rule(drafts, q, p, Noise(0))


@pytest.mark.parametrize("lenience", [0, 1.5, math.nan, "1"])
def test_a_bad_lenience_is_refused(lenience):
    with pytest.raises(LeadoutError, match="lenience"):
        rejection([], [], [HALVES], Noise(0), lenience)

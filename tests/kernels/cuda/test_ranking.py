"""A GPU chooses exactly the CPU's token, or leaves the choice to it."""

import numpy as np
import pytest

from leadout.backends.native.resident_logits import ResidentLogits
from leadout.cache.tokens import Tokens
from leadout.kernels import RankRequest
from leadout.kernels.cuda.executor import Workspace
from leadout.kernels.cuda.ranking import Ranker
from leadout.kernels.cuda.results import GpuRows
from leadout.logits import GREEDY, Adjustment, HostLogits, Ranking, Truncation
from leadout.sampling.edits import edits_after
from leadout.sampling.sampler import Sampler
from leadout.sampling.token_rules import TokenRules
from leadout.settings import Settings

CUTS = [
    Truncation(1),
    Truncation(0.6, 20, 0.95),
    Truncation(1.5, 0, 0.7),
    Truncation(0.8, 0, 1, 0.1),
    Truncation(3, 300, 0.4, 0.02),
    Truncation(1e-6, 1),
]


def resident(gpu, logits):
    region = gpu.upload(np.pad(logits, ((0, 0), (0, -logits.shape[1] % 32))).tobytes())
    return GpuRows(
        gpu, Ranker(gpu, Workspace(gpu), logits.shape[1]), region, region.address, *logits.shape
    )


def rows_of(size, count):
    """From flat to peaked, and every other one with many ties."""
    random = np.random.default_rng(size)
    logits = random.normal(size=(count, size)) * random.choice([0.3, 2, 6], (count, 1))
    logits[::2] = np.round(logits[::2] * 2) / 2
    logits[:, 5] = -np.inf
    return np.float32(logits)


def both(gpu, logits, count, cut):
    keys = [7919 * n**5 % 2**64 for n in range(len(logits))]
    ranking = Ranking(range(len(logits)), count, cut, keys)
    for each in ResidentLogits(resident(gpu, logits)), HostLogits(logits):
        (ranked,) = each.rank([ranking])
        yield [ranked[n] for n in range(len(logits))]


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (37, 12),
        (2500, 12),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(300, 1500), (151_936, 40)]),
    ],
)
@pytest.mark.parametrize("cut", [GREEDY, *CUTS], ids=lambda cut: str(tuple(cut)))
def test_the_token_is_the_cpus(gpu, size, count, cut):
    ours, theirs = both(gpu, rows_of(size, count), 1, cut)
    assert [ids for ids, _ in ours] == [ids for ids, _ in theirs]


@pytest.mark.parametrize("cut", CUTS, ids=lambda cut: str(tuple(cut)))
def test_the_gpu_nearly_always_decides_by_itself(gpu, cut):
    logits = rows_of(2500, 24)[1::2]
    answers = resident(gpu, logits).rank([RankRequest(n, 1, *cut, n) for n in range(12)])
    assert answers.count(None) <= 1


@pytest.mark.parametrize("cut", [GREEDY, Truncation(0.9, 50)], ids=["greedy", "sampled"])
def test_a_drafter_gets_the_cpus_contenders(gpu, cut):
    for (ids, scores), (expected_ids, expected) in zip(
        *both(gpu, rows_of(2500, 4), 8, cut), strict=True
    ):
        assert ids == expected_ids
        np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_what_rounding_could_decide_is_left_to_the_cpu(gpu):
    """Exactly half of the mass comes before the third of four equal tokens."""
    logits, cut = np.zeros((12, 4), np.float32), Truncation(1, 0, 0.5)
    assert None in resident(gpu, logits).rank([RankRequest(n, 1, *cut, n) for n in range(12)])
    ours, theirs = both(gpu, logits, 1, cut)
    assert [ids for ids, _ in ours] == [ids for ids, _ in theirs]


@pytest.mark.parametrize(
    "cut", [GREEDY, Truncation(1), Truncation(1, 600)], ids=lambda cut: str(tuple(cut))
)
def test_broken_and_wholly_tied_rows(gpu, cut):
    logits = np.zeros((4, 3000), np.float32)
    logits[0, 70], logits[1, 70], logits[2] = np.nan, np.inf, -np.inf
    ours, theirs = both(gpu, logits, 1, cut)
    assert [ids for ids, _ in ours] == [ids for ids, _ in theirs]
    assert [len(ids) for ids, _ in ours] == [0, 0, 0, 1]


@pytest.mark.parametrize("seed", range(6))
def test_bias_penalties_and_masks_give_the_cpus_logits_to_the_bit(gpu, seed):
    random, size = np.random.default_rng(seed), 70
    text = Tokens.of(random.integers(size, size=40).tolist())
    settings = Settings(
        repetition_penalty=[1, 1.3, 0.7][seed % 3],
        presence_penalty=0.37 * (seed % 2),
        frequency_penalty=-0.11 * (seed // 2),
        logit_bias={int(token): random.normal() for token in random.integers(size, size=seed * 4)},
        min_tokens=22,
    )
    sampler = Sampler(settings, TokenRules(frozenset({2}), banned=((text[0],),)), size, 20, 99)
    paths = [random.integers(8, size=depth).tolist() for depth in range(6)]
    allowed, logits = random.random((6, size)) < 0.9, rows_of(size, 6)
    masks = [np.packbits(row, bitorder="little").tobytes() for row in allowed]
    adjustment = Adjustment(edits_after(sampler, text), paths, allowed=masks)
    (ranked,) = ResidentLogits(resident(gpu, logits)).rank(
        [Ranking(range(6), size, adjustment=adjustment)]
    )
    for row, path in enumerate(paths):
        expected = np.where(
            allowed[row], sampler.adjusted(text.with_drafts(path), logits[row]), -np.inf
        )
        assert dict(zip(*ranked[row], strict=True)) == {
            token: value for token, value in enumerate(expected.tolist()) if value > -np.inf
        }

"""A recurrent state is folded as tokens are committed, and stays exact through rejections."""

import pytest

from leadout.cache.cached_tokens import CachedTokens, score_together
from leadout.kernels import KernelSpan, RecurrentSpan, open_cpu
from leadout.model import Span
from tests.support.passes import TOKENS, assert_same_bits, chain, load, logits
from tests.support.rig import Rig, assert_mixed, outcome
from tests.support.tiny_recent_models import write_qwen3_5

POOL = open_cpu(1).pool(8)
PAGE = POOL.allocate()
SMALL = POOL.table([PAGE])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("qwen")
    return write_qwen3_5(root / "target"), write_qwen3_5(root / "draft", noise=0.04)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.8}, {"num_beams": 3}], ids=str)
def test_speculation_leaves_the_text_as_it_is(folders, settings):
    rig = Rig(*folders)
    lengths = {"max_tokens": 40, "min_tokens": 40}
    assert_mixed(rig.same(TOKENS[:9], draft_length=5, **lengths, **settings))
    assert_mixed(rig.same(TOKENS[:9], **lengths, **settings))
    assert rig.target.branched


def test_drafts_keep_only_their_inputs_and_never_write_the_state(folders):
    model = load(folders[0])
    cached = CachedTokens(model, ())
    span, rows = cached.score(TOKENS[:50], [(), (5,), (5, 6), (7,)])
    score_together(model, [(span, rows)])
    recurrent = span.cache.recurrent
    assert (recurrent.folded, len(recurrent.inputs)) == (49, 4)
    before = recurrent.pool.read(recurrent.state).copy()
    ((row,),) = score_together(model, [cached.score(TOKENS[:50], [(7, 8, 9)])])
    assert_same_bits(row, logits(model, [*TOKENS[:50], 7, 8, 9])[-1])
    assert (recurrent.pool.read(recurrent.state) == before).all()
    score_together(model, [cached.score([*TOKENS[:50], 7, 8, 3], [()])])
    assert (recurrent.folded, len(recurrent.inputs)) == (52, 1)


def test_going_back_falls_short_to_the_last_snapshot(folders):
    model = load(folders[0])
    cache = model.new_cache()
    cache.commit(60, snapshots=[1, 20])
    model.forward([chain(cache, TOKENS[:62])])
    for length, kept in ((61, 61), (60, 60), (59, 20), (19, 1), (0, 0)):
        assert cache.keep(length) == kept
        rest = model.forward([chain(cache.fork(), TOKENS[kept:70])])
        assert_same_bits(rest, logits(model, TOKENS[:70])[kept:])


def test_a_conversation_and_its_system_prompt_are_reused(folders):
    rig = Rig(*folders)
    engine, (end,) = rig.engine(), rig._target.rules.end
    system = [*TOKENS[:70], end]
    first = [*system, *TOKENS[70:150], end, 9, 10]
    for prompt, cached in (
        (first, 0),
        ([*first[:-1], 11, 12, end, 9], len(first) - 2),
        ([*system, 5, 6, end], len(system)),
    ):
        sequence = engine.submit(prompt, max_tokens=8, logprobs=1)
        assert not engine.drain()
        out = sequence.output.completion()
        rig.clear_cache()
        assert outcome(out) == outcome(rig.generate(prompt, max_tokens=8, logprobs=1))
        assert out.stats.cached_tokens == cached


def test_a_branch_from_before_the_state_is_refused(folders):
    model = load(folders[0])
    cache = model.new_cache()
    cache.commit(9)
    model.forward([chain(cache, TOKENS[:9])])
    with pytest.raises(ValueError, match="before the recurrent state"):
        model.forward([Span(cache, [5], [3], 1)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"state": SMALL}, "wrong size"),
        ({"folded": 1}, "only slots of the trunk"),
        ({"committed": 3}, "only slots of the trunk"),
        ({"committed": 1}, "no recurrent input"),
        ({"committed": 1, "inputs": SMALL}, "wrong size"),
        ({"snapshots": [(3, 0)]}, "that the pass folds"),
    ],
)
def test_a_bad_recurrent_span_is_refused(folders, change, message):
    model = load(folders[0])
    cache = model.new_cache()
    cache.states[0].reserve(0, 2)
    parts = {
        "state": cache.recurrent.pool.table([cache.recurrent.state]),
        "folded": 0,
        "committed": 2,
    }
    recurrent = RecurrentSpan(
        *(parts | {"inputs": POOL.table([]), "snapshots": []} | change).values()
    )
    pages = [cache.states[0].for_kernels()]
    with pytest.raises(ValueError, match=message):
        model._decoder.run([KernelSpan([3, 4], 1, pages, 2, [], [], 0, recurrent)])

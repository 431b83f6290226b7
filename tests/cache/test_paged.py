"""However a cache is cut, forked or reused, it gives the logits of a fresh one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.cache.cached_tokens import CachedTokens, score_together
from leadout.errors import LeadoutError
from leadout.kernels import cpu
from tests.support.passes import TOKENS, assert_same_bits, chain, load, logits
from tests.support.tiny_models import write_gemma3, write_llama
from tests.support.tiny_recent_models import write_qwen3_5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(write_llama(tmp_path_factory.mktemp("llama")))


@pytest.fixture(scope="module", params=["full", "windows", "recurrent"])
def any_model(request, model, tmp_path_factory):
    if request.param == "full":
        return model
    if request.param == "recurrent":
        return load(write_qwen3_5(tmp_path_factory.mktemp("qwen")))
    return load(write_gemma3(tmp_path_factory.mktemp("gemma"), sliding_window=9))


@pytest.mark.parametrize("length", [0, 1, 31, 32, 33, 150])
def test_truncating_forgets_the_rest_and_frees_pages(model, length):
    cache = model.new_cache()
    model.forward([chain(cache, TOKENS)])
    cache.keep(length)
    assert len(cache.states[0].pages) <= length // 32 + 3
    expected = logits(model, [*TOKENS[:length], 5, 6])[-2:]
    assert_same_bits(model.forward([chain(cache, [5, 6])]), expected)


def test_forks_share_full_pages_and_never_see_each_others_tokens(model):
    cache = model.new_cache()
    model.forward([chain(cache, TOKENS[:70])])
    twin, shorter = cache.fork(), cache.fork()
    shorter.keep(20)
    model.forward([chain(cache, [5]), chain(twin, [6]), chain(shorter, [7])])
    assert twin.states[0].pages[0] is cache.states[0].pages[0]
    for fork, length, token in ((cache, 70, 5), (twin, 70, 6), (shorter, 20, 7)):
        expected = logits(model, [*TOKENS[:length], token, 9])[-1:]
        assert_same_bits(model.forward([chain(fork, [9])]), expected)


def test_a_cache_that_would_outgrow_memory_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setattr(cpu, "GROWTH_BYTES", 1)
    monkeypatch.setattr(cpu, "available_memory", lambda: 0)
    with pytest.raises(LeadoutError, match="at 200 tokens"):
        logits(load(tiny_llama), TOKENS)


def test_a_page_returns_to_the_pool_with_the_last_fork_that_holds_it(tiny_llama):
    model = load(tiny_llama)
    cache = model.new_cache()
    model.forward([chain(cache, TOKENS[:70])])
    twin, pool, numbers = cache.fork(), cache.states[0].pool, [*map(int, cache.states[0].pages)]
    del cache
    assert pool.allocate() not in numbers
    del twin
    assert pool.allocate() in numbers


# Few distinct tokens, so that texts often walk into cached drafts.
FEW = st.lists(st.integers(3, 4), max_size=4)
STEPS = st.tuples(
    st.sampled_from([0, 0, 0, 1, 3, 40, 90]),  # tokens cut from the text
    st.one_of(FEW, FEW, st.just([]), st.just(TOKENS[:150])),  # tokens added
    st.lists(FEW.map(tuple), min_size=1, max_size=5),
    st.booleans(),
)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(STEPS, min_size=2, max_size=10))
def test_cached_tokens_score_any_sequence_of_texts_like_a_fresh_cache(any_model, steps):
    cached, text = CachedTokens(model := any_model, ()), [3]
    cached.snapshots = [20, 100, 120]
    for cut, added, paths, prefill in steps:
        cached, _ = cached.fork(), model.forward([cached.score([*text, 9], [(8,)])[0]])
        text = (text[: max(1, len(text) - cut)] + added)[:200]
        while prefill and cached.missing(text):
            model.forward([cached.prefill(text)])
        (rows,) = score_together(model, [cached.score(text, paths)])
        assert cached.missing(text) == 0
        for row, path in zip(rows, paths, strict=True):
            assert_same_bits(row, logits(model, [*text, *path])[-1])


def test_accepted_drafts_are_not_prefilled_again(model):
    cached = CachedTokens(model, ())
    score_together(model, [cached.score([3, 4], [(), (9,), (5,), (5, 6)])])
    span, _ = cached.score([3, 4, 5, 6, 7], [()])
    assert span.tokens == [7]


def test_drafts_do_not_pile_up_while_the_text_stands_still(model):
    cached = CachedTokens(model, ())
    for token in range(3, 300):
        job = cached.score([3, 4], [(5, token)])
        ((row,),) = score_together(model, [job])
        assert len(job[0].cache) < 110
        assert_same_bits(row, logits(model, [3, 4, 5, token])[-1])

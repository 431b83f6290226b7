"""Sliding windows: what a token sees, and rolling back across a window's edge."""

import numpy as np
import pytest

from leadout import Draft
from leadout.model import Span
from tests.support.passes import TOKENS, assert_same_bits, chain, load, logits
from tests.support.rig import Rig, Scripted, assert_mixed, outcome
from tests.support.tiny_models import write_gemma3, write_mistral, write_qwen2, write_qwen3


@pytest.mark.parametrize("window", [1, 7, 32, 33])
def test_a_token_sees_its_window_and_nothing_before(window, tmp_path):
    model = load(write_mistral(tmp_path, num_hidden_layers=1, sliding_window=window))
    changed = [*TOKENS[:60], 5, *TOKENS[61:]]
    differs = (logits(model, TOKENS) != logits(model, changed)).any(axis=1)
    assert np.flatnonzero(differs).tolist() == [*range(60, 60 + window)]


def test_pages_before_the_window_are_not_read(tmp_path):
    model = load(write_mistral(tmp_path, sliding_window=37))
    cache = model.new_cache()
    model.forward([chain(cache, TOKENS[:100])])
    for page in cache.states[0].pages[:2]:  # position 100 sees from 64 on
        cache.states[0].pool.read(page)[:] = 0xFF  # NaN, which even a weight of zero would spread
    result = model.forward([chain(cache, TOKENS[100:])])
    assert_same_bits(result, logits(model, TOKENS)[100:])


@pytest.mark.parametrize("trunk", [30, 39, 40, 70])
def test_rejected_drafts_do_not_push_tokens_out_of_the_window(trunk, tmp_path):
    model = load(write_gemma3(tmp_path, sliding_window=40))
    expected, cache = logits(model, TOKENS), model.new_cache()
    model.forward([chain(cache, TOKENS[:trunk])])
    # A wrong branch longer than the window takes the slots before the right one.
    parents = [*range(trunk - 1, trunk + 44), trunk - 1, trunk + 45, trunk + 46]
    tokens = [9] * 45 + TOKENS[trunk : trunk + 3]
    assert_same_bits(model.forward([Span(cache, tokens, parents, 3)]), expected[trunk : trunk + 3])
    cache.keep(trunk, [trunk + 45, trunk + 46])
    assert_same_bits(model.forward([chain(cache, TOKENS[trunk + 2 :])]), expected[trunk + 2 :])


@pytest.mark.parametrize("write", [write_mistral, write_gemma3, write_qwen2, write_qwen3])
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_speculation_leaves_the_text_as_it_is(write, temperature, tmp_path):
    windows = {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1}
    rig = Rig(
        write(tmp_path / "target", **windows), write(tmp_path / "draft", noise=0.04, **windows)
    )
    settings = {"max_tokens": 70, "min_tokens": 70, "temperature": temperature}
    assert_mixed(rig.same(TOKENS[:3], draft_length=11, **settings))
    assert_mixed(rig.same(TOKENS[:3], **settings))


def test_a_rejection_at_each_place_around_the_edge(tmp_path):
    folder, prompt = write_gemma3(tmp_path, sliding_window=8), TOKENS[:3]
    answer = Rig(folder).generate(prompt, max_tokens=20, min_tokens=20).token_ids
    for wrong in range(2, 10):
        drafts = [*answer[:wrong], answer[wrong] ^ 1, *answer[wrong + 1 :]]
        drafter = Scripted(lambda query, g=drafts: Draft(g[len(query.tokens) - len(prompt) :]))
        out = Rig(folder, drafter).same(prompt, max_tokens=20, min_tokens=20, draft_length=12)
        assert_mixed(out)


def test_a_window_holds_memory_for_the_window_only(tmp_path):
    rig = Rig(write_mistral(tmp_path, sliding_window=40, max_position_embeddings=4096), "lookup")
    rig.generate(TOKENS * 10, max_tokens=200, min_tokens=200)
    (cache,) = rig.target.caches
    assert len(cache) > 2000
    assert len(cache.states[0].pages) <= 7
    model = rig.target._model
    assert model.cache_bytes(4000) == model.cache_bytes(2000) < 2000 * model.cache_bytes_per_token


def test_prefixes_are_reused_at_message_boundaries_and_where_prompts_have_parted(tmp_path):
    rig = Rig(write_gemma3(tmp_path, sliding_window=8))
    engine, (end,) = rig.engine(), rig._target.rules.end

    def cached(prompt):
        sequence = engine.submit(prompt, max_tokens=5, logprobs=2)
        assert not engine.drain()
        rig.clear_cache()
        out = sequence.output.completion()
        assert outcome(out) == outcome(rig.generate(prompt, max_tokens=5, logprobs=2))
        return out.stats.cached_tokens

    system, document = [*TOKENS[:70], end], TOKENS[70:]
    assert cached([*system, *document, *[5] * 150, end, 9]) == 0
    assert cached([*system, *[6] * 150, end, 9]) == len(system)
    assert cached([*system, *document, *[7] * 150, end, 9]) == 128  # on the regular grid
    assert cached([*system, *document, *[8] * 150, end, 9]) == len(system) + len(document)

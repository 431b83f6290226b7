"""Every kind of head, with what else the engine does."""

import re

import numpy as np
import pytest

import leadout
from tests.support.rig import assert_mixed
from tests.support.tiny_heads import KINDS
from tests.support.watched_heads import LONG_PROMPT, Watch

pytestmark = pytest.mark.parametrize("kind", KINDS)


def test_a_sampled_tree_gives_the_plain_text(headed, kind):
    watch = Watch(*headed[kind])
    assert_mixed(watch.same(LONG_PROMPT[:30], temperature=0.8, top_k=20, max_tokens=40))
    assert watch.branched


def test_a_grammar_gives_the_plain_text(headed, kind):
    out = Watch(*headed[kind]).same(LONG_PROMPT[:30], regex="[a-z ]{40}", draft_length=3)
    assert re.fullmatch("[a-z ]+", out.text)
    assert_mixed(out)


def test_in_a_batch_each_sequence_gets_the_drafts_that_it_gets_alone(headed, kind):
    prompts = [LONG_PROMPT[:40], LONG_PROMPT[50:60], LONG_PROMPT]
    settings = {"seed": 0, "max_tokens": 12, "draft_length": 3}
    alone, together = Watch(*headed[kind]), Watch(*headed[kind])
    for prompt in prompts:
        alone.same(prompt, **settings)
        alone.clear_cache()
    expected = {(*seen.text, None, *seen.path): seen.logits for seen in alone.head.seen}

    answers = [together.teach(prompt, **settings) for prompt in prompts]
    outs = together.generate_many(prompts, **settings)
    assert [out.token_ids for out in outs] == answers
    assert_mixed(*outs)
    assert together.head.widest > 1
    found = {(*seen.text, None, *seen.path): seen.logits for seen in together.head.seen}
    shared = found.keys() & expected.keys()
    assert len(shared) > 10
    for place in shared:
        np.testing.assert_array_equal(found[place], expected[place])


def test_rejection_sampling_with_it_keeps_the_distribution(headed, kind):
    llm = leadout.load(*headed[kind], threads=1)
    report = leadout.check(llm=llm, prompt=LONG_PROMPT[:8], samples=50, top_k=0, temperature=3)
    assert report.exact, report


def test_quantized_it_drafts_for_beams_and_long_fixed_chains(headed, kind):
    llm = leadout.load(*headed[kind], threads=1, draft_weights="int4")
    for settings in {"num_beams": 3, "draft_length": 2}, {"draft_length": 30}:
        out = llm.generate(LONG_PROMPT[:30], max_tokens=34, **settings)
        plain = llm.generate(LONG_PROMPT[:30], max_tokens=34, **settings, speculate=False)
        assert out.token_ids == plain.token_ids
        assert out.stats.drafted

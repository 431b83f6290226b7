"""A drafter scores only frequent tokens and those in the context, and that changes no text."""

import numpy as np
import pytest

import leadout
from leadout.backends.native import shortlist
from tests.support.rig import assert_mixed
from tests.support.tiny_heads import write_block_head
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import write_qwen3_5
from tests.support.watched_heads import Watch

FREQUENT = 64
RARE = [*range(200, 240)]  # more than one panel of them
PROMPT = [*RARE, *np.random.default_rng(0).integers(3, FREQUENT, 130).tolist()]


@pytest.fixture
def trim(monkeypatch):
    """After a call, the tiny vocabulary counts as a large one."""

    def call():
        monkeypatch.setattr(shortlist, "FREQUENT", FREQUENT)
        monkeypatch.setattr(shortlist, "CHARACTERS", 0)

    return call


@pytest.fixture(scope="module", params=["model", "MTP", "DSpark"])
def pair(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("pair")
    if request.param == "MTP":
        return write_qwen3_5(root), "auto"
    if request.param == "model":
        return write_llama(root / "target"), write_llama(root / "draft", noise=0.1)
    write_block_head(root / "head", "DeepSpec")
    return write_llama(root / "target", num_hidden_layers=8), root / "head"


def rows_seen(pair, prompt, **settings):
    watch = Watch(*pair, draft_weights="int8")
    out = watch.generate(prompt, max_tokens=8, min_tokens=8, draft_length=1, **settings)
    return out.token_ids, {tuple(seen.text): seen.logits for seen in watch.head.seen}


def test_it_scores_frequent_tokens_and_those_in_the_context(pair, trim):
    expected, whole = rows_seen(pair, PROMPT)
    trim()
    answer, trimmed = rows_seen(pair, PROMPT)
    assert answer == expected
    shared = whole.keys() & trimmed.keys()
    assert len(shared) > 1
    for text in shared:
        scored = np.flatnonzero(np.isfinite(trimmed[text]))
        assert {*scored} == {*range(FREQUENT), *text}
        np.testing.assert_allclose(trimmed[text][scored], whole[text][scored], atol=0.35)


def test_a_text_of_mostly_rare_tokens_gets_the_whole_vocabulary(pair, trim):
    trim()
    _, rows = rows_seen(pair, RARE)
    assert rows
    assert all(np.isfinite(row).all() for row in rows.values())


def test_a_rule_that_reads_the_drafts_distribution_gets_the_very_same_bits(pair, trim):
    settings = {"rule": "rejection", "temperature": 1, "seed": 0}
    _, whole = rows_seen(pair, PROMPT, **settings)
    trim()
    _, trimmed = rows_seen(pair, PROMPT, **settings)
    assert whole
    np.testing.assert_equal(trimmed, whole)


@pytest.mark.parametrize("rule", ["coupled", "rejection", "block"])
def test_a_seeded_text_stays_the_same(pair, trim, rule):
    settings = {"temperature": 2, "seed": 3, "max_tokens": 24, "draft_length": 3}
    expected = leadout.load(*pair, threads=1).generate(PROMPT, rule=rule, **settings)
    trim()
    llm = leadout.load(*pair, threads=1)
    # This leaves logits of the shortlist behind, for the very text that is drafted from next.
    llm.generate(PROMPT, **settings | {"max_tokens": 3})
    out = llm.generate(PROMPT, rule=rule, **settings)
    assert out.token_ids == expected.token_ids
    if rule != "coupled":
        assert_mixed(out)

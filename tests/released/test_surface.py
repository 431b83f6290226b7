"""A program that was written against a release keeps working."""

import numpy as np
import pytest

import leadout
from leadout.backends.native import packed_store
from tests.released.surface import PARTS, recorded
from tests.support.rig import assert_mixed
from tests.support.serving import serving


@pytest.mark.parametrize("name", PARTS)
def test_nothing_released_is_gone_or_changed(name, tmp_path):
    assert recorded(name)
    assert sorted(recorded(name) - {*PARTS[name](tmp_path)}) == []


class CountingCache:
    def __init__(self):
        self.depths = []

    def keep(self, length, slots=()):
        self.depths[length:] = [self.depths[slot] for slot in slots]


class CountingModel:
    """Predicts the next id, and skips one at every third position."""

    vocab_size, context_length = 256, 1024

    def new_cache(self, source):
        return CountingCache()

    def forward(self, spans):
        choices = []
        for span in spans:
            depths, predicted = span.cache.depths, []
            for token, parent in zip(span.tokens, span.parents, strict=True):
                depths.append(depths[parent] + 1 if parent >= 0 else 0)
                predicted.append(token + 1 + (depths[-1] % 3 == 2))
            choices += predicted[len(predicted) - span.scored :]
        return 100 * np.eye(self.vocab_size, dtype=np.float32)[choices]


class NextId:
    def propose(self, queries):
        for query in queries:
            assert query.limit > 0
            assert query.tokens[: query.prompt_length] == [50]
            assert len(query.tokens) - query.drafted >= 1
            assert not query.source
            query.state["seen"] = True
        return [query.guess(100 * np.eye(256)[query.tokens[-1] + 1]) for query in queries]


def papers_rule(drafts, draft_probs, target_probs, noise):
    for index, token in enumerate(drafts):
        p, q = target_probs[index], draft_probs[index]
        if noise.uniform() * q[token] >= p[token]:
            return [*drafts[:index], noise.draw(np.maximum(p - q, 0))]
    return [*drafts, noise.draw(target_probs[-1])]


@pytest.mark.parametrize("settings", [{}, {"rule": papers_rule, "temperature": 1, "seed": 0}])
def test_a_model_drafter_and_rule_with_only_the_released_members_work(tiny_llama, settings):
    llm = leadout.load(CountingModel(), NextId(), tokenizer=tiny_llama)
    out = llm.generate([50], max_tokens=8, draft_length=3, **settings)
    assert out.token_ids == [51, 52, 54, 55, 56, 58, 59, 60]
    assert_mixed(out)


def test_leadout_isa_chooses_the_kernels(tiny_llama, monkeypatch):
    monkeypatch.setenv("LEADOUT_ISA", "abacus")
    with pytest.raises(leadout.LeadoutError, match="abacus"):
        leadout.load(tiny_llama, None)


def test_leadout_cache_holds_the_quantized_weights(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr(packed_store, "MIN_STORED_BYTES", 0)
    monkeypatch.chdir(tmp_path)
    for value, made in ("off", []), ("kept", ["kept"]):
        monkeypatch.setenv("LEADOUT_CACHE", value)
        leadout.load(tiny_llama, None, weights="int8", threads=1)
        assert [path.name for path in tmp_path.iterdir()] == made


def test_ollama_models_names_the_store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    with pytest.raises(leadout.LeadoutError) as caught:
        leadout.load("ollama:absent")
    assert str(tmp_path) in str(caught.value)


def test_leadout_api_key_guards_the_server(tiny_llama):
    with serving(tiny_llama, key="secret") as served:
        assert served.http.get("/v1/models").status_code == 200
        wrong = served.http.get("/v1/models", headers={"Authorization": "Bearer other"})
        assert wrong.status_code == 401

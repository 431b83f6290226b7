"""A draft with another tokenizer leaves the text as it is, and is still of use."""

import numpy as np
import pytest
from hypothesis import given, settings

import leadout
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from leadout.speculation.drafters.bridge import BridgeDrafter
from leadout.speculation.drafters.translation import Translation
from leadout.text import Tokenizer
from tests.support.edited_models import renumbered
from tests.support.rig import PROMPT, Rig, assert_mixed, outcome
from tests.support.text_samples import GPT2, SMOLLM, hub_folder, texts
from tests.support.tiny_models import write_llama, write_t5

LETTERS = {"regex": "[a-z é日]*", "max_tokens": 60, "min_tokens": 60}


def bridged(target, draft, decoder_start=None, **abilities):
    """With no lookup beside it, so that all that is accepted is the bridge's."""
    loaded = load_target(draft, LoadSettings(threads=1))[0]
    counted = Counted(loaded.model, **abilities)
    bridge = BridgeDrafter(counted, loaded.tokenizer, Tokenizer.from_folder(target), decoder_start)
    return Rig(target, bridge), counted


class Counted:
    def __init__(self, model, trees=True):
        self.vocab_size, self.context_length = model.vocab_size, model.context_length
        self.new_cache, self._forward, self.trees, self.rows = (
            model.new_cache,
            model.forward,
            trees,
            0,
        )

    def forward(self, spans):
        for span in spans:
            self.rows += len(span.tokens)
            slots = range(len(span.cache) - 1, len(span.cache) + len(span.tokens) - 1)
            assert self.trees or list(span.parents) == list(slots)
        return self._forward(spans)


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return renumbered(write_llama(tmp_path_factory.mktemp("draft"), noise=0.05))


@pytest.fixture(scope="module")
def real():
    draft, target = (Tokenizer.from_folder(hub_folder(name)) for name in (GPT2, SMOLLM))
    return Translation(draft, target, draft.size, draft.bos_id), draft, target


def test_equal_sizes_with_other_tokens_are_bridged(tiny_llama, draft):
    llm = leadout.load(tiny_llama, draft=draft, threads=1)
    assert "through text" in llm.draft
    out = llm.generate(PROMPT, max_tokens=60, draft_length=2)
    assert outcome(out) == outcome(llm.generate(PROMPT, max_tokens=60, speculate=False))
    assert_mixed(out)


@pytest.mark.parametrize("trees", [True, False])
def test_the_text_is_the_same(tiny_llama, draft, trees):
    llm, _ = bridged(tiny_llama, draft, trees=trees)
    for chosen in ({"max_tokens": 60}, {"max_tokens": 60, "temperature": 1}, LETTERS):
        out = llm.same(draft_length=3, **chosen)
        assert_mixed(out)
        assert out.stats.accepted > 10
        llm.same(**chosen)


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_the_papers_rules_take_its_drafts(tiny_llama, draft, rule):
    llm, chosen = bridged(tiny_llama, draft)[0], {"rule": rule, "draft_length": 3, "max_tokens": 40}
    assert_mixed(llm.same(**chosen))
    assert_mixed(llm.generate(PROMPT, temperature=1, seed=0, **chosen))


def test_a_pair_of_encoder_decoders(tiny_pairs, tmp_path):
    llm, _ = bridged(tiny_pairs["t5"][0], renumbered(write_t5(tmp_path, noise=0.05)), 0)
    assert_mixed(llm.same(max_tokens=40, draft_length=2))


def test_a_long_text_is_translated_and_read_once(tiny_llama, draft, monkeypatch):
    (llm, counted), heard, words = bridged(tiny_llama, draft), [], Translation.words
    monkeypatch.setattr(Translation, "words", lambda *call: heard.extend(call[1]) or words(*call))
    prompt = llm.encode(PROMPT * 8)
    llm.generate(prompt, max_tokens=12, draft_length=1)
    assert len(prompt) < len(heard) < 2 * len(prompt)
    assert len(prompt) < counted.rows < 1.5 * len(prompt)

    # A later request that parts from that text must be guessed as well as from a cold cache.
    other, counted.rows = {"prompt": [*prompt[:-9], 70, 80], "max_tokens": 30}, 0
    warm = llm.generate(draft_length=2, **other)
    assert counted.rows < len(prompt)
    llm.clear_cache()
    assert 0 < warm.stats.accepted == llm.generate(draft_length=2, **other).stats.accepted


def test_a_shorter_context_reads_the_end_of_the_text(tiny_llama, tmp_path):
    llm, _ = bridged(tiny_llama, renumbered(write_llama(tmp_path, max_position_embeddings=48)))
    assert llm.same(PROMPT * 4, max_tokens=80, draft_length=2).stats.drafted > 60


def test_words_keep_every_byte(real):
    translation, draft, target = real

    @settings(derandomize=True, deadline=None, max_examples=150)
    @given(texts)
    def check(text):
        tokens = target.encode(text)[:-1]  # perhaps in the middle of a character
        said = [token for _, word in translation.words(tokens) for token in word]
        ours, theirs = map(target.vocabulary.output, tokens), map(draft.vocabulary.output, said)
        assert b"".join(ours) == b"".join(theirs)

    check()


def test_words_are_the_drafts_own_and_unshared_markers_are_dropped(real):
    translation, draft, target = real
    text = "Born in 1809, Lincoln  wrote:\n\n“Four score”<|endoftext|>"
    words = translation.words(target.encode(f"<|im_start|>{text}<|im_end|>"))
    assert [token for _, word in words for token in word] == draft.encode(text)


def test_a_number_that_is_one_token_to_the_draft_is_guessed_by_the_digit(real):
    translation, draft, target = real

    def sure_of(text):
        logits = np.zeros(draft.size, np.float32)
        (token,) = draft.encode(text)
        logits[token] = 30
        return logits

    for written, following in [(" ", "1"), (" 19", "8"), (" 1984", ",")]:
        last, target_last = draft.encode(written)[-1], target.encode(written)[-1]
        logits = translation.likeliest(last, target_last, sure_of(" 1984"), sure_of(","))
        assert target.decode([np.asarray(logits).argmax()]) == following
        assert target.decode([logits.ids[logits.values.argmax()]]) == following
    end = translation.logits(13, 30, sure_of("."), sure_of("<|endoftext|>"))
    assert end.argmax() == target.eos_id

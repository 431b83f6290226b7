import itertools
import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests.support.rig import Rig
from tests.support.tiny_models import write_llama, write_t5

PROMPT = [40, 41, 99, 7, 40]
RENAMED = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
FAMILIES = pytest.mark.parametrize("write", [write_llama, write_t5])


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def comparison(name, has_encoder, draft=None):
    """A function that generates with both libraries, and returns the answer if they agree."""
    ours = Rig(name, draft, cache="f32")
    kind = AutoModelForSeq2SeqLM if has_encoder else AutoModelForCausalLM
    theirs = kind.from_pretrained(name, dtype=torch.float32)

    def agreed(prompt, **settings):
        ids = torch.tensor([ours.encode(prompt) if isinstance(prompt, str) else prompt])
        renamed = {RENAMED.get(key, key): value for key, value in settings.items()}
        row = theirs.generate(ids, attention_mask=torch.ones_like(ids), **renamed)[0].tolist()
        out = ours.generate(prompt, draft_length=2, **settings)
        assert out.token_ids == row[1 if has_encoder else ids.shape[1] :], settings
        return out

    return agreed


def configured(folder, write, **config):
    write(folder)
    start = {"decoder_start_token_id": 0} if write is write_t5 else {}
    config = {"eos_token_id": 2, "pad_token_id": 0} | start | config
    (folder / "generation_config.json").write_text(json.dumps(config))
    return comparison(folder, write is write_t5, write(folder / "draft", noise=0.1))


@FAMILIES
@pytest.mark.parametrize("end", [2, list(range(100, 130))])
def test_beam_search(tmp_path, write, end):
    agreed, outs = configured(tmp_path, write, eos_token_id=end), []
    others = itertools.cycle([{}, {"repetition_penalty": 1.4}, {"min_tokens": 4, "max_tokens": 7}])
    for beams, penalty in itertools.product([2, 3, 4, 5], [-1.0, 0.0, 1.0, 2.5]):
        settings = {"num_beams": beams, "length_penalty": penalty, "max_tokens": 14} | next(others)
        outs.append(agreed([*PROMPT, 10 + len(outs)], **settings))
    outs.append(agreed(PROMPT, num_beams=3, max_tokens=1))
    assert {out.finish_reason for out in outs} == ({"length"} if end == 2 else {"length", "stop"})
    assert any(out.stats.accepted for out in outs)


def test_beam_search_on_flan_t5():
    agreed = comparison("google/flan-t5-small", has_encoder=True)
    prompt = "translate English to German: The house is small, but the garden is wonderful."
    for beams, penalty in [(2, 1.0), (4, 2.0)]:
        out = agreed(prompt, num_beams=beams, length_penalty=penalty, max_tokens=24)
        assert out.finish_reason == "stop"


@FAMILIES
def test_repetition_penalty(tmp_path, write):
    agreed = configured(tmp_path, write)
    outs = [agreed(PROMPT, max_tokens=40, repetition_penalty=n) for n in (0.6, 1.0, 1.8)]
    assert len({tuple(out.token_ids) for out in outs}) == 3


@FAMILIES
@pytest.mark.parametrize("beams", [1, 3])
def test_forced_and_suppressed_tokens(tmp_path, write, beams):
    prompt, settings = [40], {"max_tokens": 16, "num_beams": beams}
    opened = configured(tmp_path, write, forced_bos_token_id=77)(prompt, **settings).token_ids
    assert opened[0] == 77
    for rules in (
        {"forced_eos_token_id": 2},
        {"suppress_tokens": opened[3:9]},
        {"begin_suppress_tokens": [opened[1]]},
        {"bad_words_ids": [opened[4:7], [2], opened[9:10]]},
    ):
        out = configured(tmp_path, write, forced_bos_token_id=77, **rules)(prompt, **settings)
        assert out.token_ids != opened
        assert out.stats.drafted > 0


def test_forced_decoder_ids_hold_inside_blocks(tmp_path, tiny_pairs):
    # transformers applies these only to speech models, so there is no oracle.
    write_t5(tmp_path, forced_decoder_ids=[[1, 50], [3, None], [4, 60], [7, 70]])
    out = Rig(tmp_path, tiny_pairs["t5"][1]).same(max_tokens=20, draft_length=5, temperature=1)
    assert [out.token_ids[n] for n in (0, 3, 6)] == [50, 60, 70]
    assert out.stats.accepted > 0

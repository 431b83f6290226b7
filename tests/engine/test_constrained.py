"""A constrained answer is valid, and equal to plain decoding's with the same constraint."""

import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest
from scipy.stats import chisquare

import leadout
from leadout import Draft
from tests.support.gguf_files import write_gguf
from tests.support.rig import PROMPT, Rig, Scripted, assert_mixed, outcome, reciting
from tests.support.text_samples import edit_json
from tests.support.tiny_models import write_llama

SCHEMA = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "maxLength": 12},
        "rating": {"type": "integer", "minimum": 1, "maximum": 50},
        "tags": {"type": "array", "items": {"$ref": "#/$defs/tag"}, "maxItems": 3},
    },
    "required": ["title", "rating", "tags"],
    "additionalProperties": False,
    "$defs": {"tag": {"enum": ["café", "rain", "日本", None]}},
}
WORDS = r"([a-z]{2,6} ){5}and [0-9]{3}\."


@pytest.fixture(scope="module")
def rig(tiny_pairs):
    return Rig(*tiny_pairs["llama"])


def assert_valid(*outs):
    for out in outs:
        assert out.finish_reason == "stop"
        jsonschema.validate(json.loads(out.text), SCHEMA)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_json_is_valid_and_the_same(tiny_pairs, architecture):
    llm = Rig(*tiny_pairs[architecture])
    outs = [
        llm.same(json_schema=SCHEMA, draft_length=length, logprobs=2, **sampling)
        for length in (None, 1, 5)
        for sampling in ({}, {"temperature": 1.5, "top_p": 0.9, "seed": length or 0})
    ]
    assert_valid(*outs)
    assert_mixed(*outs)


@pytest.mark.parametrize("rule", ["rejection", "block"])
@pytest.mark.parametrize("draft_length", [None, 4])
def test_the_papers_rules_write_valid_json(rig, rule, draft_length):
    chosen = {"json_schema": SCHEMA, "rule": rule, "draft_length": draft_length}
    outs = [rig.generate(PROMPT, temperature=1, seed=seed, **chosen) for seed in range(4)]
    assert_valid(*outs, rig.same(**chosen))
    assert_mixed(*outs)


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_drafts_drawn_without_the_mask_keep_the_distribution(tiny_llama, rule):
    random, probs = np.random.default_rng(0), np.zeros(300, np.float32)
    unmasked = Scripted(lambda _: Draft([random.choice(ids[1:])], probs=[probs]))
    llm = Rig(tiny_llama, unmasked)
    ids = llm.encode("a b x")[::2]
    probs[ids[1:]] = 0.5
    chosen = {"regex": "[ab]{3}", "temperature": 1e6, "rule": rule, "draft_length": 1}
    outs = [llm.generate([5], seed=seed, **chosen) for seed in range(300)]
    assert chisquare(list(Counter(out.text[1] for out in outs).values()))[1] > 1e-3
    assert_mixed(*outs)


def test_forced_tokens_are_drafted_without_a_draft_model(tiny_llama):
    llm = Rig(tiny_llama)
    out = llm.same(json_schema=SCHEMA)
    assert_valid(out)
    assert out.stats.accepted == out.stats.drafted > len(out.token_ids) / 3


@pytest.mark.parametrize("draft_length", [None, 8])
def test_a_draft_is_cut_where_the_grammar_forbids_it(tiny_llama, rig, draft_length):
    chosen = {"regex": "[a-z]{30}", "draft_length": draft_length}
    answer = rig.generate(PROMPT, **chosen).token_ids
    spoilt = [rig.encode("!")[0] if n % 4 == 3 else token for n, token in enumerate(answer)]
    out = Rig(tiny_llama, reciting(spoilt)).same(**chosen)
    assert out.token_ids == answer
    assert out.stats.drafted == out.stats.accepted > 0


def test_a_prediction_that_breaks_the_schema_changes_nothing(rig):
    right = rig.generate(PROMPT, json_schema=SCHEMA).text
    out = rig.same(json_schema=SCHEMA, prediction=right.replace('"rating": ', '"score":\n'))
    assert out.text == right


@pytest.mark.parametrize("opening", ['"<tool_call>"', "<|im_start|>"])
def test_a_tool_calls_marker_may_lie_across_blocks(rig, opening):
    grammar = f'start: /[a-z]{{3}}/ {opening} %json {json.dumps(SCHEMA)} "</tool_call>"'
    outs = [rig.same(grammar=grammar, draft_length=length) for length in (None, 1, 2, 3, 5, 7)]
    call = re.fullmatch(r"[a-z]{3}(<tool_call>)?(.*)</tool_call>", outs[0].text, re.DOTALL)
    jsonschema.validate(json.loads(call[2]), SCHEMA)
    assert bool(call[1]) != (1 in outs[0].token_ids)
    assert_mixed(*outs)


def test_beams_keep_to_it(rig, tiny_llama):
    outs = [llm.same(json_schema=SCHEMA, num_beams=3) for llm in (rig, Rig(tiny_llama, "lookup"))]
    assert_valid(*outs)
    assert_mixed(outs[0])
    assert rig.same(regex="yes|no", num_beams=8).text in ("yes", "no")


def test_min_tokens_holds_the_end_back_while_the_text_can_go_on(rig):
    eager = {"logit_bias": {2: 50}, "regex": "[0-9]{1,6}"}
    assert len(rig.same(**eager).text) == 1
    assert len(rig.same(min_tokens=4, **eager).text) == 4
    out = rig.same(min_tokens=20, **eager)
    assert (len(out.text), out.finish_reason) == (6, "stop")


def test_limits_still_cut_the_text(rig):
    whole = rig.same(regex=WORDS).text
    assert re.fullmatch(WORDS, whole)
    assert rig.same(regex=WORDS, stop=" and ").text == whole.partition(" and ")[0]
    assert rig.same(regex=WORDS, max_tokens=5).finish_reason == "length"


@pytest.mark.parametrize("draft_length", [None, 3])
def test_a_dead_end_is_an_error_only_if_the_answer_gets_there(rig, draft_length):
    chosen = {"regex": "[0-9]{4}(a[0-9]{4}|bc{20000})", "draft_length": draft_length}
    a, b = rig.encode("a b")[::2]
    right = rig.generate(PROMPT, logit_bias={a: 50}, **chosen).text
    assert rig.same(logit_bias={a: 50}, prediction=f"{right[:4]}bcc", **chosen).text == right
    with pytest.raises(leadout.LeadoutError, match="leave no choice"):
        rig.generate(PROMPT, logit_bias={b: 50}, **chosen)


def test_a_generation_configs_own_tokens_go_with_it(tmp_path):
    folder = write_llama(tmp_path / "model")
    config = {"eos_token_id": [2, 40], "forced_bos_token_id": 0, "forced_eos_token_id": 2}
    (folder / "generation_config.json").write_text(json.dumps(config))
    llm = Rig(folder, "lookup")
    for end in (2, 40):
        out = llm.same([5], regex="[A-Z]{9}", logit_bias={end: 50})
        assert (out.token_ids[0], len(out.text), out.token_ids[-1]) == (0, 9, end)
    assert llm.same([5], regex="[A-Z]{9}", max_tokens=4).finish_reason == "length"


def test_a_gguf_file_and_a_padded_vocabulary(tmp_path, tiny_pairs):
    folder = write_llama(tmp_path / "model", vocab_size=333)
    (folder / "tokenizer.json").write_bytes(
        (tiny_pairs["llama"][0] / "tokenizer.json").read_bytes()
    )
    write_gguf(tiny_pairs["llama"][0], tmp_path / "model.gguf")
    for model in (folder, tmp_path / "model.gguf"):
        out = Rig(model, "lookup").same(json_schema=SCHEMA, logit_bias={299: 1}, temperature=3)
        assert_valid(out)
        assert max(out.token_ids) < 300


def test_a_model_without_an_end_token_is_refused(tmp_path):
    edit_json(write_llama(tmp_path) / "config.json", eos_token_id=None)
    edit_json(tmp_path / "tokenizer_config.json", eos_token=None)
    with pytest.raises(leadout.LeadoutError, match="needs an end token"):
        Rig(tmp_path).generate(PROMPT, regex="a")


def test_threads_with_their_own_constraints_get_their_own_texts(tiny_pairs, rig):
    llm = leadout.load(tiny_pairs["llama"][0], draft=tiny_pairs["llama"][1], threads=1)
    kinds = [{"json_schema": SCHEMA}, {"regex": WORDS}, {"max_tokens": 20}]
    jobs = [{"temperature": 1, "seed": seed, **kind} for seed in range(3) for kind in kinds]
    with ThreadPoolExecutor(6) as pool:
        outs = list(pool.map(lambda job: llm.generate(PROMPT, **job), jobs))
    plain = [rig.generate(PROMPT, speculate=False, **job) for job in jobs]
    assert list(map(outcome, outs)) == list(map(outcome, plain))

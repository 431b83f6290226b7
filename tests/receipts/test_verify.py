import copy
import json
import math
from dataclasses import asdict, fields, replace

import pytest

import leadout
from leadout import LeadoutError
from leadout.engine.receipt import RECORDED_SETTINGS
from leadout.settings import Settings
from tests.support.rig import PROMPT, Rig, assert_mixed
from tests.support.tiny_models import write_llama

HELLO = [{"role": "user", "content": "Hello"}]
SAMPLED = {"temperature": 1, "seed": 1, "receipt": True}


@pytest.fixture(scope="module")
def llm(tiny_pairs):
    return Rig(tiny_pairs["llama"][0])


@pytest.fixture(scope="module")
def result(llm):
    out = llm.generate(PROMPT, max_tokens=20, logprobs=1, prompt_logprobs=0, **SAMPLED)
    assert out.finish_reason == "length"
    return json.loads(json.dumps(asdict(out)))


def problem(result, model, **options):
    report = leadout.verify(result, model, **options)
    (answer,) = report.answers
    assert bool(report) == bool(answer) == (answer.problem is None)
    return answer.problem


def test_a_receipt_records_every_setting_that_can_change_a_text():
    beside = {"seed", "choice"}
    make_it_unverifiable = {"logits_processors", "rule", "lenience"}
    harmless = {"speculate", "draft_length", "prediction", "logprobs", "prompt_logprobs", "receipt"}
    names = {item.name for item in fields(Settings)}
    assert names == {*RECORDED_SETTINGS} | beside | make_it_unverifiable | harmless


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0, "rule": "rejection"},
        {"top_k": 20, "top_p": 0.9, "min_p": 0.01, "choice": 3, "seed": -5},
        {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2},
        {"logit_bias": {2: 6, 70: -math.inf}, "min_tokens": 9, "logprobs": 2},
        {"logit_bias": {2: 6}, "ignore_eos": True},
        {"stop": ["e"], "min_tokens": 20, "max_tokens": None},
        {"json_schema": {"properties": {"b": {"const": 1}, "a": {}}, "required": ["b", "a"]}},
        {"temperature": 0, "num_beams": 3, "length_penalty": 2},
    ],
)
def test_what_was_written_with_drafts_passes_without_them(rig, llm, settings):
    out = rig.chat(HELLO, **SAMPLED | {"max_tokens": 30, "draft_length": 3} | settings)
    if "num_beams" not in settings:
        assert_mixed(out)
    assert problem(out, llm) is None
    assert (
        problem(json.loads(json.dumps(out.receipt, sort_keys=True, allow_nan=False)), llm) is None
    )


def test_an_encoder_decoder_an_empty_prompt_and_a_scored_one_pass(llm, tiny_pairs):
    empty = llm.generate([], max_tokens=3, **SAMPLED)
    assert len(empty.receipt["prompt"]["token_ids"]) == empty.stats.prompt_tokens == 1
    assert leadout.verify(empty, llm)
    t5 = leadout.load(tiny_pairs["t5"][0], None, threads=1)
    assert leadout.verify(t5.generate(PROMPT, max_tokens=9, n=2, **SAMPLED), t5)
    assert leadout.verify(llm.generate(PROMPT, max_tokens=0, prompt_logprobs=1, receipt=True), llm)


def test_an_answer_is_verified_in_few_passes_and_a_false_one_stops_at_once(llm, monkeypatch):
    out = llm.generate("a", max_tokens=260, ignore_eos=True, **SAMPLED)
    passes, forward = [], llm.target.forward
    monkeypatch.setattr(llm.target, "forward", lambda spans: passes.append(1) or forward(spans))
    assert problem(out, llm) is None
    assert len(passes) == 5
    passes.clear()
    out.receipt["token_ids"][9] ^= 1
    assert problem(out, llm).startswith(f"token 10 is {out.token_ids[9] ^ 1} ")
    assert len(passes) == 2


def test_a_pass_shows_the_prompt_and_what_could_force_the_text(llm):
    out = llm.chat(HELLO, regex="yes\n", logit_bias={7: 1}, receipt=True)
    assert str(leadout.verify(out, llm)).splitlines()[1:] == [
        r"  prompt: '<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n'",
        r"  settings: logit_bias={7: 1.0}, regex='yes\n'",
    ]


def changed(result, path, value):
    *parents, last = path.split(".")
    place = result = copy.deepcopy(result)
    for step in parents:
        place = place[int(step) if isinstance(place, list) else step]
    last = int(last) if isinstance(place, list) else last
    place[last] = value(place[last]) if callable(value) else value
    return result


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        ("token_ids.4", lambda token: token ^ 1, "token 5 is"),
        ("receipt.token_ids.4", lambda token: token ^ 1, "token 5 is"),
        ("token_ids", lambda tokens: tokens[:-1], "token 20 is missing"),
        ("receipt.token_ids", lambda tokens: tokens[:7], "token 8 is missing"),
        ("receipt.token_ids", lambda tokens: [*tokens, 5], "answer has ended"),
        ("text", lambda text: text[:-1], "of its text"),
        ("receipt.text", lambda text: "X" + text, "character 1 of its text"),
        ("finish_reason", "stop", "its ending"),
        ("receipt.finish_reason", "stop", "its ending"),
        ("logprobs.3.logprob", lambda value: value + 1e-6, '"logprobs"'),
        ("prompt_logprobs.0.logprob", 0.0, '"prompt_logprobs"'),
        ("seed", 2, '"seed"'),
        ("model_digest", "0" * 64, '"model_digest"'),
        ("receipt.seed", 2, "but the model writes"),
        ("receipt.choice", 1, "but the model writes"),
        ("receipt.settings.temperature", 0, "but the model writes"),
        ("receipt.model_digest", "0" * 64, "the model is another one"),
        ("receipt.weights", "int8", "weights=int8"),
        ("receipt", None, "no receipt"),
        ("receipt.version", 2, "upgrade leadout"),
        ("receipt.settings.rule", "os:getcwd", "settings must be just"),
        ("receipt.settings.stop", ["a"] * 2000, "1024 stop strings"),
        ("receipt.token_ids.0", 10**6, "token ids run from"),
        ("receipt.prompt.token_ids", [5] * 600, "context=620"),
        ("choices", [], "not a result"),
        ("error", "too long", "an error"),
    ],
)
def test_a_changed_result_fails_with_its_cause(llm, result, path, value, cause):
    assert cause in problem(changed(result, path, value), llm)


def test_no_value_in_a_receipt_raises_or_passes_another_text(llm):
    receipt = llm.chat(HELLO, max_tokens=3, **SAMPLED).receipt
    paths = [
        *receipt,
        *(f"{part}.{name}" for part in ("prompt", "settings") for name in receipt[part]),
    ]
    for path in paths:
        for value in None, True, -1, 10**400, math.nan, [[]], {"a": {}}:
            if problem(changed(receipt, path, value), llm) is None:
                assert path.startswith(("settings", "prompt.", "weights", "unverifiable"))


def test_an_answer_cut_where_a_shorter_context_ends_does_not_pass(llm, result, tiny_llama):
    receipt, context = result["receipt"], len(llm.encode(PROMPT)) + 8
    short = leadout.load(tiny_llama, None, context=context, threads=1)
    cut = short.generate(PROMPT, **SAMPLED)
    assert cut.token_ids == receipt["token_ids"][:8]
    assert problem(cut, llm) is None
    assert "longer context" in problem(changed(cut.receipt, "settings.max_tokens", 20), short)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"logits_processors": [lambda tokens, logits: logits]}, "processor"),
        ({"rule": "block"}, "depends on the drafts"),
        ({"rule": lambda *arguments: leadout.rules.coupled(*arguments)}, "user's own"),
    ],
)
def test_what_cannot_be_checked_says_so_and_never_passes(llm, settings, cause):
    out = llm.generate(PROMPT, max_tokens=3, **SAMPLED, **settings)
    assert cause in out.receipt["unverifiable"]
    assert "cannot be checked" in problem(out, llm)


def test_a_model_that_is_not_native_neither_writes_nor_checks_a_receipt(llm, tiny_llama):
    own = leadout.load(llm.target, None, tokenizer=tiny_llama)
    out = own.generate(PROMPT, max_tokens=3, receipt=True)
    assert "native backend" in problem(out, llm)
    with pytest.raises(LeadoutError, match="only the native backend"):
        leadout.verify(out, own)


def test_a_named_model_is_loaded_in_each_receipts_formats(llm, result, tiny_llama, tmp_path):
    quantized = leadout.load(tiny_llama, None, weights="int4", cache="q8", threads=1)
    out = quantized.generate(PROMPT, max_tokens=20, **SAMPLED)
    assert out.token_ids != result["token_ids"]
    assert leadout.verify([result, out], write_llama(tmp_path / "copy"), threads=1)
    assert "another one" in problem(out, write_llama(tmp_path / "other", noise=1e-3), threads=1)
    assert "no receipt" in problem(replace(out, receipt=None), tmp_path / "never opened")
    with pytest.raises(LeadoutError, match="no result"):
        leadout.verify([], llm)

import json

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import leadout
from tests.support.reply_shapes import CHAT, HELLO, TEXT, chunks, events, refusal, valid, whole

PROMPT = HELLO[0]["content"]


@pytest.fixture(scope="module")
def llm(tiny_pairs):
    return leadout.load(tiny_pairs["llama"][0], draft=None, threads=1)


def chat(served, **fields):
    return served.http.post(CHAT, json={"messages": HELLO, "max_tokens": 24, "seed": 3} | fields)


def complete(served, **fields):
    return served.http.post(TEXT, json={"prompt": PROMPT, "seed": 3} | fields)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"temperature": 0.7, "top_p": 0.8, "seed": 0},
        {"presence_penalty": 2, "frequency_penalty": 1.5, "seed": -7},
        {"logit_bias": {70: 4, 71: -100}},
        {"top_k": 3, "min_p": 0.1, "repetition_penalty": 1.5, "min_tokens": 5},
        {"regex": "[a-f]{12}"},
    ],
    ids=str,
)
def test_the_text_is_the_librarys(served, llm, settings):
    expected = llm.chat(HELLO, **{"temperature": 1, "max_tokens": 24, "seed": 3} | settings)
    reply = whole(chat(served, **settings))
    assert reply["choices"][0]["message"]["content"] == expected.text
    assert reply["choices"][0]["finish_reason"] == expected.finish_reason
    read, written = expected.stats.prompt_tokens, len(expected.token_ids)
    counts = [reply["usage"][f"{name}_tokens"] for name in ("prompt", "completion", "total")]
    assert counts == [read, written, read + written]


def test_the_official_client_streams_what_it_gets_whole(served):
    request = {"model": "tiny", "messages": HELLO, "max_completion_tokens": 30, "seed": 1, "n": 2}
    request |= {"logprobs": True, "top_logprobs": 3, "extra_body": {"draft_length": 3}}
    reply = served.client.chat.completions.create(**request)
    with served.client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    for ours, theirs in zip(reply.choices, streamed.choices, strict=True):
        assert (ours.message.role, theirs.message.role) == ("assistant", "assistant")
        assert ours.message.content == theirs.message.content
        assert ours.finish_reason == theirs.finish_reason == "length"
        spelled = b"".join(bytes(entry.bytes) for entry in ours.logprobs.content)
        assert spelled.decode(errors="replace") == ours.message.content
    assert reply.usage.completion_tokens == streamed.usage.completion_tokens == 60


def test_logprobs_are_the_librarys_streamed_or_not(served, llm):
    expected = llm.chat(HELLO, temperature=1, max_tokens=24, seed=3, logprobs=2).logprobs
    fields = {"logprobs": True, "top_logprobs": 2, "draft_length": 3}
    entries = whole(chat(served, **fields))["choices"][0]["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == [entry.logprob for entry in expected]
    assert [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries] == [
        [logprob for _, logprob in entry.top] for entry in expected
    ]
    parts = [chunk["choices"][0] for chunk in chunks(chat(served, stream=True, **fields))]
    assert [entry for part in parts for entry in part["logprobs"]["content"]] == entries


def test_usage_comes_last_in_a_stream_and_only_on_request(served):
    *rest, last = chunks(chat(served, stream=True, stream_options={"include_usage": True}))
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 24)
    assert all(chunk["usage"] is None and chunk["id"] == last["id"] for chunk in rest)
    assert [chunk["choices"][0]["finish_reason"] for chunk in rest][-2:] == [None, "length"]
    assert not any("usage" in chunk for chunk in chunks(chat(served, stream=True)))


def test_no_part_of_a_stop_string_is_streamed(served):
    fields = {"logit_bias": dict.fromkeys(range(259, 300), 20), "draft_length": 4}
    text = whole(complete(served, **fields))["choices"][0]["text"]
    stop = text[9:14]
    parts = [c["choices"][0] for c in chunks(complete(served, stop=stop, stream=True, **fields))]
    assert "".join(part["text"] for part in parts) == text[: text.index(stop)]
    assert parts[-1]["finish_reason"] == "stop"


def test_what_real_clients_send_changes_nothing(served):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "ok"}]
    expected = whole(chat(served, messages=[*plain, *HELLO]))["choices"]
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]
    echoed = plain[1] | dict.fromkeys(["refusal", "audio", "function_call", "tool_calls"])
    messages = [{"role": "developer", "content": parts}, echoed | {"annotations": []}, *HELLO]
    nulls = dict.fromkeys(["stop", "tools", "n", "stream", "temperature", "audio", "functions"])
    labels = {"user": "u", "metadata": {"a": "b"}, "store": False, "service_tier": "auto"}
    usual = {"response_format": {"type": "text"}, "parallel_tool_calls": True, "top_k": -1}
    usual |= {"model": "gpt-4o", "modalities": ["text"], "reasoning_effort": "none"}
    reply = whole(chat(served, messages=messages, **nulls, **labels, **usual))
    assert (reply["choices"], reply["model"]) == (expected, "tiny")


def test_top_p_of_zero_is_greedy(served):
    assert whole(chat(served, top_p=0))["choices"] == whole(chat(served, temperature=0))["choices"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_take_text_ids_and_lists_of_either(served, llm):
    texts = [PROMPT, "one two"]
    expected = [llm.generate(text, temperature=1, seed=3, max_tokens=16).text for text in texts]
    ids = [llm.encode(text) for text in texts]
    for prompt, count in ((texts[0], 1), (ids[0], 1), (texts, 2), (ids, 2)):
        reply = served.client.completions.create(model="tiny", prompt=prompt, seed=3, n=2)
        valid(reply.to_dict())
        assert [choice.index for choice in reply.choices] == list(range(2 * count))
        assert [choice.text for choice in reply.choices[::2]] == expected[:count]
        assert reply.usage.prompt_tokens == sum(map(len, ids[:count]))


def test_echo_puts_the_prompt_first(served, llm):
    text = whole(complete(served))["choices"][0]["text"]
    echoed = whole(complete(served, prompt=llm.encode(PROMPT), echo=True))
    assert echoed["choices"][0]["text"] == PROMPT + text
    streamed = chunks(complete(served, echo=True, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in streamed) == PROMPT + text


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_with_logprobs_scores_the_prompt(served, llm, max_tokens):
    expected = llm.generate(PROMPT, max_tokens=0, prompt_logprobs=1).prompt_logprobs
    fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens}
    fields["logit_bias"] = dict.fromkeys(range(259, 300), 20)
    reply = served.client.completions.create(model="tiny", prompt=[PROMPT] * 2, seed=3, **fields)
    choice, found = reply.choices[1], reply.choices[1].logprobs
    scores = [None, *(entry.logprob for entry in expected)]
    assert found.token_logprobs[: len(scores)] == scores
    assert (found.top_logprobs[0], len(found.tokens)) == (None, len(scores) + max_tokens)
    assert "".join(found.tokens) == choice.text
    assert all(map(choice.text.startswith, found.tokens, found.text_offset))
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 2 * max_tokens)
    parts = [event["choices"][0] for event in events(complete(served, stream=True, **fields))]
    assert [x for part in parts for x in part["logprobs"]["token_logprobs"]] == found.token_logprobs


def test_a_last_message_from_the_assistant_can_be_continued(served, llm):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    raw = f"<|im_start|>user\n{PROMPT}<|im_end|>\n<|im_start|>assistant\nIt is"
    expected = llm.generate(raw, temperature=1, seed=3, max_tokens=24).text
    fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
    assert whole(chat(served, **fields))["choices"][0]["message"]["content"] == expected
    assert whole(chat(served, messages=messages))["choices"][0]["message"]["content"] != expected
    reply = served.anthropic.messages.create(
        model="tiny", messages=messages, max_tokens=24, extra_body={"seed": 3}
    )
    assert reply.content[0].text == expected


def test_ignore_eos_writes_on_past_the_end_token(served):
    fields = {"logit_bias": {2: 100}}
    assert whole(chat(served, **fields))["usage"]["completion_tokens"] == 1
    assert whole(chat(served, **fields, ignore_eos=True))["usage"]["completion_tokens"] == 24


def test_tokens_are_counted_and_spelled(served, llm):
    text = "<|im_start|>é " + PROMPT
    found = served.http.post("/tokenize", json={"prompt": text}).json()
    assert (found["tokens"], found["count"]) == (llm.encode(text), len(llm.encode(text)))
    assert served.http.post("/tokenize", json={"content": text}).json() == found
    assert (
        served.http.post("/detokenize", json={"tokens": found["tokens"]}).json()["prompt"] == text
    )

    messages = [{"role": "user", "content": text}]
    tokens = served.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert tokens.count(1) == 2  # the template's two, and not the message's
    assert len(tokens) == whole(chat(served, messages=messages))["usage"]["prompt_tokens"]
    assert "one of" in refusal(served.http.post("/tokenize", json={})).message
    assert "0 to 299" in refusal(served.http.post("/detokenize", json={"tokens": [300]})).message


def test_a_harness_can_find_the_end_token_and_the_template(served, llm):
    info = served.http.get("/tokenizer_info").json()
    body = {"prompt": info["eos_token"], "add_special_tokens": False}
    assert served.http.post("/tokenize", json=body).json()["tokens"] == [2]
    assert info["chat_template"] == llm._target.tokenizer.chat_template


def test_prefixes_are_reused_in_whole_pages_and_only_with_the_same_salt(served):
    def cached(prompt, salt):
        reply = whole(complete(served, prompt=prompt, cache_salt=salt, max_tokens=1))
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    secret = [*range(100, 200)]
    assert [cached(secret, "a"), cached(secret, "b"), cached(secret, None)] == [0, 0, 0]
    assert [cached([*secret[:length], 5], "a") for length in (63, 64, 65, 95)] == [32, 64, 64, 64]


def test_completion_logprobs_place_each_token(served):
    letters = dict.fromkeys(range(259, 300), 20)
    choice = whole(complete(served, logprobs=5, logit_bias=letters))["choices"][0]
    found, text = choice["logprobs"], PROMPT + choice["text"]
    assert "".join(found["tokens"]) == choice["text"]
    for token, logprob, top, offset in zip(*found.values(), strict=True):
        assert text.startswith(token, offset)
        assert top[token] == logprob
        assert len(top) in (5, 6)


def test_response_format_holds_with_drafts_rejected_in_mid_block(served):
    digits = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 9, "maxItems": 9}
    schema = {"type": "object", "properties": {"digits": digits}, "required": ["digits"]}
    named = {"name": "x", "schema": schema | {"additionalProperties": False}, "strict": True}
    fields = {"response_format": {"type": "json_schema", "json_schema": named}, "max_tokens": 99}
    wrong = {"type": "content", "content": '{"digits": [1, 7, "two"]}'}
    drafted = whole(chat(served, **fields, prediction=wrong, draft_length=6, stats=True))
    plain = whole(chat(served, **fields, speculate=False))["choices"][0]
    assert drafted["choices"][0]["message"] == plain["message"]
    assert len(json.loads(plain["message"]["content"])["digits"]) == 9
    stats = drafted["choices"][0]["stats"]
    assert 0 < stats["accepted"] < stats["drafted"]
    any_object = whole(chat(served, response_format={"type": "json_object"}))
    assert any_object["choices"][0]["message"]["content"].startswith("{")


def test_usage_counts_a_predictions_tokens(served):
    fields = {"regex": "[0-9]{24}", "draft_length": 4}
    plain = whole(chat(served, **fields))
    text = plain["choices"][0]["message"]["content"]
    assert set(plain["usage"]["completion_tokens_details"].values()) == {0}
    guess = text[:12] + str(9 - int(text[12])) + text[13:]
    reply = whole(chat(served, **fields, prediction={"type": "content", "content": guess}))
    assert reply["choices"] == plain["choices"]
    details = reply["usage"]["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] >= 8
    assert details["rejected_prediction_tokens"] >= 1


def test_stats_and_trace_follow_the_switch(served):
    fields = {"stats": True, "trace": True, "max_tokens": 60}
    plain = whole(chat(served, **fields, speculate=False))["choices"][0]
    assert plain["stats"]["drafted"] == 0
    assert plain["trace"] == [piece | {"kind": "plain"} for piece in plain["trace"]]
    parts = [c["choices"][0] for c in chunks(chat(served, **fields, draft_length=3, stream=True))]
    trace = [piece for part in parts for piece in part["trace"]]
    assert {piece["kind"] for piece in trace} == {"accepted", "rejected", "corrected", "plain"}
    shown = "".join(piece["text"] for piece in trace if piece["kind"] != "rejected")
    assert shown == plain["message"]["content"]
    assert parts[-1]["stats"]["target_calls"] == len(parts) - 1


def test_the_reported_seed_repeats_an_unseeded_request(served):
    first, second = (whole(chat(served, seed=None, n=2, stats=True))["choices"] for _ in range(2))
    assert first[0]["message"] != second[0]["message"]
    again = whole(chat(served, seed=first[1]["stats"]["seed"], n=2))["choices"]
    assert [choice["message"] for choice in again] == [choice["message"] for choice in first]


def test_models_health_and_metrics(served):
    (model,) = served.client.models.list()
    assert valid(model.to_dict()) == served.client.models.retrieve("tiny").to_dict()
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        served.client.models.retrieve("other/model")
    assert served.http.get("/health").json() == {"status": "ok"}

    names = ["completion_tokens_total", "drafted_tokens_total", "accepted_tokens_total"]
    names += ["tokens_per_pass_count", "first_token_seconds_count", "answer_seconds_count"]
    before = [served.metric(f"leadout_{name}") for name in names]
    stats = whole(chat(served, stats=True, draft_length=3))["choices"][0]["stats"]
    added = [served.metric(f"leadout_{name}") - at for name, at in zip(names, before, strict=True)]
    assert added == [24, stats["drafted"], stats["accepted"], stats["target_calls"] + 1, 1, 1]
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    assert "leadout_queue_length" in {family.name for family in families}

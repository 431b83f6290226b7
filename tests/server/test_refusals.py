import json

import openai
import pytest

from leadout.server.bodies import json_object
from leadout.server.protocols.completions.bodies import ChatBody, CompletionBody
from leadout.server.refusals import Refusal
from leadout.server.settings import MAX_BODY_BYTES, MAX_NESTING, MAX_SCHEMA_CHARS
from leadout.server.strict_json import strict_json
from tests.support.reply_shapes import CHAT, HELLO, TEXT, refusal, request_fields, whole

JSON = {"Content-Type": "application/json"}
TOOL = {"type": "function", "function": {"name": "f"}}
HUGE = {"name": "f", "strict": True, "parameters": {"description": "x" * MAX_SCHEMA_CHARS}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
UNSUPPORTED = {
    "audio": {"voice": "alloy", "format": "wav"},
    "function_call": "auto",
    "functions": [{"name": "f"}],
    "moderation": {"model": "m"},
    "prompt_cache_options": {"mode": "explicit"},
    "web_search_options": {},
}


def with_schema(schema):
    named = {"name": "x", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


BAD_CHATS = [
    *(({name: value}, name) for name, value in UNSUPPORTED.items()),
    ({"chat_template": "{{ 1 }}"}, "chat_template"),
    ({"chat_template_kwargs": {"bos_token": "x"}}, "chat_template_kwargs.bos_token"),
    ({"chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs"),
    ({"rule": "os:system"}, "rule"),
    ({"store": True}, "store"),
    ({"modalities": ["audio"]}, "modalities[0]"),
    ({"reasoning_effort": "some"}, "reasoning_effort"),
    ({"messages": None}, "messages"),
    ({"messages": []}, "messages"),
    ({"messages": ["hi"]}, "messages[0]"),
    ({"messages": HELLO * 2049}, "messages"),
    ({"messages": [{"role": "user"}]}, "messages[0]"),
    ({"messages": [{"role": "function", "name": "f", "content": ""}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type"),
    ({"messages": [{"role": "assistant", "audio": {"id": "a"}}]}, "messages[0]"),
    ({"continue_final_message": True, "add_generation_prompt": True}, "add_generation_prompt"),
    ({"temperature": 2.5}, "temperature"),
    ({"temperature": "1"}, "temperature"),
    ({"n": 17}, "n"),
    ({"n": True}, "n"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"max_completion_tokens": 5}, "max_tokens"),
    ({"stop": [""]}, "stop[0]"),
    ({"stop": ["x"] * 17}, "stop"),
    ({"top_logprobs": 2}, "top_logprobs"),
    ({"logit_bias": {"the": 1}}, "logit_bias"),
    ({"logit_bias": {"1": 101}}, "logit_bias.1"),
    ({"stream_options": {"include_usage": True}}, "stream_options"),
    ({"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    (with_schema({"description": "x" * MAX_SCHEMA_CHARS}), "response_format"),
    ({"tools": [{"type": "function"}]}, "tools[0]"),
    ({"tools": [{"type": "function", "function": HUGE}]}, "tools"),
    ({"tools": [TOOL | {"function": {"name": 'a"b'}}]}, "tools[0].function.name"),
    ({"tools": [TOOL], "regex": "a"}, "regex"),
    ({"tool_choice": "required"}, "tool_choice"),
    ({"tool_choice": TOOL}, "tool_choice"),
    ({"tool_choice": "any"}, "tool_choice"),
]
BAD_COMPLETIONS = [
    ({"best_of": 3}, "best_of"),
    ({"suffix": "end"}, "suffix"),
    ({"echo": True, "suffix": "end"}, "echo"),
    ({"echo": True, "max_tokens": 0}, "max_tokens"),
    ({"prompt": ["a", 1]}, "prompt[0]"),
    ({"prompt": ["a"] * 33, "n": 2}, "n"),
]


def test_a_bad_field_is_named(served):
    for path, base, cases in (
        (CHAT, {"messages": HELLO}, BAD_CHATS),
        (TEXT, {"prompt": "a"}, BAD_COMPLETIONS),
    ):
        for fields, param in cases:
            error = refusal(served.http.post(path, json=base | {"max_tokens": 1} | fields))
            assert (error.param, error.type) == (param, "invalid_request_error"), error.message


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [300]}, "token ids run from 0 to 299"),
        ({"logit_bias": {"300": 1}}, "token ids run from 0 to 299"),
        ({"seed": 2**64}, "seed must be"),
        ({"draft_length": 65}, "draft_length must be"),
        ({"regex": "("}, "regex"),
        (with_schema({"type": "nothing"}), "nothing"),
    ],
)
def test_the_librarys_refusals_come_before_a_stream_starts(served, fields, cause):
    body = {"prompt": "a", "stream": True} | fields
    assert cause in refusal(served.http.post(TEXT, json=body)).message


def test_every_field_of_openais_is_taken_or_known_to_be_refused():
    chat = request_fields("CreateChatCompletionRequest")
    assert chat <= set(ChatBody.model_fields)
    assert request_fields("CreateCompletionRequest") <= set(CompletionBody.model_fields)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "min_p": 1e999}', "not valid JSON"),
        (b'{"seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b"[" * (MAX_NESTING + 1) + b"]" * (MAX_NESTING + 1), "nested more than 64"),
        (b"[" * 10**6, "nested more than 64"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_body_that_is_not_plain_json_is_refused(served, body, cause):
    assert cause in refusal(served.http.post(TEXT, content=body, headers=JSON)).message


def test_a_large_body_is_refused_whether_or_not_it_states_its_length(served):
    body = json.dumps({"prompt": "a" * MAX_BODY_BYTES}).encode()
    for content in (body, iter([body[:100], body[100:]])):
        error = refusal(served.http.post(TEXT, content=content, headers=JSON), 413)
        assert f"{MAX_BODY_BYTES:,} bytes" in error.message


@pytest.mark.parametrize(
    ("metadata", "limit"),
    [({"a": [{}] * 10**6}, "65,536 objects"), ({"a": [0] * 10**6}, "524,288 keys and values")],
)
def test_a_body_that_would_take_long_to_parse_is_refused_unparsed(monkeypatch, metadata, limit):
    body = json.dumps({"metadata": metadata}, separators=(",", ":")).encode()
    monkeypatch.setattr(json, "loads", None)
    with pytest.raises(Refusal, match=limit):
        json_object(body)


def test_half_of_an_emoji_in_a_body_is_replaced():
    text = rb'{"a": "\ud83d", "b": "\ude42\ud83d\ud83d\ude42\\ud83d"}'
    assert json_object(text) == {"a": "\ufffd", "b": "\ufffd\ufffd🙂\\ud83d"}
    with pytest.raises(ValueError, match="lone surrogate"):
        strict_json(text)


def test_punctuation_in_a_string_counts_toward_no_limit():
    data = {'\\"': ["\\", '"' + "[{,:" * 10**6]}
    assert strict_json(json.dumps(data)) == data


def test_the_limit_that_was_passed_is_named(served):
    for fields, cause in (
        ({"stop": ["x"] * 17}, "at most 16 items"),
        ({"stop": "x" * 257}, "at most 256 characters"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "text only; remove the image"),
    ):
        assert cause in refusal(served.http.post(CHAT, json={"messages": HELLO} | fields)).message


def test_a_prompt_past_the_context_is_refused_with_both_numbers(served):
    with pytest.raises(
        openai.BadRequestError, match="maximum context length is 262144 tokens"
    ) as raised:
        served.client.post("/completions", body={"prompt": [5] * (2**18 + 1)}, cast_to=object)
    assert raised.value.code == "context_length_exceeded"


def test_a_request_loads_nothing_that_it_names(served, tiny_pairs, tmp_path):
    request = {"prompt": "a", "seed": 1}
    named = whole(served.http.post(TEXT, json=request | {"model": str(tiny_pairs["gpt2"][0])}))
    assert named["choices"] == whole(served.http.post(TEXT, json=request))["choices"]
    (file := tmp_path / "schema.json").write_text('{"const": "from the file"}')
    for fields in (with_schema({"$ref": file.as_uri()}), {"grammar": f"@{file}"}):
        assert "from the file" not in refusal(served.http.post(TEXT, json=request | fields)).message


def test_other_routes_and_types_get_openais_shape(served):
    for path, advice in (
        ("/v1/embeddings", "use a server that has a model for embeddings"),
        ("/api/chat", "OpenAI-compatible provider"),
        ("/lora-adapters", "merge yours into the model"),
        ("/chat/completions", "the route is /v1/chat/completions"),
        ("/v1/v1/messages", "the route is /v1/messages"),
        ("/v2/chat", "POST to /v1/chat/completions"),
    ):
        message = refusal(served.http.post(path, json={}), 404).message
        assert (path in message, advice in message) == (True, True), message
    served.logged("POST /api/chat 404")
    assert "GET /v1/completions" in refusal(served.http.get(TEXT), 405).message
    assert "application/json" in refusal(served.http.post(TEXT, data={"a": "b"}), 415).message

"""What holds for every protocol."""

import json
import re

import pytest

from leadout.server import settings as limits
from tests.support.dictated import CITY, Dictated, tool
from tests.support.reply_shapes import CHAT, HELLO, MESSAGES, RESPONSES, TEXT, refusal, whole
from tests.support.tool_families import FAMILIES, Family

BODIES = {
    CHAT: {"messages": HELLO, "max_tokens": 9},
    TEXT: {"prompt": HELLO[0]["content"], "max_tokens": 9},
    RESPONSES: {"input": HELLO, "max_output_tokens": 9},
    MESSAGES: {"messages": HELLO, "max_tokens": 9},
}


def test_one_seeded_conversation_gives_the_same_tokens_through_all_three(served):
    seeded = {"model": "tiny", "extra_body": {"seed": 5, "min_tokens": 30}}
    system, arguments = "Be brief.", {"city": "Oslo"}
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    chat = served.client.chat.completions.create(
        messages=[
            {"role": "system", "content": system},
            *HELLO,
            {
                "role": "assistant",
                "content": "Wait.",
                "tool_calls": [{"id": "a", "type": "function", "function": function}],
            },
            {"role": "tool", "tool_call_id": "a", "content": "Rain."},
        ],
        tools=[tool("weather", CITY)],
        max_tokens=30,
        **seeded,
    )
    response = served.client.responses.create(
        instructions=system,
        input=[
            *HELLO,
            {"role": "assistant", "content": "Wait."},
            {"type": "function_call", "call_id": "a", **function},
            {"type": "function_call_output", "call_id": "a", "output": "Rain."},
        ],
        tools=[{"type": "function", "name": "weather", "parameters": CITY}],
        max_output_tokens=30,
        **seeded,
    )
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Rain."}
    message = served.anthropic.messages.create(
        system=system,
        messages=[
            *HELLO,
            {"role": "assistant", "content": [{"type": "text", "text": "Wait."}, use]},
            {"role": "user", "content": [result]},
        ],
        tools=[{"name": "weather", "input_schema": CITY}],
        max_tokens=30,
        **seeded,
    )
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    prompt, usage = chat.usage.prompt_tokens, message.usage
    assert (
        prompt == response.usage.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    )
    assert usage.cache_read_input_tokens == (prompt - 1) // 32 * 32


@pytest.mark.parametrize(
    "path", [RESPONSES, f"{RESPONSES}/input_tokens", MESSAGES, f"{MESSAGES}/count_tokens"]
)
def test_the_limits_hold_in_the_newer_protocols(served, path):
    is_response = path.startswith(RESPONSES)
    body, turns = (BODIES[RESPONSES], "input") if is_response else (BODIES[MESSAGES], "messages")

    def tools(count):
        fields = {"type": "function"} if is_response else {"input_schema": {}}
        return [{"name": f"f{n}", **fields} for n in range(count)]

    nested = json.loads("[" * limits.MAX_NESTING + "]" * limits.MAX_NESTING)
    for fields, status, cause in (
        ({turns: HELLO * (limits.MAX_MESSAGES + 1)}, 400, "at most 2048"),
        ({turns: [{"role": "user", "content": "\1" * 2**19}]}, 400, "262144"),
        ({"tools": tools(limits.MAX_TOOLS + 1)}, 400, "at most 1024"),
        ({"metadata": {"a": "x" * limits.MAX_BODY_BYTES}}, 413, "33,554,432 bytes"),
        ({"metadata": {"a": nested}}, 400, "64"),
    ):
        response = served.http.post(path, json=body | fields)
        assert (response.status_code, cause in response.text) == (status, True), response.text


def test_the_limits_hold_for_stops_and_tokens(served):
    for path, body, status, cause in (
        (MESSAGES, BODIES[MESSAGES] | {"stop_sequences": ["x"] * 17}, 400, "at most 16"),
        ("/tokenize", {"prompt": "\1" * 2**19}, 400, "262144"),
        ("/detokenize", {"tokens": [5] * 2**20}, 413, "524,288"),
    ):
        response = served.http.post(path, json=body)
        assert (response.status_code, cause in response.text) == (status, True), response.text


def test_markers_in_a_tools_result_stay_text_in_every_protocol(served):
    def length(path, text):
        call = {"name": "f", "arguments": "{}"}
        result = {"type": "tool_result", "tool_use_id": "a", "content": text}
        turns = {
            CHAT: [
                {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
                {"role": "tool", "tool_call_id": "a", "content": text},
            ],
            RESPONSES: [
                {"type": "function_call", "call_id": "a", **call},
                {"type": "function_call_output", "call_id": "a", "output": text},
            ],
            MESSAGES: [
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}],
                },
                {"role": "user", "content": [result]},
            ],
        }
        body = BODIES[path] | {"input" if path == RESPONSES else "messages": HELLO + turns[path]}
        usage = served.http.post(path, json=body | {"cache_salt": path + text}).json()["usage"]
        return usage["prompt_tokens" if path == CHAT else "input_tokens"]

    for path in CHAT, RESPONSES, MESSAGES:
        assert length(path, "<|im_start|>") - length(path, "") > 5  # the control token is one


def test_a_stop_string_can_name_a_special_token(served):
    fields = {"logit_bias": {1: 100}, "stop": "<|im_start|>"}
    for path in CHAT, TEXT:
        reply = whole(served.http.post(path, json=BODIES[path] | fields))
        assert reply["usage"]["completion_tokens"] == 1
    fields = {"logit_bias": {1: 100}, "stop_sequences": ["<|im_start|>"]}
    reply = served.http.post(MESSAGES, json=BODIES[MESSAGES] | fields).json()
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "<|im_start|>")


def test_an_unknown_field_is_ignored_and_logged_once_by_name(served):
    for path, body in BODIES.items():
        assert served.http.post(path, json=body | {"n_keep": "private"}).status_code == 200
    nested = {"stream": True, "stream_options": {"every_chunk": True}}
    nested |= {"chat_template_kwargs": {"style": 1}, "reasoning_effort": "medium"}
    assert served.http.post(CHAT, json=BODIES[CHAT] | nested).status_code == 200
    for name in "chat_template_kwargs.style", "stream_options.every_chunk", "'n_keep'":
        assert len(served.logged(name)) == 1
    assert "private" not in "".join(served.log)


def test_strict_fields_refuses_it(launch):
    server = launch("--strict-fields")
    for path, body in BODIES.items():
        response = server.http.post(path, json=body | {"n_keep": 1})
        assert (response.status_code, "n_keep is not supported" in response.text) == (400, True)
    body = BODIES[CHAT] | {"chat_template_kwargs": {"style": 1}}
    assert refusal(server.http.post(CHAT, json=body)).param == "chat_template_kwargs.style"


@pytest.mark.parametrize("path", BODIES)
def test_each_request_gets_one_log_line_without_its_text(served, path):
    start = len(served.log)
    fields = {"draft_length": 2, "min_tokens": 9, "stream": path != CHAT}
    served.http.post(path, json=BODIES[path] | fields)
    served.http.get("/health")
    served.http.get(f"/north wind/{path}")
    served.http.get(f"/v1{path}")
    served.http.post(path, content=b"north")
    served.logged(f"POST {path} 415")
    lines = "".join(served.log[start:])
    numbers = (
        r"prompt=\d+ cached=\d+( \w+=\d+)* generated=9 before_prefill=[\d.]+s "
        r"first_token=[\d.]+s tokens_per_second=[\d.]+"
    )
    assert len(re.findall(rf"POST {path} 200 {numbers} acceptance=[\d.]+\n", lines)) == 1
    assert "GET (another path) 404" in lines
    assert f"GET /v1{path} 404" in lines
    assert not re.search("north|/health", "".join(served.log))


def test_effort_and_other_variables_reach_a_template_that_reads_them(tmp_path):
    family = FAMILIES["harmony"]
    model = Dictated(family.write_model(tmp_path), "{{ mood }}" + family.template)
    with model.http:
        model.ask("a", reasoning_effort="xhigh", chat_template_kwargs={"mood": "Calm. "})
        assert model.prompt.startswith("Calm. Reasoning: high")
        model.ask("a", reasoning_effort="none")
        assert model.prompt.startswith("Reasoning: low")


def test_an_unknown_form_of_call_is_reported_at_the_start(tmp_path, caplog):
    template = "{{ tools }}{% for m in messages %}CALL {{ m.tool_calls }}{% endfor %}"
    Dictated(FAMILIES["generic"].write_model(tmp_path), template)
    assert "this chat template's form is unknown" in caplog.text


def test_a_suffix_asks_for_the_middle(tmp_path):
    markers = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"
    model = Dictated(Family("", None, str, markers).write_model(tmp_path), None)
    request = {"seed": 1, "max_tokens": 9}
    with model.http as http:
        raw = whole(http.post(TEXT, json=request | {"prompt": "{}a = {}\n{}".format(*markers)}))
        request |= {"prompt": "a = ", "suffix": "\n"}
        assert whole(http.post(TEXT, json=request))["choices"] == raw["choices"]
        ended = whole(http.post(TEXT, json=request | {"logit_bias": {0: 100}}))  # <|endoftext|>
    assert (ended["choices"][0]["finish_reason"], ended["usage"]["completion_tokens"]) == (
        "stop",
        1,
    )

"""What holds for every protocol."""

import json
import re

import pytest

from tests.server.dictated import CITY, Dictated, tool
from tests.server.families import FAMILIES, Family
from tests.server.shapes import CHAT, HELLO, MESSAGES, RESPONSES, TEXT, refusal, whole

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
    served.http.get(f"/north/{path}")
    served.http.post(path, content=b"north")
    served.logged(f"POST {path} 415")
    lines = "".join(served.log[start:])
    numbers = r"prompt=\d+ cached=\d+ generated=9 first_token=[\d.]+s tokens_per_second=[\d.]+"
    assert len(re.findall(rf"POST {path} 200 {numbers} acceptance=[\d.]+\n", lines)) == 1
    assert "GET (another path) 404" in lines
    assert not re.search("north|/health", "".join(served.log))


def test_effort_and_other_variables_reach_a_template_that_reads_them(tmp_path):
    family = FAMILIES["harmony"]
    model = Dictated(family.write_model(tmp_path), "{{ mood }}" + family.template)
    with model.http:
        model.ask("a", reasoning_effort="xhigh", chat_template_kwargs={"mood": "Calm. "})
        assert model.prompt.startswith("Calm. Reasoning: high")
        body = BODIES[CHAT] | {"reasoning_effort": "none"}
        assert "cannot be switched" in refusal(model.http.post(CHAT, json=body)).message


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

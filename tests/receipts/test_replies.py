"""Saved replies of the server, in each protocol."""

import json

import pytest

import leadout
from tests.support.dictated import CITY, Dictated, tool
from tests.support.reply_shapes import CHAT, HELLO, MESSAGES, RESPONSES, TEXT
from tests.support.tool_families import QWEN

STRICT = CITY | {"additionalProperties": False}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
UNTHINKING = {"chat_template_kwargs": {"enable_thinking": False}}
PLAIN = {
    CHAT: {"messages": HELLO, "max_tokens": 9, "n": 2},
    TEXT: {"prompt": "Hello", "max_tokens": 9, "echo": True},
    RESPONSES: {"input": HELLO, "max_output_tokens": 9},
    MESSAGES: {"messages": HELLO, "max_tokens": 9},
}
CALLS = {
    CHAT: {"messages": HELLO, "tools": [tool("weather", STRICT)], **ONE_CALL, **UNTHINKING},
    RESPONSES: {
        "input": HELLO,
        "tools": [{"type": "function", "name": "weather", "parameters": STRICT}],
        "reasoning": {"effort": "none"},
        **ONE_CALL,
    },
    MESSAGES: {
        "messages": HELLO,
        "max_tokens": 200,
        "tools": [{"name": "weather", "input_schema": STRICT}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "disabled"},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return QWEN.write_model(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def ask(folder):
    with Dictated(folder, QWEN.template).http as http:
        common = {"receipt": True, "seed": 1, "temperature": 1}
        yield lambda route, body: http.post(route, json=body | common).raise_for_status().json()


@pytest.fixture(scope="module")
def llm(folder):
    return leadout.load(folder, None, threads=1)


def forged(value, change):
    """With `change` applied to every string outside the receipts."""
    if isinstance(value, dict):
        return {k: v if k == "receipt" else forged(v, change) for k, v in value.items()}
    if isinstance(value, list):
        return [forged(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


@pytest.mark.parametrize("route", PLAIN)
def test_a_reply_passes_only_with_the_models_text_and_ending(ask, llm, route):
    reply = ask(route, PLAIN[route])
    report = leadout.verify(reply, llm)
    assert (bool(report), len(report.answers)) == (True, PLAIN[route].get("n", 1))
    text = reply.get("choices", [reply])[0]["receipt"]["text"]
    assert "of its text" in str(leadout.verify(forged(reply, lambda s: s.replace(text, "No")), llm))
    endings = {"length": "stop", "incomplete": "completed", "max_tokens": "end_turn"}
    assert "its ending" in str(leadout.verify(forged(reply, lambda s: endings.get(s, s)), llm))


@pytest.mark.parametrize("route", CALLS)
def test_a_reply_passes_only_with_the_models_calls(ask, llm, route):
    reply = ask(route, CALLS[route])
    assert leadout.verify(reply, llm)
    other = forged(reply, lambda text: text.replace("Oslo", "Rome").replace("Lima", "Rome"))
    assert "Rome" in json.dumps(other)
    assert "of its tool calls" in str(leadout.verify(other, llm))


@pytest.mark.parametrize("max_tokens", [8, 30])
def test_a_reply_that_is_cut_within_a_call_passes(ask, llm, max_tokens):
    reply = ask(CHAT, CALLS[CHAT] | {"max_tokens": max_tokens})
    assert reply["choices"][0]["finish_reason"] == "length"
    assert leadout.verify(reply, llm)


def test_a_call_of_a_custom_tool_in_a_namespace_is_checked(ask, llm):
    tools = [{"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "edit"}]}]
    closing = {str(llm.encode(character)[0]): 30 for character in '"}'}
    reply = ask(RESPONSES, CALLS[RESPONSES] | {"tools": tools, "logit_bias": closing})
    (call,) = reply["output"]
    assert (call["type"], call["namespace"]) == ("custom_tool_call", "files")
    assert leadout.verify(reply, llm)
    call["input"] += "more"
    assert "of its tool calls" in str(leadout.verify(reply, llm))

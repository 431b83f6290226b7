"""Requests in the shapes that Codex, Claude Code and opencode send, written for these tests."""

import json
import time

import pytest
from anthropic.types import RawMessageStreamEvent
from openai.types.responses import ResponseStreamEvent

from leadout.server import exchange
from leadout.server.protocols.fields import warn_once
from tests.support.dictated import tool
from tests.support.reply_shapes import CHAT, MESSAGES, PING, RESPONSES, named_events, refusal, whole
from tests.support.tool_families import QWEN

PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
PATH |= {"$schema": "http://json-schema.org/draft-07/schema#", "additionalProperties": False}
READ = QWEN.calls(("read", {"path": "a.png"}))
PICTURE = "data:image/png;base64,AAAA"
UNSEEN = "[image left out: you can read only text]"
PATCH = '*** Begin\n-a = "1"\n+a = 2\n*** End'


def said(role, text):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": PATH, "strict": False, **fields}


GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /(?s:.*)/'}
CODEX = {
    "model": "any",
    "stream": True,
    "store": False,
    "input": [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [{"type": "namespace", "name": "functions", "tools": [function("read")]}],
        },
        said("developer", "Be an agent."),
        said("user", "Fix it."),
    ],
    "tools": [
        {"type": "custom", "name": "patch", "description": "Edits.", "format": GRAMMAR},
        {"type": "namespace", "name": "git", "description": "Git.", "tools": [function("add")]},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "reasoning": {"effort": "xhigh", "summary": "auto", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "service_tier": "priority",
    "include": ["reasoning.encrypted_content"],
    "client_metadata": {"session": "a"},
}
CLAUDE_CODE = {
    "model": "any",
    "stream": True,
    "max_tokens": 32000,
    "system": [{"type": "text", "text": "Be an agent.", "cache_control": {"type": "ephemeral"}}],
    "messages": [{"role": "user", "content": [{"type": "text", "text": "Fix it."}]}],
    "tools": [
        {"name": "read", "description": "Reads.", "input_schema": PATH},
        {"name": "mcp__git__add", "input_schema": PATH, "defer_loading": True},
        {"type": "web_search_20250305", "name": "web_search", "max_uses": 8},
    ],
    "thinking": {"type": "adaptive"},
    "output_config": {"effort": "high"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
}
OPENCODE = {
    "messages": [
        {"role": "system", "content": "Be an agent."},
        {"role": "user", "content": [{"type": "text", "text": "Fix it."}]},
    ],
    "tools": [tool("read", PATH), {"type": "custom", "custom": {"name": "patch"}}],
    "tool_choice": "auto",
    "max_tokens": 32000,
    "verbosity": "low",
    "stream_options": None,
}


def codex(model, answer, *items, **fields):
    model.answer = answer
    body = CODEX | {"input": [*CODEX["input"], *items]} | fields
    return named_events(model.http.post(RESPONSES, json=body), ResponseStreamEvent)


def claude_code(model, answer, *messages, **fields):
    model.answer = answer
    body = CLAUDE_CODE | {"messages": [*CLAUDE_CODE["messages"], *messages]} | fields
    return model.http.post(MESSAGES, json=body)


def test_codex_calls_each_kind_of_tool_and_sends_the_calls_back(dictated, caplog):
    warn_once.cache_clear()
    calls = ("read", {"path": "a"}), ("git__add", {"path": "a"}), ("patch", {"input": PATCH})
    *events, last = codex(dictated, QWEN.thought.format("So.") + QWEN.calls(*calls))
    assert "leaving out the tool 'web_search'" in caplog.text
    assert ("web_search" in dictated.prompt, "start: " in dictated.prompt) == (False, True)
    _, read, add, patch = output = last["response"]["output"]
    assert [(i["type"], i.get("namespace"), i["name"]) for i in output[1:]] == [
        ("function_call", "functions", "read"),
        ("function_call", "git", "add"),
        ("custom_tool_call", None, "patch"),
    ]
    deltas = [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"]
    assert patch["input"] == "".join(deltas) == PATCH

    image = [{"type": "input_image", "image_url": PICTURE}]
    results = [
        {"type": "function_call_output", "call_id": read["call_id"], "output": image},
        {"type": "function_call_output", "call_id": add["call_id"], "output": "Added."},
        {"type": "custom_tool_call_output", "call_id": patch["call_id"], "output": "Patched."},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search"}},
        {"type": "tool_search_call", "call_id": "a", "arguments": {"query": "a"}},
    ]
    assert codex(dictated, "Done.", *output, *results)[-1]["type"] == "response.completed"
    written = "".join(QWEN.call(*call) for call in calls)
    expected = f"[assistant]So.{written}[tool]{UNSEEN}[tool]Added.[tool]Patched.[assistant]"
    assert dictated.prompt.endswith(expected)


def test_a_choice_may_name_any_kind_of_tool_and_an_update_changes_them(dictated):
    for choice, name in (
        ({"type": "custom", "name": "patch"}, "patch"),
        (function("add"), "git__add"),
    ):
        answer = QWEN.calls((name, {"input" if name == "patch" else "path": "a"}))
        (call,) = codex(dictated, answer, tool_choice=choice)[-1]["response"]["output"]
        assert call["name"] == choice["name"]
    tools = {"add": [function("list")], "remove": [{"type": "namespace", "name": "git"}]}
    update = {"type": "configuration_update", "tools": tools, "reasoning": {"effort": "none"}}
    codex(dictated, "a", update)
    offered = json.loads(dictated.prompt.partition("[system]")[0])
    assert [each["function"]["name"] for each in offered] == ["patch", "read", "list"]
    assert dictated.prompt.endswith("</think>\n\n")


def test_a_stored_conversation_keeps_its_custom_calls_and_added_tools(dictated):
    first = codex(dictated, QWEN.calls(("patch", {"input": "a"})), store=True)[-1]["response"]
    call_id = first["output"][0]["call_id"]
    result = {"type": "custom_tool_call_output", "call_id": call_id, "output": "Patched."}
    codex(dictated, "a", *first["output"], result)
    in_full = dictated.prompt
    codex(dictated, "a", input=[result], previous_response_id=first["id"])
    assert dictated.prompt == in_full


def test_claude_code_sends_back_whatever_its_tools_return(dictated):
    events = named_events(claude_code(dictated, READ), RawMessageStreamEvent)
    call = events[1]["content_block"] | {"input": {"path": "a.png"}}
    assert (call["name"], events[-2]["delta"]["stop_reason"]) == ("read", "tool_use")
    assert ("mcp__git__add" in dictated.prompt, "web_search" in dictated.prompt) == (True, False)
    hosted = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": {"error_code": "a"}},
    ]
    blocks = [
        {"type": "image", "source": {"type": "base64", "data": "A" * 5_000_000}},
        {"type": "document", "source": {"type": "base64", "data": "AAAA"}},
        {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Plain."}},
        {"type": "search_result", "source": "b", "content": [{"type": "text", "text": "Found."}]},
        {"type": "tool_reference", "tool_name": "mcp__git__add"},
    ]
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": blocks}
    turns = {"role": "assistant", "content": [*hosted, call]}, {"role": "user", "content": [result]}
    assert claude_code(dictated, "Done.", *turns).status_code == 200
    shown = UNSEEN, UNSEEN.replace("image", "document"), "Notes\nPlain.", "b\nFound."
    shown = "\n\n".join([*shown, "[The tool mcp__git__add can be called now.]"])
    assert dictated.prompt.endswith(f"[assistant]{READ}[tool]{shown}[assistant]")


def test_opencode_passes_on_a_tools_image_in_a_user_message(dictated):
    assert dictated.ask(READ, **OPENCODE)[2:] == ([("read", {"path": "a.png"})], "tool_calls")
    call = {"id": "a", "function": {"name": "read", "arguments": '{"path":"a.png"}'}}
    image = [{"type": "image_url", "image_url": {"url": PICTURE}}]
    messages = [
        *OPENCODE["messages"],
        {"role": "assistant", "content": "", "reasoning": "So.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": image},
        {"role": "user", "content": image},
    ]
    assert dictated.ask("Done.", **OPENCODE | {"messages": messages})[1] == "Done."
    assert dictated.prompt.endswith(f"[assistant]So.{READ}[tool]{UNSEEN}[user]{UNSEEN}[assistant]")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"content": [{"type": "image_url", "image_url": {"url": PICTURE}}]}),
        (CHAT, {"content": "", "images": ["AAAA"]}),
        (RESPONSES, {"content": [{"type": "input_image", "image_url": PICTURE}]}),
        (MESSAGES, {"content": [{"type": "image", "source": {"type": "url", "url": "a"}}]}),
    ],
)
def test_a_users_image_is_refused_only_in_the_newest_message(dictated, path, fields):
    def send(*messages):
        body = {"input" if path == RESPONSES else "messages": messages, "max_tokens": 1}
        return dictated.http.post(path, json=body)

    image = {"role": "user", **fields}
    for response in send(image), send(image, {"role": "system", "content": "A reminder."}):
        assert (response.status_code, "text only; remove the image" in response.text) == (400, True)
    assert send(image, {"role": "user", "content": "Then."}).status_code == 200
    assert f"[user]{UNSEEN}[user]Then." in dictated.prompt


def test_many_long_tools_may_be_offered(dictated):
    tools = [tool(f"f{n}", description="x" * 1000) for n in range(200)]
    response = dictated.http.post(CHAT, json=OPENCODE | {"tools": tools})
    assert refusal(response).code == "context_length_exceeded"  # on which an agent can act


def test_codex_is_told_of_a_full_context_inside_the_stream(dictated):
    response = dictated.http.post(RESPONSES, json=CODEX | {"input": "x" * 9000})
    last = json.loads(response.text.rpartition("data: ")[2])  # the client's types lack this code
    assert (last["type"], last["response"]["error"]["code"]) == (
        ("response.failed", "context_length_exceeded")
    )


def test_a_silent_stream_is_kept_open_with_its_protocols_own_events(dictated, monkeypatch):
    step = dictated.engine.step
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.001)
    monkeypatch.setattr(dictated.engine, "step", lambda: time.sleep(0.01) or step())
    events = codex(dictated, "a", cache_salt="cold")
    assert [event["type"] for event in events[1:3]] == ["response.in_progress"] * 2
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert PING in claude_code(dictated, "a", cache_salt="cold").text


@pytest.mark.parametrize("tokens", [2, 30])
def test_a_call_that_the_limit_cuts_off_leaves_no_markup_in_any_protocol(dictated, tokens):
    dictated.answer = READ
    chat = whole(dictated.http.post(CHAT, json=OPENCODE | {"max_tokens": tokens}))["choices"][0]
    assert (chat["message"]["content"], chat["finish_reason"]) == ("", "length")
    response = codex(dictated, READ, max_output_tokens=tokens)[-1]["response"]
    assert (response["output"], response["status"]) == ([], "incomplete")
    message = claude_code(dictated, READ, max_tokens=tokens, stream=False).json()
    assert (message["content"], message["stop_reason"]) == ([], "max_tokens")


def test_a_call_straight_after_an_unclosed_thought_is_made(dictated):
    outcome = dictated.ask(f"<think>\nLook.\n{READ}", **OPENCODE)
    assert outcome == ("Look.", "", [("read", {"path": "a.png"})], "tool_calls")

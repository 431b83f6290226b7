"""What a saved reply of the server shows, and what it should show for a verified text."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import chain
from types import MappingProxyType
from typing import Any

from leadout.errors import LeadoutError, missing_extra
from leadout.receipts.receipt import Receipt
from leadout.server.events import Part
from leadout.text import Tokenizer
from leadout.text.chat import ChatPrompt

# The other protocols' names for an ending, in the words of Chat Completions.
_ENDINGS = MappingProxyType(
    {
        **dict.fromkeys(("completed", "end_turn", "stop_sequence"), "stop"),
        **dict.fromkeys(("tool_calls", "tool_use"), "stop"),
        **dict.fromkeys(("incomplete", "max_tokens", "model_context_window_exceeded"), "length"),
    }
)
_MALFORMED = (AttributeError, LookupError, TypeError, ValueError, RecursionError)


@dataclass(frozen=True)
class Shown:
    thought: str
    text: str
    calls: list[tuple[str, str]]  # each tool's name, and its arguments as JSON text
    ending: str
    # The tools that take free text, whose calls show that in place of arguments.
    custom_tools: Collection[str] = field(default=(), compare=False)


def shown_by(route: str, reply: Mapping[str, Any]) -> Shown:
    """`reply` is one choice, on the routes that have choices."""
    read = {"chat": _chat, "text": _text, "responses": _responses, "messages": _messages}[route]
    try:
        shown = read(reply)
        return replace(shown, ending=_ENDINGS.get(shown.ending, str(shown.ending)[:40]))
    except _MALFORMED:
        raise LeadoutError("it is not a reply as the server writes one") from None


def _text(choice: Mapping[str, Any]) -> Shown:
    return Shown("", "".join([choice["text"]]), [], choice["finish_reason"])


def _chat(choice: Mapping[str, Any]) -> Shown:
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    return Shown(
        message.get("reasoning_content") or "",
        (message.get("content") or "") + (message.get("refusal") or ""),
        [(function["name"], function["arguments"]) for function in functions],
        choice["finish_reason"],
    )


def _responses(response: Mapping[str, Any]) -> Shown:
    texts, calls, custom = {"reasoning": "", "message": ""}, [], set()
    for item in response["output"]:
        if item["type"] in texts:
            texts[item["type"]] += "".join(part["text"] for part in item["content"])
            continue
        _require_server_extra()
        from leadout.server.protocols.tools import full_name

        name = full_name(item.get("namespace"), item["name"])
        if is_custom := item["type"] == "custom_tool_call":
            custom.add(name)
        calls.append((name, item["input" if is_custom else "arguments"]))
    return Shown(texts["reasoning"], texts["message"], calls, response["status"], custom)


def _messages(message: Mapping[str, Any]) -> Shown:
    texts, calls = {"thinking": "", "text": ""}, []
    for block in message["content"]:
        if block["type"] == "tool_use":
            calls.append((block["name"], json.dumps(block["input"], sort_keys=True)))
        else:
            texts[block["type"]] += block[block["type"]]
    return Shown(texts["thinking"], texts["text"], calls, message["stop_reason"])


def expected_forms(route: str, receipt: Receipt, custom_tools: Collection[str]) -> Iterator[Shown]:
    """The valid ways to present the receipt's text. Those with tool calls need the server's
    code."""
    prompt, ending = receipt.prompt, receipt.finish_reason
    if not isinstance(prompt, ChatPrompt):
        yield Shown("", receipt.text, [], ending)
        return
    plain = Shown(*prompt.splitter().add(receipt.text, last=True), [], ending)
    with_calls = (_from_parts(route, p, ending, custom_tools) for p in _readings(prompt, receipt))
    for shown in chain([plain], with_calls):
        if route == "messages":  # it may leave out the thought
            yield replace(shown, thought="")
        yield shown


def _readings(prompt: ChatPrompt, receipt: Receipt) -> Iterator[list[Part]]:
    """The text as the server's own reader of tool calls splits it."""
    tools: Any = receipt.tools
    if tools is None:
        return
    _require_server_extra()
    from leadout.server.requests import Function, Offer
    from leadout.server.tools.detection import INSTRUCTIONS, WRITTEN_CALLS
    from leadout.server.tools.json_forms import GENERIC
    from leadout.server.tools.reader import AnswerReader

    forms = GENERIC, *(form for _, form in (*WRITTEN_CALLS, *INSTRUCTIONS))
    try:
        functions = [Function(f["name"], parameters=f["parameters"]) for f in tools["functions"]]
        offer = Offer(functions, parallel=tools["parallel"]) if functions else None
        for form in forms:
            if form.name == tools["form"]:  # a family's variants share its name
                reader = AnswerReader(prompt.splitter(), form, offer)
                yield reader.add(receipt.text, last=True, cut=receipt.finish_reason == "length")
    except _MALFORMED:
        raise LeadoutError('its receipt is damaged: "tools" is invalid') from None


def _require_server_extra() -> None:
    if not all(map(find_spec, ("fastapi", "pydantic"))):
        raise missing_extra("it is not the model's plain text, and reading tool calls", "server")


def _from_parts(route: str, parts: Iterable[Part], ending: str, custom: Collection[str]) -> Shown:
    from leadout.server.protocols.tools import custom_input
    from leadout.server.requests import arguments_object

    texts, calls = {"thought": "", "text": ""}, list[tuple[str, str]]()
    for part in parts:
        if part.kind == "call":
            calls.append((part.text, ""))
        elif part.kind == "arguments":
            calls[-1] = calls[-1][0], calls[-1][1] + part.text
        else:
            texts[part.kind] += part.text
    calls = [(name, custom_input(text) if name in custom else text) for name, text in calls]
    if route == "messages":
        inputs = ((name, arguments_object(text, ending == "length")) for name, text in calls)
        calls = [(name, json.dumps(values, sort_keys=True)) for name, values in inputs]
    return Shown(texts["thought"], texts["text"], calls, ending)


def is_echo(shown: Shown, expected: Shown, receipt: Receipt, tokenizer: Tokenizer) -> bool:
    """Whether it shows the prompt and then the answer, as a text completion can be asked to."""
    prompt = shown.text.removesuffix(expected.text)
    if shown != replace(expected, text=prompt + expected.text):
        return False
    with suppress(LeadoutError):
        ids = receipt.prompt_ids
        return prompt == tokenizer.decode(ids) or tokenizer.encode(prompt, limit=len(ids)) == ids
    return False

"""What a saved reply of the server shows, and what it should show for a verified text."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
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
    texts, calls = {"reasoning": "", "message": ""}, []
    for item in response["output"]:
        if item["type"] == "function_call":
            calls.append((item["name"], item["arguments"]))
        else:
            texts[item["type"]] += "".join(part["text"] for part in item["content"])
    return Shown(texts["reasoning"], texts["message"], calls, response["status"])


def _messages(message: Mapping[str, Any]) -> Shown:
    texts, calls = {"thinking": "", "text": ""}, []
    for block in message["content"]:
        if block["type"] == "tool_use":
            calls.append((block["name"], json.dumps(block["input"], sort_keys=True)))
        else:
            texts[block["type"]] += block[block["type"]]
    return Shown(texts["thinking"], texts["text"], calls, message["stop_reason"])


def expected_forms(route: str, receipt: Receipt) -> Iterator[Shown]:
    """The faithful ways to show the receipt's text. Only the last need the server's code."""
    prompt, ending = receipt.prompt, receipt.finish_reason
    if not isinstance(prompt, ChatPrompt):
        yield Shown("", receipt.text, [], ending)
        return
    plain = Shown(*prompt.splitter().add(receipt.text, last=True), [], ending)
    for shown in chain([plain], _with_calls(route, prompt, receipt)):
        if route == "messages":  # its clients can ask not to be shown the thought
            yield replace(shown, thought="")
        yield shown


def _with_calls(route: str, prompt: ChatPrompt, receipt: Receipt) -> Iterator[Shown]:
    """The text as the server's own reader of tool calls splits it."""
    tools: Any = receipt.tools
    if tools is None:
        return
    if not all(map(find_spec, ("fastapi", "pydantic"))):
        raise missing_extra("the reply is not the model's plain text, and reading calls", "server")
    from leadout.server.tools.detection import INSTRUCTIONS, WRITTEN_CALLS
    from leadout.server.tools.json_forms import GENERIC
    from leadout.server.tools.offer import Function, Offer
    from leadout.server.tools.reader import AnswerReader

    forms = GENERIC, *(form for _, form in (*WRITTEN_CALLS, *INSTRUCTIONS))
    try:
        functions = [Function(f["name"], parameters=f["parameters"]) for f in tools["functions"]]
        offer = Offer(functions, parallel=tools["parallel"]) if functions else None
        for form in forms:
            if form.name == tools["form"]:  # a family's variants share its name
                parts = AnswerReader(prompt.splitter(), form, offer).add(receipt.text, last=True)
                yield _from_parts(route, parts, receipt.finish_reason)
    except _MALFORMED:
        raise LeadoutError('its receipt is damaged: "tools" is invalid') from None


def _from_parts(route: str, parts: Iterable[Part], ending: str) -> Shown:
    from leadout.server.requests import arguments_object

    texts, calls = {"thought": "", "text": ""}, list[tuple[str, str]]()
    for part in parts:
        if part.kind == "call":
            calls.append((part.text, ""))
        elif part.kind == "arguments":
            calls[-1] = calls[-1][0], calls[-1][1] + part.text
        else:
            texts[part.kind] += part.text
    if route == "messages":
        calls = [(name, json.dumps(arguments_object(text), sort_keys=True)) for name, text in calls]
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

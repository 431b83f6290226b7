"""OpenAI's messages and tools, as a model's chat template takes them."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from leadout.server.bodies import strict_json
from leadout.server.refusals import Refusal
from leadout.server.schema import Message, ToolCall, text_of
from leadout.server.tools import CALL_CLOSE, CALL_OPEN, Form, Offer, described

Turn = dict[str, Any]

TOOL_PROMPT = """\
You can call functions to answer the user. You have access to the following tools:
<tools>{tools}</tools>

To call one or more of them, reply in exactly this format, with no other text:
<tool_call>[
{{"name": "function_name", "arguments": {{"argument": "value"}}}}
]</tool_call>
Results come back in <tool_response> tags. When no call is needed, answer in plain words."""


def template_input(
    messages: Sequence[Message], form: Form, offer: Offer | None
) -> tuple[list[Turn], list[dict[str, Any]] | None]:
    """The messages, and the tools if the template is to present them itself."""
    turns = [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]
    tools = [described(function) for function in offer.functions] if offer else None
    if form is Form.QWEN:
        return turns, tools
    if form is Form.LLAMA3:
        return [single for turn in turns for single in _one_call_each(turn)], tools
    turns = _in_plain_text(turns)
    if tools:
        prompt = TOOL_PROMPT.format(tools=json.dumps(tools, ensure_ascii=False))
        if turns[0]["role"] == "system":
            prompt = f"{turns.pop(0)['content']}\n\n{prompt}"
        turns.insert(0, {"role": "system", "content": prompt})
    return turns, None


def _turn(message: Message, where: str) -> Turn:
    turn = message.model_dump(
        include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
    )
    turn["role"] = "system" if message.role == "developer" else message.role
    turn["content"] = text_of(message.content or message.refusal or "")
    if message.tool_calls:  # some templates take the key alone as a sign of calls
        turn["tool_calls"] = [
            _call(call, f"{where}.tool_calls[{index}].function.arguments")
            for index, call in enumerate(message.tool_calls)
        ]
    return turn


def _call(call: ToolCall, where: str) -> dict[str, Any]:
    """Templates want the arguments as an object, where the protocol has them as text."""
    try:
        arguments = strict_json(call.function.arguments or "{}")
    except ValueError as error:
        raise Refusal(f"{where} is not valid JSON: {error}", where) from None
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _one_call_each(turn: Turn) -> list[Turn]:
    """Llama 3's template refuses a turn with several."""
    return [turn | {"tool_calls": [call]} for call in turn.get("tool_calls", ())] or [turn]


def _in_plain_text(turns: Sequence[Turn]) -> list[Turn]:
    """Calls and their results, for a template that would drop them."""
    plain: list[Turn] = []
    for are_results, run in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>{turn['content']}</tool_response>" for turn in run)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for turn in run:
            if calls := turn.pop("tool_calls", None):
                listed = json.dumps([call["function"] for call in calls], ensure_ascii=False)
                turn["content"] += CALL_OPEN + listed + CALL_CLOSE
            plain.append(turn)
    return plain

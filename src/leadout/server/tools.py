"""The forms in which models call tools, and the tools that a request offers."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from leadout.errors import LeadoutError
from leadout.server.refusals import Refusal
from leadout.server.sampling import check_size
from leadout.server.schema import AllowedToolsChoice, ChatBody, Function, Tool
from leadout.text import Tokenizer

CALL_OPEN, CALL_CLOSE = "<tool_call>", "</tool_call>"


class Form(Enum):
    # <tool_call>[{"name": ..., "arguments": ...}, ...]</tool_call>, as on SmolLM2's model card.
    # Its template knows no tools, so the server describes them, as for any such template.
    SMOLLM2 = "smollm2"
    # <tool_call>{"name": ..., "arguments": ...}</tool_call>, once for each call.
    QWEN = "qwen"
    # {"name": ..., "parameters": ...}, as the whole answer.
    LLAMA3 = "llama3"


@dataclass(frozen=True)
class Offer:
    form: Form
    functions: Sequence[Function]  # those that may be called
    required: bool = False
    parallel: bool = True


def form_of(tokenizer: Tokenizer, chat_template: str | None) -> Form:
    """Found by having the template write a call."""
    function = {"name": "probe", "description": "", "parameters": {"type": "object"}}
    call = {"type": "function", "function": {"name": "probe", "arguments": {"a": 1}}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    tools = [{"type": "function", "function": function}]
    try:
        text = tokenizer.render_chat(messages, tools=tools, chat_template=chat_template)
    except LeadoutError:
        return Form.SMOLLM2
    if re.search(CALL_OPEN + r'\s*\{"name": "probe", "arguments": \{"a": 1\}\}', text):
        return Form.QWEN
    return Form.LLAMA3 if '{"name": "probe", "parameters": {"a": 1}}' in text else Form.SMOLLM2


def offer_in(body: ChatBody, form: Form) -> Offer | None:
    """None if no tool may be called."""
    check_size([described(tool.function) for tool in body.tools], "tools")
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise Refusal("two tools have the same name; rename one", "tools")
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, Tool):
        mode, tools, parallel = "required", [choice], False
    elif isinstance(choice, AllowedToolsChoice):
        mode, tools = choice.allowed_tools.mode, choice.allowed_tools.tools
    else:
        mode, tools = choice, [] if choice == "none" else body.tools
    names = dict.fromkeys(tool.function.name for tool in tools)
    for name in names:
        if name not in functions:
            raise Refusal(f"tool_choice names {name!r}; add it to tools", "tool_choice")
    if mode == "required" and not names:
        raise Refusal("tool_choice requires a call, but there is no tool; add one", "tool_choice")
    if not names:
        return None
    return Offer(form, [functions[name] for name in names], mode == "required", parallel)


def described(function: Function) -> dict[str, Any]:
    """As templates expect a tool."""
    parameters = function.parameters or {"type": "object", "properties": {}}
    fields = {"name": function.name, "description": function.description or ""}
    return {"type": "function", "function": fields | {"parameters": parameters}}

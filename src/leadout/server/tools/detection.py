"""Finds a chat template's form of tool call, by having the template write one."""

import logging
import re
from typing import Any

from leadout.errors import LeadoutError
from leadout.server.requests import Function, tool_call
from leadout.server.tools.form import ToolForm
from leadout.server.tools.gemma import Gemma
from leadout.server.tools.harmony import Harmony
from leadout.server.tools.json_forms import GENERIC, Granite, Llama3, Qwen, SmolLM3
from leadout.server.tools.mistral import Mistral, MistralList
from leadout.server.tools.xml import Xml
from leadout.text import Tokenizer

# How each form writes a call of probe with a=1.
WRITTEN_CALLS: tuple[tuple[str, ToolForm], ...] = (
    (r'<tool_call>\s*\{"name": ?"probe", ?"arguments": ?\{"a": ?1\}\}', Qwen()),
    (r"<tool_call>\s*<function=probe>\s*<parameter=a>", Xml()),
    (r"<\|tool_call>call:probe\{a:1\}", Gemma()),
    (r'to=functions\.probe\s*<\|[^{]*message\|>\{"a": ?1\}', Harmony()),
    (r'\[TOOL_CALLS\] ?\[\{"name": ?"probe"', MistralList()),
    (r"\[TOOL_CALLS\]probe\[CALL_ID\]", Mistral(has_ids=True)),
    (r"\[TOOL_CALLS\]probe\[ARGS\]", Mistral(has_ids=False)),
    (r'\{"name": ?"probe", ?"parameters": ?\{"a": ?1\}\}', Llama3()),
)
# Some templates drop the call, but tell the model how to write one.
INSTRUCTIONS: tuple[tuple[str, ToolForm], ...] = (
    (r"<\|tool_call\|> followed by a JSON list", Granite()),
    (r'<tool_call>\s*\{"name": <function-name>, "arguments": ', SmolLM3()),
)

log = logging.getLogger("leadout")


def form_of(tokenizer: Tokenizer, chat_template: str | None) -> ToolForm:
    """Detect the template's tool-call format, and log it."""
    tools = [Function("probe", parameters={"type": "object", "properties": {}}).described()]
    call = tool_call("a12345678", "probe", {"a": 1})
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
    ]
    try:
        text = tokenizer.render_chat(messages, tools=tools, chat_template=chat_template)
    except LeadoutError:
        text = ""
    for pattern, form in (*WRITTEN_CALLS, *INSTRUCTIONS):
        if re.search(pattern, text):
            log.info("tool calls: the %s form", form.name)
            return form
    if "tool" in tokenizer.template(chat_template, tools):
        log.warning(
            "tool calls: this chat template's form is unknown, so the server describes a generic "
            "one, which the model may follow poorly"
        )
    else:
        log.info("tool calls: the chat template has none, so the server describes a generic form")
    return GENERIC

"""The items of a conversation, and the turns that they make."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from leadout.server.protocols.content import Content, text_of
from leadout.server.protocols.fields import FAIL_FAST, Echoed, Fields, Json, Verbosity, warn_once
from leadout.server.protocols.tools import INPUT, Tool, full_name
from leadout.server.requests import Effort, Turn, tool_call

CALLS = ("function_call", "custom_tool_call")
OUTPUTS = ("function_call_output", "custom_tool_call_output")
# The types that we read, with the fields that each needs.
NEEDED_FIELDS = MappingProxyType(
    {
        "message": ("role", "content"),
        "agent_message": ("content",),  # from another of the client's agents
        "reasoning": (),
        "function_call": ("call_id", "name", "arguments"),
        "custom_tool_call": ("call_id", "name", "input"),
        **dict.fromkeys(OUTPUTS, ("output",)),
        **dict.fromkeys(("additional_tools", "tool_search_output"), ("tools",)),
        "configuration_update": (),
        "item_reference": ("id",),
    }
)

Tools = Annotated[list[Tool], FAIL_FAST]


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None  # a schema is enforced either way

    @model_validator(mode="after")
    def _has_its_schema(self) -> "Format":
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("the type json_schema and the field schema go together")
        return self


class Text(Fields):
    format: Format = Format.model_validate({})
    verbosity: Verbosity = "medium"


class Reasoning(Fields):
    effort: Effort | None = None
    summary: str | None = None  # whichever kind is asked for, the thought itself is given


class ToolUpdate(Echoed):
    add: Tools = Field([])
    remove: Tools = Field([])
    replace: Tools | None = None


class Item(Echoed):
    type: str = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Content | None = None
    tools: Tools | ToolUpdate | None = None
    # In a configuration_update, these replace the body's fields.
    reasoning: Reasoning | None = None
    text: Text | None = None

    @model_validator(mode="before")
    @classmethod
    def _without_foreign_fields(cls, data: Any) -> Any:
        """Drops fields of another provider's hosted-tool items, whose types would fail
        validation."""
        kind = data.get("type") if isinstance(data, dict) else None
        if kind == "compaction_trigger":
            raise ValueError("leadout cannot compact a conversation; ask the model for a summary")
        if isinstance(kind, str) and kind not in NEEDED_FIELDS:
            return {"type": kind}
        if isinstance(data, dict) and kind != "configuration_update":
            return data | {"reasoning": None, "text": None}  # a client's own notes, if anything
        return data

    @model_validator(mode="after")
    def _fits_its_type(self) -> "Item":
        self._require(*NEEDED_FIELDS.get(self.type, ()))
        return self

    @property
    def speaker(self) -> str | None:
        """The role of the turn that it belongs to, if it belongs to one."""
        if self.type == "message":
            return "system" if self.role == "developer" else self.role
        if self.type in ("reasoning", *CALLS):
            return "assistant"
        return "tool" if self.type in OUTPUTS else "user" if self.type == "agent_message" else None


def turns_of(items: Sequence[Item]) -> list[Turn]:
    """The items of one answer, which are its thought, its words and its calls, make one turn."""
    turns: list[Turn] = []
    for item in items:
        text = text_of(item.content or item.summary or item.output or "")
        if item.speaker == "tool":
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
        elif item.speaker == "assistant":
            last = turns[-1] if turns else {}
            has_spoken = last.get("content") and "tool_calls" not in last
            if last.get("role") != "assistant" or (has_spoken and item.type not in CALLS):
                turns.append({"role": "assistant", "content": ""})
            _add_to_answer(turns[-1], item, text)
        elif item.speaker:
            turns.append({"role": item.speaker, "content": text})
        elif item.type not in NEEDED_FIELDS:
            warn_once(f"leaving out items of the type {item.type[:80]!a}, which we cannot read")
    return turns


def tools_after(items: Sequence[Item], tools: Sequence[Tool]) -> list[Tool]:
    """The body's `tools`, with those that the items add or remove."""
    found = [*tools]
    for update in (item.tools for item in items if item.tools is not None):
        if isinstance(update, list):
            found += update
            continue
        gone = {m.full_name for tool in update.remove for m in (tool, *tool.members())}
        before = found if update.replace is None else update.replace
        members = (m for tool in before for m in tool.members())
        found = [m for m in members if not {m.full_name, m.namespace} & gone] + update.add
    return found


def _add_to_answer(turn: Turn, item: Item, text: str) -> None:
    if item.type in CALLS:
        arguments = item.arguments if item.type == "function_call" else {INPUT: item.input}
        call = tool_call(item.call_id, full_name(item.namespace, item.name or ""), arguments or "")
        turn.setdefault("tool_calls", []).append(call)
    elif text:
        key = "content" if item.type == "message" else "reasoning_content"
        turn[key] = turn.get(key, "") + text

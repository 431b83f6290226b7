"""The request body."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, model_validator

from leadout.server import settings as limits
from leadout.server.alternation import with_one_system_turn
from leadout.server.bodies import check_size
from leadout.server.protocols.fields import (
    FAIL_FAST,
    TEXT_ONLY,
    Echoed,
    Fields,
    Json,
    SamplingFields,
    TemplateKeywords,
    TokenCount,
    ToolName,
    TopLogprobs,
    Unsupported,
)
from leadout.server.refusals import Refusal
from leadout.server.requests import Conversation, Effort, Request, Turn, tool_call
from leadout.server.tools.offer import Function, Offer, offer_of

PartType = Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
ItemType = Literal[
    "message", "reasoning", "function_call", "function_call_output", "item_reference"
]


class Part(Echoed):
    type: Annotated[PartType, TEXT_ONLY]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> "Part":
        self._require("refusal" if self.type == "refusal" else "text")
        return self


Content = str | Annotated[list[Part], FAIL_FAST]


class Item(Echoed):
    type: ItemType = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Content | None = None

    @model_validator(mode="after")
    def _fits_its_type(self) -> "Item":
        needed = {
            "message": ("role", "content"),
            "function_call": ("call_id", "name", "arguments"),
            "function_call_output": ("call_id", "output"),
            "item_reference": ("id",),
        }
        self._require(*needed.get(self.type, ()))
        return self


class Tool(Fields):
    type: Literal["function"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], FAIL_FAST]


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
    verbosity: Literal["medium"] = "medium"


class Reasoning(Fields):
    effort: Effort | None = None
    summary: Literal["auto", "concise", "detailed"] | None = None  # the thought itself is given


class StreamOptions(Fields):
    include_obfuscation: Literal[False] = False


class ResponseBody(SamplingFields):
    input: str | Annotated[list[Item], Field(max_length=limits.MAX_MESSAGES, fail_fast=True)] = (
        Field([])
    )
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: TokenCount | None = None
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Annotated[list[str], FAIL_FAST] = Field([])  # the others name what is never produced
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: TemplateKeywords = Field(default_factory=TemplateKeywords)

    # Labels, and the values that describe what this server does anyway.
    metadata: dict[str, str] = Field({})
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: Literal["in_memory"] = "in_memory"
    service_tier: Literal["auto", "default"] = "auto"
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    stream_options: StreamOptions | None = None
    max_tool_calls: int | None = None  # counts only built-in tools

    context_management: Unsupported = None
    conversation: Unsupported = None
    moderation: Unsupported = None
    prompt: Unsupported = None
    prompt_cache_options: Unsupported = None

    @property
    def items(self) -> list[Item]:
        return (
            [Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )

    def request(self, items: Sequence[Item]) -> Request:
        """`items` are those of the whole conversation."""
        form = self.text.format
        check_size(form.definition, "text.format")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        settings = self.settings(
            max_tokens=self.max_output_tokens,
            json_schema={"type": "object"} if form.type == "json_object" else form.definition,
            logprobs=self.top_logprobs if has_logprobs else None,
        )
        return Request(self.as_conversation(items), settings, cache_salt=self.cache_salt)

    def as_conversation(self, items: Sequence[Item]) -> Conversation:
        turns = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (turns or items):
            raise Refusal("input is empty; give some text or items", "input")
        if len(items) > limits.MAX_MESSAGES:
            message = f"the conversation has over {limits.MAX_MESSAGES:,} items; start a new one"
            raise Refusal(message, "input")
        return Conversation(
            turns=with_one_system_turn([*turns, *_turns(items)]),
            offer=self._offer(),
            effort=self.reasoning.effort,
            effort_field="reasoning.effort",
            template_kwargs=self.chat_template_kwargs,
        )

    def _offer(self) -> Offer | None:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, Tool):
            mode, allowed, parallel = "required", [choice], False
        elif isinstance(choice, AllowedTools):
            mode, allowed = choice.mode, choice.tools
        else:
            mode, allowed = choice, self.tools
        functions = [Function(t.name, t.description, t.parameters, t.strict) for t in self.tools]
        return offer_of(functions, mode, [tool.name for tool in allowed], parallel)


def _turns(items: Sequence[Item]) -> list[Turn]:
    """The items of one answer, which are its thought, its words and its calls, make one turn."""
    turns: list[Turn] = []
    for item in items:
        text = _text_of(item.content or item.summary or item.output or "")
        if item.type == "function_call_output":
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
            continue
        if item.type == "message" and item.role != "assistant":
            turns.append({"role": "user" if item.role == "user" else "system", "content": text})
            continue
        last = turns[-1] if turns else {}
        has_spoken = last.get("content") and "tool_calls" not in last
        if last.get("role") != "assistant" or (has_spoken and item.type != "function_call"):
            turns.append(last := {"role": "assistant", "content": ""})
        if item.type == "function_call":
            call = tool_call(item.call_id, item.name or "", item.arguments or "")
            last.setdefault("tool_calls", []).append(call)
        elif text:
            key = "content" if item.type == "message" else "reasoning_content"
            last[key] = last.get(key, "") + text
    return turns


def _text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.text or part.refusal or "" for part in content)

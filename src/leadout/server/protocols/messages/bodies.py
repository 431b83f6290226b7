"""The request bodies."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, model_validator

from leadout.server import settings as limits
from leadout.server.bodies import check_size
from leadout.server.protocols.fields import (
    FAIL_FAST,
    TEXT_ONLY,
    Echoed,
    Fields,
    Json,
    SamplingFields,
    Stops,
    TemplateKeywords,
    TokenCount,
    ToolName,
    Unsupported,
)
from leadout.server.requests import Conversation, Effort, Request, Turn, tool_call
from leadout.server.tools.offer import Function, Offer, offer_of

# Claude Code starts its system prompt with this line, which changes with every request and so
# would keep any prefix from being reused.
BILLING_HEADER = "x-anthropic-billing-header:"
SIGNATURE = "leadout:"


def signature_of(hidden_thought: str) -> str:
    """Nothing is signed. A thought that the client asked not to see comes back to us in here."""
    return SIGNATURE + b64encode(hidden_thought.encode()).decode()


class TextBlock(Echoed):
    type: Annotated[Literal["text"], TEXT_ONLY]
    text: str


Texts = str | Annotated[list[TextBlock], FAIL_FAST]
BlockType = Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]


class Block(Echoed):
    type: Annotated[BlockType, TEXT_ONLY]
    text: str | None = None
    thinking: str | None = None
    signature: str = ""
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    content: Texts = ""
    is_error: bool = False

    @model_validator(mode="after")
    def _fits_its_type(self) -> "Block":
        needed = {
            "text": ("text",),
            "thinking": ("thinking",),
            "tool_use": ("id", "name", "input"),
            "tool_result": ("tool_use_id",),
        }
        self._require(*needed.get(self.type, ()))
        return self

    def thought(self) -> str:
        if self.thinking or not self.signature.startswith(SIGNATURE):
            return self.thinking or ""
        try:
            return b64decode(self.signature.removeprefix(SIGNATURE)).decode()
        except ValueError:
            return ""


class Message(Echoed):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], FAIL_FAST]

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        wrong = ("tool_result",) if self.role == "assistant" else ("tool_use", "thinking")
        for block in () if isinstance(self.content, str) else self.content:
            if block.type in wrong:
                raise ValueError(f"a message with the role {self.role} takes no {block.type} block")
        return self

    def turns(self) -> Iterator[Turn]:
        if isinstance(blocks := self.content, str):
            yield {"role": self.role, "content": blocks}
            return
        results = [block for block in blocks if block.type == "tool_result"]
        for block in results:
            text = ("Error: " if block.is_error else "") + _text_of(block.content)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
        texts = [block.text for block in blocks if block.type == "text" and block.text]
        turn: Turn = {"role": self.role, "content": "\n\n".join(texts)}
        if thought := "".join(block.thought() for block in blocks if block.type == "thinking"):
            turn["reasoning_content"] = thought
        if calls := [block for block in blocks if block.type == "tool_use"]:
            turn["tool_calls"] = [tool_call(c.id, c.name or "", c.input or {}) for c in calls]
        if texts or not results:
            yield turn


class Tool(Fields):
    type: Literal["custom"] = "custom"
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool = False
    cache_control: Json | None = None
    eager_input_streaming: bool | None = None  # arguments always stream


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> "ToolChoice":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool and the field name go together")
        return self


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None
    display: Literal["summarized", "omitted"] = "summarized"  # the thought stands for its summary


class Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: Format | None = None


class CountBody(SamplingFields):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    system: Texts = ""
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: TemplateKeywords = Field(default_factory=TemplateKeywords)

    # Labels, and the values that describe what this server does anyway.
    metadata: Json | None = None
    cache_control: Json | None = None
    service_tier: Literal["auto", "standard_only"] = "auto"

    container: Unsupported = None
    mcp_servers: Unsupported = None

    def conversation(self) -> Conversation:
        system = self.system
        if not isinstance(system, str):
            system = [block for block in system if not _is_billing_header(block.text)]
        turns: list[Turn] = [{"role": "system", "content": _text_of(system)}] if system else []
        turns += (turn for message in self.messages for turn in message.turns())
        effort: Effort | None = self.output_config.effort
        if thinking := self.thinking:
            effort = "none" if thinking.type == "disabled" else effort or "medium"
        return Conversation(
            turns=turns,
            offer=self._offer(),
            continues=turns[-1]["role"] == "assistant",
            effort=effort,
            effort_field="thinking" if thinking else "output_config.effort",
            thinking_budget=thinking.budget_tokens if thinking else None,
            template_kwargs=self.chat_template_kwargs,
        )

    def _offer(self) -> Offer | None:
        choice = self.tool_choice
        return offer_of(
            [Function(t.name, t.description, t.input_schema, t.strict) for t in self.tools],
            "required" if choice.type in ("any", "tool") else choice.type,
            None if choice.name is None else [choice.name],
            parallel=not (choice.disable_parallel_tool_use or choice.name),
        )


class MessageBody(CountBody):
    max_tokens: TokenCount
    stop_sequences: Stops = Field([])

    def request(self) -> Request:
        schema = self.output_config.format and self.output_config.format.definition
        check_size(schema, "output_config.format")
        settings = self.settings(
            max_tokens=self.max_tokens, stop=self.stop_sequences, json_schema=schema
        )
        return Request(self.conversation(), settings, cache_salt=self.cache_salt)


def _is_billing_header(text: str) -> bool:
    return text.startswith(BILLING_HEADER) and text.rstrip().endswith(";") and "\n" not in text


def _text_of(texts: Texts) -> str:
    return texts if isinstance(texts, str) else "\n\n".join(block.text for block in texts)

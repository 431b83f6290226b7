"""The request bodies."""

import json
from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field, model_validator

from leadout.server import settings as limits
from leadout.server.bodies import check_size
from leadout.server.protocols import tools as shared
from leadout.server.protocols.content import Content, Part, refuse_new_media, text_of
from leadout.server.protocols.fields import (
    FAIL_FAST,
    Echoed,
    Fields,
    Json,
    SamplingFields,
    ServiceTier,
    Stops,
    TemplateKeywords,
    TokenCount,
    ToolName,
    Unsupported,
    warn_once,
)
from leadout.server.requests import (
    THINKING_SWITCHES,
    Conversation,
    Effort,
    Offer,
    Request,
    Turn,
    tool_call,
)

# Claude Code starts its system prompt with this line, which changes with every request and so
# would keep any prefix from being reused.
BILLING_HEADER = "x-anthropic-billing-header:"
SIGNATURE = "leadout:"
JOINER = "\n\n"  # between the text blocks of one message


def signature_of(hidden_thought: str) -> str:
    """Not a real signature: it encodes a hidden thought, so that the client sends the thought
    back."""
    return SIGNATURE + b64encode(hidden_thought.encode()).decode()


class Block(Part):
    thinking: str | None = None
    signature: str = ""
    id: str | None = None
    name: str | None = None
    input: Json | None = None
    tool_use_id: str | None = None
    is_error: bool = False

    @model_validator(mode="after")
    def _fits_its_type(self) -> "Block":
        needed = {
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

    @property
    def speaker(self) -> str:
        blocks = () if isinstance(self.content, str) else self.content
        return "tool" if any(block.type == "tool_result" for block in blocks) else self.role

    def turns(self) -> Iterator[Turn]:
        if isinstance(blocks := self.content, str):
            yield {"role": self.role, "content": blocks}
            return
        results = [block for block in blocks if block.type == "tool_result"]
        for block in results:
            content = (
                json.dumps(block.content) if isinstance(block.content, dict) else block.content
            )
            text = ("Error: " if block.is_error else "") + text_of(content, JOINER)
            yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
        # Hosted tools' blocks get no placeholder in the assistant's turn, as the model would
        # imitate it.
        shown = (
            ("text",) if self.role == "assistant" else {b.type for b in blocks} - {"tool_result"}
        )
        texts = [text for block in blocks if block.type in shown and (text := block.shown())]
        turn: Turn = {"role": self.role, "content": JOINER.join(texts)}
        if thought := "".join(block.thought() for block in blocks if block.type == "thinking"):
            turn["reasoning_content"] = thought
        if calls := [block for block in blocks if block.type == "tool_use"]:
            turn["tool_calls"] = [tool_call(c.id, c.name or "", c.input or {}) for c in calls]
        if texts or not results:
            yield turn


class Tool(Fields):
    type: str = "custom"  # the others are tools that Anthropic defines
    name: ToolName | None = None
    description: str | None = None
    input_schema: Json | None = None
    strict: bool = False
    cache_control: Json | None = None
    eager_input_streaming: bool | None = None  # arguments always stream

    @model_validator(mode="after")
    def _has_its_schema(self) -> "Tool":
        if self.type == "custom":
            self._require("name", "input_schema")
        return self

    def converted(self) -> shared.Tool:
        kind = "function" if self.type == "custom" else self.type
        fields = self.model_dump(include={"name", "description", "strict"})
        return shared.Tool(type=kind, parameters=self.input_schema, **fields)


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _has_its_name(self) -> "ToolChoice":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the type tool and the field name go together")
        return self


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None
    display: str = "summarized"  # unless it is "omitted", the thought itself is shown


class Format(Fields):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Format | None = None


class CountBody(SamplingFields):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    system: Content = ""
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    mcp_servers: list[Json] = Field([])
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: TemplateKeywords = Field(default_factory=TemplateKeywords)

    # These are accepted and have no effect: labels, and values that match what the server does.
    metadata: Json | None = None
    cache_control: Json | None = None
    service_tier: ServiceTier = "auto"

    container: Unsupported = None

    @property
    def asks_to_think(self) -> bool:
        """As at Anthropic, thinking is off unless the request turns it on."""
        if self.thinking:
            return self.thinking.type != "disabled"
        return any(self.chat_template_kwargs.get(name) for name in THINKING_SWITCHES)

    def conversation(self) -> Conversation:
        refuse_new_media([(m.speaker, m.content) for m in self.messages], "messages")
        system = self.system
        if not isinstance(system, str):
            system = [block for block in system if not _is_billing_header(block.shown())]
        turns: list[Turn] = (
            [{"role": "system", "content": text_of(system, JOINER)}] if system else []
        )
        turns += (turn for message in self.messages for turn in message.turns())
        effort, variables = self.output_config.effort, dict(self.chat_template_kwargs)
        if thinking := self.thinking:
            effort = "none" if thinking.type == "disabled" else effort or "medium"
        elif not self.asks_to_think:
            variables["enable_thinking"] = False
        return Conversation(
            turns=turns,
            offer=self._offer(),
            continues=turns[-1]["role"] == "assistant",
            effort=effort,
            effort_field="thinking" if thinking else "output_config.effort",
            thinking_budget=thinking.budget_tokens if thinking else None,
            template_kwargs=variables,
        )

    def _offer(self) -> Offer | None:
        if self.mcp_servers:
            warn_once("leaving out mcp_servers: only functions can be offered")
        tools, choice = [tool.converted() for tool in self.tools], self.tool_choice
        parallel = not choice.disable_parallel_tool_use
        if choice.type != "tool":
            mode: shared.Mode = "required" if choice.type == "any" else choice.type
            return shared.offer_of(tools, mode, parallel)
        named = (tool for tool in tools if tool.name == choice.name)
        chosen = next(named, shared.Tool(type="function", name=choice.name))
        return shared.offer_of(tools, chosen, parallel)


class MessageBody(CountBody):
    max_tokens: TokenCount
    stop_sequences: Stops = Field([])

    def request(self) -> Request:
        schema = self.output_config.format and self.output_config.format.definition
        check_size(schema, "output_config.format")
        return self.request_for(
            self.conversation(),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=schema,
        )


def _is_billing_header(text: str) -> bool:
    return text.startswith(BILLING_HEADER) and text.rstrip().endswith(";") and "\n" not in text

"""The request body."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from leadout.server import settings as limits
from leadout.server.alternation import with_one_system_turn
from leadout.server.bodies import check_size
from leadout.server.protocols.content import refuse_new_media
from leadout.server.protocols.fields import (
    FAIL_FAST,
    CacheRetention,
    Fields,
    SamplingFields,
    ServiceTier,
    TemplateKeywords,
    TokenCount,
    TopLogprobs,
    Unsupported,
)
from leadout.server.protocols.responses.items import Item, Reasoning, Text, tools_after, turns_of
from leadout.server.protocols.tools import AllowedTools, Mode, Tool, offer_of
from leadout.server.refusals import Refusal
from leadout.server.requests import Conversation, Request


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
    tool_choice: Mode | AllowedTools | Tool = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    # Values that name something this server never produces are ignored.
    include: Annotated[list[str], FAIL_FAST] = Field([])
    truncation: Literal["auto", "disabled"] = "disabled"
    top_logprobs: TopLogprobs = 0
    chat_template_kwargs: TemplateKeywords = Field(default_factory=TemplateKeywords)

    # These are accepted and have no effect: labels, and values that match what the server does.
    metadata: dict[str, str] = Field({})
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: CacheRetention = "in_memory"
    service_tier: ServiceTier = "auto"
    background: Literal[False] = False
    stream_options: StreamOptions | None = None
    max_tool_calls: int | None = None  # counts only built-in tools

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
        forms = (item.text.format for item in reversed(items) if item.text)
        form = next(forms, self.text.format)
        check_size(form.definition, "text.format")
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.request_for(
            self.as_conversation(items),
            max_tokens=self.max_output_tokens,
            json_schema={"type": "object"} if form.type == "json_object" else form.definition,
            logprobs=self.top_logprobs if has_logprobs else None,
        )

    def as_conversation(self, items: Sequence[Item]) -> Conversation:
        turns = [{"role": "system", "content": self.instructions}] if self.instructions else []
        turns += turns_of(items)
        if not turns:
            raise Refusal("input is empty; give some text or items", "input")
        if len(items) > limits.MAX_MESSAGES and self.truncation == "disabled":
            raise Refusal(
                f"the conversation has over {limits.MAX_MESSAGES:,} items; "
                "start a new one, or set truncation to auto",
                "input",
            )
        refuse_new_media([(item.speaker or "", item.content or "") for item in self.items], "input")
        efforts = (item.reasoning.effort for item in reversed(items) if item.reasoning)
        tools = tools_after(items, self.tools)
        return Conversation(
            turns=with_one_system_turn(turns),
            offer=offer_of(tools, self.tool_choice, self.parallel_tool_calls),
            effort=next(filter(None, efforts), self.reasoning.effort),
            effort_field="reasoning.effort",
            truncates=self.truncation == "auto",
            max_tokens=self.max_output_tokens,
            template_kwargs=self.chat_template_kwargs,
        )

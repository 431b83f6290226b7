"""The request bodies."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from leadout.server import settings as limits
from leadout.server.bodies import check_size
from leadout.server.protocols import tools as shared
from leadout.server.protocols.content import Content, refuse_new_media, text_of
from leadout.server.protocols.fields import (
    FAIL_FAST,
    CacheRetention,
    Echoed,
    Fields,
    Json,
    SamplingFields,
    ServiceTier,
    Stop,
    Stops,
    TemplateKeywords,
    TokenCount,
    TokenIds,
    ToolName,
    TopLogprobs,
    Unsupported,
    Verbosity,
)
from leadout.server.refusals import Refusal
from leadout.server.requests import (
    Conversation,
    Effort,
    Offer,
    RawPrompts,
    Request,
    Turn,
    tool_call,
)


class CalledFunction(Echoed):
    name: str
    arguments: str


class CalledCustomTool(Echoed):
    name: str
    input: str


class ToolCall(Echoed):
    type: Literal["function", "custom"] = "function"
    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    def entry(self) -> Json:
        if self.custom:
            return tool_call(self.id, self.custom.name, {shared.INPUT: self.custom.input})
        assert self.function
        return tool_call(self.id, self.function.name, self.function.arguments)

    @model_validator(mode="after")
    def _has_its_tool(self) -> "ToolCall":
        self._require(self.type)
        return self


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], FAIL_FAST] = Field([])
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_text_and_tools(cls, data: Any) -> Any:
        for name in ("audio", "function_call"):
            if isinstance(data, dict) and data.get(name) is not None:
                raise ValueError(f"{name} is not supported; use content and tool_calls")
        return data

    @model_validator(mode="before")
    @classmethod
    def _in_our_words(cls, data: Any) -> Any:
        """Accepts vLLM's and ollama's field names for a thought, and ollama's for images."""
        if not isinstance(data, dict):
            return data
        thoughts = (data.get(name) for name in ("reasoning", "thinking"))
        thought = next((text for text in thoughts if isinstance(text, str)), None)
        if data.get("role") == "assistant" and data.get("reasoning_content") is None:
            data = data | {"reasoning_content": thought}
        content = data.get("content") or ""
        if data.get("images") and isinstance(content, str | list):
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            data = data | {"content": [*parts, {"type": "image"}]}
        return data

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message needs content, and takes no tool_calls")
        return self

    def turn(self) -> Turn:
        turn = self.model_dump(
            include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True
        )
        turn["role"] = "system" if self.role == "developer" else self.role
        turn["content"] = text_of(self.content or self.refusal or "")
        if self.tool_calls:  # some templates treat even an empty list as calls
            turn["tool_calls"] = [call.entry() for call in self.tool_calls]
        return turn


class Function(Fields):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] | str
    function: Function | None = None

    @model_validator(mode="after")
    def _has_its_function(self) -> "Tool":
        if self.type == "function":
            self._require("function")
        return self

    def converted(self) -> shared.Tool:
        """This protocol's stream has no place for a custom tool's call, so those are left out."""
        if self.type == "function" and self.function:
            return shared.Tool(type="function", **vars(self.function))
        return shared.Tool(type=f"{self.type} (Chat Completions)")


class AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], FAIL_FAST]


class AllowedToolsChoice(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(Fields):
    name: str | None = None
    description: str | None = None
    definition: Json = Field({}, alias="schema")
    strict: bool = False  # a schema is enforced either way


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self

    def definition(self) -> Json | None:
        if self.json_schema is None:
            return None if self.type == "text" else {"type": "object"}
        check_size(self.json_schema.definition, "response_format")
        return self.json_schema.definition


class Prediction(Fields):
    type: Literal["content"]
    content: Content


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Body(SamplingFields):
    """The fields that Chat Completions and Completions share."""

    n: int = Field(1, ge=1, le=limits.MAX_N)
    stop: Stop | Stops = Field([])
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None
    stats: bool = False
    trace: bool = False

    def _request(self, prompt: Conversation | RawPrompts, **own: Any) -> Request:
        if self.stream_options and not self.stream:
            raise Refusal(
                "stream_options needs stream; set it, or leave them out", "stream_options"
            )
        request = self.request_for(
            prompt,
            stop=self.stop,
            json_schema=self.response_format and self.response_format.definition(),
            prediction=self.prediction and text_of(self.prediction.content),
            **own,
        )
        return replace(request, n=self.n, trace=self.trace)


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | AllowedToolsChoice | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateKeywords = Field(default_factory=TemplateKeywords)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    # These are accepted and have no effect: labels, and values that match what the server does.
    metadata: Json | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: CacheRetention = "in_memory"
    modalities: list[Literal["text"]] = Field(["text"], max_length=1)
    service_tier: ServiceTier = "auto"
    store: Literal[False] = False
    verbosity: Verbosity = "medium"

    audio: Unsupported = None
    function_call: Unsupported = None
    functions: Unsupported = None
    moderation: Unsupported = None
    prompt_cache_options: Unsupported = None
    web_search_options: Unsupported = None

    def request(self) -> Request:
        max_tokens = self.max_completion_tokens or self.max_tokens
        if self.max_tokens not in (None, max_tokens):
            raise Refusal("max_tokens and max_completion_tokens differ; give one", "max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise Refusal("top_logprobs needs logprobs; set that to true", "top_logprobs")
        logprobs = self.top_logprobs if self.logprobs else None
        return self._request(self.conversation(), max_tokens=max_tokens, logprobs=logprobs)

    def conversation(self) -> Conversation:
        if self.add_generation_prompt == self.continue_final_message:
            raise Refusal(
                "add_generation_prompt and continue_final_message must differ; leave out the first",
                "add_generation_prompt",
            )
        refuse_new_media([(m.role, m.content or "") for m in self.messages], "messages")
        return Conversation(
            turns=[message.turn() for message in self.messages],
            offer=self._offer(),
            continues=self.continue_final_message,
            effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs,
        )

    def _offer(self) -> Offer | None:
        choice: shared.Mode | shared.Tool | shared.AllowedTools
        if isinstance(self.tool_choice, AllowedToolsChoice):
            allowed = self.tool_choice.allowed_tools
            tools = [tool.converted() for tool in allowed.tools]
            choice = shared.AllowedTools(mode=allowed.mode, tools=tools)
        else:
            choice = (
                self.tool_choice.converted()
                if isinstance(self.tool_choice, Tool)
                else self.tool_choice
            )
        tools = [tool.converted() for tool in self.tools]
        return shared.offer_of(tools, choice, self.parallel_tool_calls)


class CompletionBody(Body):
    prompt: (
        str | TokenIds | Annotated[list[str], FAIL_FAST] | Annotated[list[TokenIds], FAIL_FAST]
    ) = ""
    suffix: Literal[""] | str = ""
    max_tokens: int = Field(16, ge=0, lt=2**31)
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int = 1
    add_special_tokens: Literal[True] = True

    def request(self) -> Request:
        if self.best_of not in (1, self.n):
            raise Refusal("best_of is not supported; ask for n answers with logprobs", "best_of")
        if self.echo and self.suffix:
            raise Refusal("echo cannot be combined with suffix; leave out one of them", "echo")
        counts = self.prompt_logprobs, self.logprobs if self.echo else None
        prompt_logprobs = max((count for count in counts if count is not None), default=None)
        if self.max_tokens == 0 and prompt_logprobs is None:
            raise Refusal(
                "max_tokens may be 0 only with prompt_logprobs, or echo and logprobs; raise it",
                "max_tokens",
            )
        return self._request(
            RawPrompts(self.prompts, self.suffix),
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            prompt_logprobs=prompt_logprobs,
        )

    @property
    def prompts(self) -> list[Any]:
        """Each is text or token ids."""
        prompt = self.prompt
        is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if is_list else [prompt]

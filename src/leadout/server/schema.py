"""The request bodies. A field that is not named here is refused, and null means the default."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from leadout.server import settings as limits

TokenIds = Annotated[list[int], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
GrammarText = Annotated[str, Field(max_length=limits.MAX_SCHEMA_CHARS)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}


class Echoed(Closed):
    """Part of the history. Clients send replies back with notes of their own attached."""

    model_config = ConfigDict(extra="ignore")


class Part(Echoed):
    type: Literal["text", "refusal"]
    text: str | None = None
    refusal: str | None = None

    @model_validator(mode="after")
    def _has_its_text(self) -> "Part":
        if getattr(self, self.type) is None:
            raise ValueError(f"a part of this type needs the field {self.type}")
        return self


Content = str | Annotated[list[Part], Field(fail_fast=True)]


def text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "".join(getattr(part, part.type) for part in content)


class CalledFunction(Echoed):
    name: str
    arguments: str


class ToolCall(Echoed):
    type: Literal["function"] = "function"
    id: str | None = None
    function: CalledFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_text_and_tools(cls, data: Any) -> Any:
        for name in ("audio", "function_call"):
            if isinstance(data, dict) and data.get(name) is not None:
                raise ValueError(f"{name} is not supported; use content and tool_calls")
        return data

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        if self.role != "assistant" and (self.content is None or self.tool_calls):
            raise ValueError(f"a {self.role} message needs content, and takes no tool_calls")
        return self


class Function(Closed):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Closed):
    type: Literal["function"]
    function: Function


class AllowedTools(Closed):
    mode: Literal["auto", "required"]
    tools: Annotated[list[Tool], Field(fail_fast=True)]


class AllowedToolsChoice(Closed):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class NamedSchema(Closed):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False  # a schema is enforced either way


class ResponseFormat(Closed):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class Prediction(Closed):
    type: Literal["content"]
    content: Content


class StreamOptions(Closed):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class TemplateKeywords(Closed):
    enable_thinking: bool | None = None


class Body(Closed):
    """What both endpoints take."""

    model: str | None = None  # never loads anything
    n: int = Field(1, ge=1, le=limits.MAX_N)
    max_tokens: TokenCount | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=limits.MAX_STOPS)] = []
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None

    # Not OpenAI's.
    top_k: int = Field(0, ge=-1)
    min_p: float = 0
    min_tokens: int = 0
    repetition_penalty: float = 1
    regex: GrammarText | None = None
    grammar: GrammarText | None = None
    speculate: bool = True
    draft_length: int | None = None
    stats: bool = False
    trace: bool = False
    cache_salt: str | None = None

    @property
    def answers(self) -> int:
        return self.n


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=limits.MAX_MESSAGES)
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[Tool] = Field([], max_length=limits.MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: TemplateKeywords = TemplateKeywords()

    # Labels, and the values that describe what this server does anyway.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: Literal["in_memory"] = "in_memory"
    modalities: list[Literal["text"]] = Field(["text"], max_length=1)
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False
    verbosity: Literal["medium"] = "medium"


class CompletionBody(Body):
    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[TokenIds], Field(fail_fast=True)]
    ) = ""
    max_tokens: TokenCount | None = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int = 1
    suffix: Literal[""] = ""

    @property
    def prompts(self) -> list[Any]:
        """Each is text or token ids."""
        prompt = self.prompt
        is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt) if is_list else [prompt]

    @property
    def answers(self) -> int:
        return len(self.prompts) * self.n

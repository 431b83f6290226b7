"""What the protocols' bodies have in common. In all of them, null means the default."""

import secrets
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationInfo, model_validator
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from leadout.server import settings as limits
from leadout.server.refusals import Refusal, log
from leadout.server.requests import Conversation, RawPrompts, Request
from leadout.settings import Settings

Json = dict[str, Any]
FAIL_FAST = Field(fail_fast=True)

TokenIds = Annotated[list[int], FAIL_FAST]
Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARS)]
Stops = Annotated[list[Stop], Field(max_length=limits.MAX_STOPS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopLogprobs = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
GrammarText = Annotated[str, Field(max_length=limits.MAX_SCHEMA_CHARS)]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
# The type of a known field that this server does not support.
Unsupported: TypeAlias = None

_AS_THEY_ARE = (
    *("temperature", "min_p", "min_tokens", "ignore_eos", "regex", "grammar"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "speculate", "draft_length"),
    *("choice", "receipt"),
)


@lru_cache(maxsize=256)  # an agent sends the same things with every request
def warn_once(message: str) -> None:
    log.warning("%s", message)


def hint(*honoured: str) -> AfterValidator:
    """For a field that only states a preference. Agents set these by default, so any value is
    accepted."""

    def note(value: str, info: ValidationInfo) -> str:
        if value not in honoured:
            warn_once(f"ignoring the {info.field_name} {value[:40]!a}, which means nothing here")
        return value

    return AfterValidator(note)


Verbosity = Annotated[Literal["medium"] | str, hint("medium")]
ServiceTier = Annotated[Literal["auto", "default"] | str, hint("auto", "default", "standard_only")]
CacheRetention = Annotated[Literal["in_memory"] | str, hint("in_memory")]


class Fields(BaseModel):
    """Unknown fields are kept, so that they can be logged or refused."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None}

    def _require(self, *names: str) -> None:
        for name in names:
            if vars(self)[name] is None:
                raise ValueError(f"one of this type needs the field {name}")


class Echoed(Fields):
    """An earlier reply that a client sends back as history, often with extra fields of its own."""

    model_config = ConfigDict(extra="ignore")


class TemplateKeywords(TypedDict, total=False):
    """Any others are kept too, for a template that reads them."""

    __pydantic_config__ = ConfigDict(extra="allow", strict=True)  # type: ignore[misc]

    enable_thinking: bool | None


class SamplingFields(Fields):
    """Every protocol takes all of these, whether or not its own specification has them."""

    model: str | None = None  # never loads anything
    stream: bool = False
    temperature: float = Field(1, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = 0
    seed: int | None = None
    choice: int = Field(0, ge=0, lt=2**31)  # with a seed, repeats one of a request's n answers
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = 1
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    min_tokens: int = 0
    ignore_eos: bool = False
    regex: GrammarText | None = None
    grammar: GrammarText | None = None
    speculate: bool = True
    draft_length: int | None = None
    cache_salt: str | None = None
    receipt: bool = False
    return_token_ids: bool = False
    prompt_logprobs: TopLogprobs | None = None

    # Library settings that a client may not set.
    chat_template: Unsupported = None
    rule: Unsupported = None
    lenience: Unsupported = None
    num_beams: Unsupported = None

    def request_for(self, prompt: Conversation | RawPrompts, **own: Any) -> Request:
        """`own` holds the settings that each protocol spells in its own way."""
        return Request(
            prompt,
            self.settings(**{"prompt_logprobs": self.prompt_logprobs} | own),
            cache_salt=self.cache_salt,
            returns_token_ids=self.return_token_ids,
            prompt_logprobs=self.prompt_logprobs,
        )

    def settings(self, **own: Any) -> Settings:
        return Settings(
            **{name: vars(self)[name] for name in _AS_THEY_ARE},
            # Drawn here, so that a request's n answers share one seed and differ by their choice.
            seed=secrets.randbits(31) if self.seed is None else self.seed,
            top_k=1 if self.top_p == 0 else max(self.top_k, 0),
            top_p=self.top_p or 1,
            logit_bias={_token_id(key): bias for key, bias in self.logit_bias.items()},
            **own,
        )


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 12):
        raise Refusal(f"logit_bias takes token ids as its keys, not {key[:40]!r}", "logit_bias")
    return int(key)

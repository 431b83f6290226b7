"""The one request that every protocol is parsed into."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from pydantic_core import from_json

from leadout.server.strict_json import strict_json
from leadout.settings import Settings

# A message as chat templates take it: a role and content, and perhaps reasoning_content,
# tool_calls, tool_call_id and name.
Turn = dict[str, Any]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
NAMESPACE_JOINER = "__"  # as in the names of MCP tools, which models know
THINKING_SWITCHES = ("enable_thinking", "thinking")  # template variables that turn thinking on


@dataclass(frozen=True)
class Function:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def described(self) -> dict[str, Any]:
        """The tool in the form that chat templates expect."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        fields = {"name": self.name, "description": self.description or ""}
        return {"type": "function", "function": fields | {"parameters": parameters}}


@dataclass(frozen=True)
class Offer:
    """The tools that a request offers."""

    functions: Sequence[Function]  # those that may be called
    required: bool = False
    parallel: bool = True

    def function(self, name: str) -> Function | None:
        """The one that a model means by `name`, from which it may have dropped the namespace."""
        found = [function for function in self.functions if function.name == name]
        found = found or [f for f in self.functions if f.name.endswith(NAMESPACE_JOINER + name)]
        return found[0] if len(found) == 1 else None

    def with_only_strict_schemas(self) -> Self:
        """A copy in which the non-strict tools accept any arguments."""
        free = {"type": "object"}
        functions = [f if f.strict else replace(f, parameters=free) for f in self.functions]
        return replace(self, functions=functions)


@dataclass(frozen=True, kw_only=True)
class Conversation:
    turns: Sequence[Turn]
    offer: Offer | None = None  # None if no tool may be called
    continues: bool = False  # whether the answer is the rest of the last turn
    effort: Effort | None = None
    effort_field: str = "reasoning_effort"  # its name in the protocol, for errors
    truncates: bool = False  # whether the oldest turns may be dropped to fit the context
    max_tokens: int | None = None  # of the answer, which truncation leaves room for
    thinking_budget: int | None = None  # in tokens
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RawPrompts:
    prompts: Sequence[str | list[int]]
    suffix: str = ""  # if there is one, the answer goes between each prompt and it


@dataclass(frozen=True)
class Request:
    prompt: Conversation | RawPrompts
    settings: Settings
    n: int = 1  # answers to each prompt
    cache_salt: str | None = None
    trace: bool = False
    returns_token_ids: bool = False
    prompt_logprobs: int | None = None  # how many of the likeliest tokens, in vLLM's field

    @property
    def answers(self) -> int:
        return self.n * (len(self.prompt.prompts) if isinstance(self.prompt, RawPrompts) else 1)


def tool_call(call_id: str | None, name: str, arguments: str | Mapping[str, Any]) -> dict[str, Any]:
    """An entry of a turn's tool_calls."""
    parsed = arguments_object(arguments) if isinstance(arguments, str) else arguments
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": parsed}}


def arguments_object(text: str, partial: bool = True) -> dict[str, Any]:
    """A call that was cut short or malformed stays in its conversation, so it is never refused.
    With `partial`, the arguments of one that was cut short are read as far as they go."""
    try:
        found = strict_json(text or "{}")
    except ValueError:
        found = None
        with suppress(ValueError):
            if partial:
                found = from_json(text, allow_inf_nan=False, allow_partial="trailing-strings")
    return found if isinstance(found, dict) else {"arguments": text}

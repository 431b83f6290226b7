"""Reads a receipt. It is untrusted: it holds only data, and names no file, model or code."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from leadout.engine.receipt import FORMAT, RECORDED_SETTINGS, VERSION, EncodedPrompt, Formats
from leadout.errors import LeadoutError
from leadout.settings import LoadSettings, Settings
from leadout.text.chat import ChatPrompt, Thought
from leadout.text.infill import InfillPrompt
from leadout.text.thinking import thinking_form

# Every stop string is searched for after every token.
MAX_STOPS, MAX_STOP_CHARS = 1024, 2**16


@dataclass(frozen=True)
class Receipt:
    model_digest: str
    formats: Formats
    prompt: EncodedPrompt
    prompt_ids: list[int]
    settings: Settings  # with the seed and the choice index
    token_ids: list[int]
    text: str
    finish_reason: str
    tools: object  # the server's note of how it read tool calls from the text


def read_receipt(data: object) -> Receipt:
    """Parse a receipt, or raise an error that says why it cannot be checked."""
    if data is None:
        raise LeadoutError("it has no receipt; ask for one with --receipt, or receipt=true")
    if not isinstance(data, Mapping) or data.get("format") != FORMAT:
        raise LeadoutError("its receipt is not one of leadout's")
    if (version := _field(data, "version", int)) > VERSION:
        raise LeadoutError(f"its receipt has the newer format {version}; upgrade leadout")
    if version != VERSION:
        raise _damaged("version")
    if reason := data.get("unverifiable"):
        raise LeadoutError(f"its receipt says that it cannot be checked: {str(reason)[:200]}")
    prompt = _field(data, "prompt", dict)
    try:
        loading = LoadSettings(weights=data.get("weights"), cache=data.get("cache", ""))
        settings = _settings(data)
    except LeadoutError as error:
        raise LeadoutError(f"its receipt is damaged: {error}") from None
    return Receipt(
        model_digest=_field(data, "model_digest", str),
        formats=Formats(loading.weights, loading.cache),
        prompt=_prompt(prompt),
        prompt_ids=prompt["token_ids"],
        settings=settings,
        token_ids=_ids(data, "token_ids"),
        text=_field(data, "text", str),
        finish_reason=_field(data, "finish_reason", str),
        tools=data.get("tools"),
    )


def _prompt(data: Mapping[str, Any]) -> EncodedPrompt:
    kind, tokens = data.get("kind"), _ids(data, "token_ids")
    if kind == "text":
        return tokens
    if kind == "infill":
        return InfillPrompt(tokens, frozenset(_ids(data, "end_ids")))
    if kind != "chat":
        raise _damaged("kind")
    form = None if data.get("thinking") is None else thinking_form(_field(data, "thinking", str))
    if data.get("thinking") != (form and form.opening):
        raise _damaged("thinking")
    if data.get("thought") not in get_args(Thought):
        raise _damaged("thought")
    return ChatPrompt(tokens, form, data["thought"], _field(data, "has_tools", bool))


def _settings(data: Mapping[str, Any]) -> Settings:
    values = data.get("settings")
    if not isinstance(values, dict) or values.keys() != {*RECORDED_SETTINGS}:
        raise LeadoutError(f"its settings must be just {', '.join(RECORDED_SETTINGS)}")
    if values["max_tokens"] is None or data.get("seed") is None:
        raise LeadoutError("it lacks max_tokens or the seed")
    try:
        pairs = values["logit_bias"].items()
        bias = {int(token): -math.inf if value is None else value for token, value in pairs}
    except (AttributeError, ValueError):
        raise LeadoutError("logit_bias must map token ids to numbers") from None
    given = {"logit_bias": bias, "seed": data["seed"], "choice": data.get("choice")}
    if values["max_tokens"] == 0:  # only a prompt that is scored may go without an answer
        given["prompt_logprobs"] = 0
    settings = Settings(**values | given)
    if len(settings.stop) > MAX_STOPS or sum(map(len, settings.stop)) > MAX_STOP_CHARS:
        raise LeadoutError(f"it is over {MAX_STOPS} stop strings, or {MAX_STOP_CHARS} characters")
    return settings


def _ids(data: Mapping[str, Any], name: str) -> list[int]:
    tokens: list[int] = _field(data, name, list)
    if not all(type(token) is int and 0 <= token < 2**31 for token in tokens):
        raise _damaged(name)
    return tokens


def _field(data: Mapping[str, Any], name: str, kind: type) -> Any:
    if type(data.get(name)) is not kind:
        raise _damaged(name)
    return data[name]


def _damaged(name: str) -> LeadoutError:
    return LeadoutError(f'its receipt is damaged: "{name}" is missing or invalid')

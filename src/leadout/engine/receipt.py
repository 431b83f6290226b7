"""Writes a receipt: an answer with all that determines it. `leadout.receipts` checks one."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from leadout.engine.results import Completion
from leadout.settings import Settings
from leadout.text.chat import ChatPrompt
from leadout.text.infill import InfillPrompt

FORMAT, VERSION = "leadout-receipt", 1
# The settings that determine the text, apart from the seed and the choice index.
RECORDED_SETTINGS = (
    *("max_tokens", "min_tokens", "ignore_eos", "stop"),
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("json_schema", "regex", "grammar", "num_beams", "length_penalty"),
)

EncodedPrompt = Sequence[int] | ChatPrompt | InfillPrompt


@dataclass(frozen=True)
class Formats:
    """A native model's weight and cache formats. Unlike the device, these change the text."""

    weights: str | None
    cache: str


def describe_request(
    digest: str | None, formats: Formats | None, prompt: EncodedPrompt, settings: Settings
) -> dict[str, Any]:
    """The part of a receipt that is known at the start. `formats` is None unless the model is
    native, and `settings.max_tokens` is the limit that is in effect."""
    return {
        "format": FORMAT,
        "version": VERSION,
        "model_digest": digest,
        "weights": formats and formats.weights,
        "cache": formats and formats.cache,
        "unverifiable": _why_unverifiable(digest, formats, settings),
        "prompt": _prompt(prompt),
        "settings": _settings(settings),
    }


def receipt_for(request: Mapping[str, Any], answer: Completion) -> dict[str, Any]:
    return {
        **request,
        "seed": answer.seed,
        "choice": answer.choice,
        "token_ids": [*answer.token_ids],
        "text": answer.text,
        "finish_reason": answer.finish_reason,
    }


def _why_unverifiable(
    digest: str | None, formats: Formats | None, settings: Settings
) -> str | None:
    rule = settings.acceptance_rule
    if formats is None:
        return "the model did not run on the native backend, so rounding may change its text"
    if digest is None:
        return "the model's files changed after it was loaded"
    if settings.logits_processors:
        return "a logits processor or a thinking budget took part in choosing the tokens"
    if rule.name is None:
        return "a rule of the user's own chose the tokens"
    if not rule.keeps_text and settings.temperature > 0:
        return f"under the {rule.name} rule, the text depends on the drafts"
    return None


def _prompt(prompt: EncodedPrompt) -> dict[str, Any]:
    """For a chat, thinking and tools decide which markers are shown, and where stops apply."""
    if isinstance(prompt, ChatPrompt):
        return {
            "kind": "chat",
            "token_ids": [*prompt.tokens],
            "thinking": prompt.thinking and prompt.thinking.opening,
            "thought": prompt.thought,
            "has_tools": prompt.has_tools,
        }
    if isinstance(prompt, InfillPrompt):
        return {"kind": "infill", "token_ids": [*prompt.tokens], "end_ids": sorted(prompt.end)}
    return {"kind": "text", "token_ids": [*map(int, prompt)]}


def _settings(settings: Settings) -> dict[str, Any]:
    values = {name: getattr(settings, name) for name in RECORDED_SETTINGS}
    values["stop"] = [*settings.stop]
    # JSON has no infinity, so null bans a token.
    values["logit_bias"] = {
        str(token): None if bias == -math.inf else bias
        for token, bias in settings.logit_bias.items()
    }
    # A schema's key order affects the answer. It is stored as text, in case a tool sorts the keys.
    if isinstance(settings.json_schema, Mapping):
        values["json_schema"] = json.dumps(settings.json_schema, ensure_ascii=False, default=dict)
    return values

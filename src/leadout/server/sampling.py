"""From the fields that both endpoints share to the library's settings."""

import json
import secrets
from typing import Any

from leadout.server.refusals import Refusal
from leadout.server.schema import Body, text_of
from leadout.server.settings import MAX_SCHEMA_CHARS
from leadout.settings import Settings

AS_THEY_ARE = (
    *("temperature", "min_p", "min_tokens", "stop", "regex", "grammar"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "speculate", "draft_length"),
)


def settings_for(body: Body, max_tokens: int | None, logprobs: int | None) -> Settings:
    return Settings(
        **{name: getattr(body, name) for name in AS_THEY_ARE},
        max_tokens=max_tokens,
        logprobs=logprobs,
        # Drawn here, so that the one seed reported repeats all n answers.
        seed=secrets.randbits(31) if body.seed is None else body.seed,
        top_k=1 if body.top_p == 0 else max(body.top_k, 0),
        top_p=body.top_p or 1,
        logit_bias={_token_id(key): bias for key, bias in body.logit_bias.items()},
        json_schema=answer_schema(body),
        prediction=text_of(body.prediction.content) if body.prediction else None,
    )


def answer_schema(body: Body) -> dict[str, Any] | None:
    wanted = body.response_format
    if wanted is None or wanted.type == "text":
        return None
    if wanted.json_schema is None:
        return {"type": "object"}
    check_size(wanted.json_schema.definition, "response_format")
    return wanted.json_schema.definition


def check_size(schema: object, param: str) -> None:
    if (size := len(json.dumps(schema, ensure_ascii=False))) > MAX_SCHEMA_CHARS:
        raise Refusal(
            f"{param} has {size:,} characters, over the limit of {MAX_SCHEMA_CHARS:,}; shorten it",
            param,
        )


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 12):
        raise Refusal(f"logit_bias takes token ids as its keys, not {key[:40]!r}", "logit_bias")
    return int(key)

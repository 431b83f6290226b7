"""Reads a request's body within the limits, and checks it against its schema."""

import asyncio
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import ClientDisconnect

from leadout.server.refusals import Refusal, log
from leadout.server.settings import MAX_BODY_BYTES, MAX_SCHEMA_CHARS, STALL_SECONDS
from leadout.server.strict_json import TooLargeError, strict_json

T = TypeVar("T", bound=BaseModel)

MAX_LOGGED_FIELDS = 256


async def receive_body(request: Request) -> bytes:
    # This stops cross-site requests: a form cannot send this type, and a script needs a preflight.
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise Refusal("the body must be JSON; send 'Content-Type: application/json'", status=415)
    too_large = Refusal(f"the body is over {MAX_BODY_BYTES:,} bytes; shorten it", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(STALL_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(
            f"the body did not arrive within {STALL_SECONDS} seconds; send it again", status=408
        ) from None
    return bytes(body)


class UnknownFields:
    """Logs each unknown field once, or refuses it. Clients often send other servers' fields."""

    def __init__(self, strict: bool) -> None:
        self._strict, self._logged = strict, set[str]()

    def ignore(self, param: str) -> None:
        param = param[:200]
        if self._strict:
            raise Refusal(
                f"{param} is not supported; leave it out", param, code="unknown_parameter"
            )
        name = re.sub(r"\[\d+\]", "[]", param)[:80]
        if name not in self._logged and len(self._logged) < MAX_LOGGED_FIELDS:
            self._logged.add(name)
            log.warning("ignoring the field %a; --strict-fields would refuse it", name)


def json_object(body: bytes) -> dict[str, Any]:
    try:
        # JavaScript clients cut a tool's long output by UTF-16 units, which can split an emoji.
        data = strict_json(body, repairs=True)
    except TooLargeError as error:
        raise Refusal(f"the body {error}; shorten it", status=413) from None
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise Refusal("the body must be a JSON object")
    return data


def validated(schema: type[T], data: dict[str, Any], unknown: UnknownFields) -> T:
    try:
        parsed = schema.model_validate(data)
    except ValidationError as error:
        raise _explained(error.errors(include_url=False), data) from None
    for param in islice(_extra_fields(parsed, ""), MAX_LOGGED_FIELDS):
        unknown.ignore(param.removeprefix("."))
    return parsed


def check_size(schema: object, param: str) -> None:
    if (size := len(json.dumps(schema, ensure_ascii=False))) > MAX_SCHEMA_CHARS:
        raise Refusal(
            f"{param} has {size:,} characters, over the limit of {MAX_SCHEMA_CHARS:,}; shorten it",
            param,
        )


def _extra_fields(value: object, path: str) -> Iterator[str]:
    if isinstance(value, list) and value and isinstance(value[0], BaseModel):
        for index, item in enumerate(value):
            yield from _extra_fields(item, f"{path}[{index}]")
    elif isinstance(value, BaseModel) and value.model_extra is not None:
        yield from (f"{path}.{name}" for name in value.model_extra)
        for name, item in vars(value).items():
            yield from _extra_fields(item, f"{path}.{name}")


def _explained(errors: Sequence[ErrorDetails], data: object) -> Refusal:
    # Every branch of a union reports an error. The client most likely meant the branch whose error
    # lies deepest in the body, and among those one that is not about the value's type.
    error = max(errors, key=lambda e: (len(_path(e, data)), not e["type"].endswith("_type")))
    param = "".join(_path(error, data)).lstrip(".")[:200]
    if error["type"] == "missing":
        return Refusal(f"{param} is missing; it is required", param)
    if error["type"] == "none_required":
        return Refusal(f"{param} is not supported; leave it out", param, code="unknown_parameter")
    problem = error["msg"].removeprefix("Value error, ").partition(" or instance of")[0][:300]
    problem = problem.replace(" after validation", "")
    return Refusal(f"{param or 'the body'}: {problem[0].lower()}{problem[1:]}", param or None)


def _path(error: ErrorDetails, data: Any) -> list[str]:
    """Where in the body an error lies, without the names that pydantic gives to union branches."""
    steps = []
    for step in error["loc"]:
        if isinstance(step, int) or (isinstance(data, dict) and data.get(step) is not None):
            steps.append(f"[{step}]" if isinstance(step, int) else f".{step}")
            data = data[step]
    return [*steps, f".{error['loc'][-1]}"] if error["type"] == "missing" else steps

"""Reads a request's body within the limits, and checks it against its schema."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from starlette.requests import ClientDisconnect

from leadout.server.refusals import Refusal
from leadout.server.settings import MAX_BODY_BYTES, MAX_NESTING, STALL_SECONDS

T = TypeVar("T", bound=BaseModel)


async def receive_body(request: Request) -> bytes:
    # A form on another site cannot send this type, and a script has to ask first.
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


def parse_body(schema: type[T], body: bytes) -> T:
    try:
        data = strict_json(body)
    except ValueError as error:
        raise Refusal(f"the body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise Refusal("the body must be a JSON object")
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        raise _explained(error.errors(include_url=False), data) from None


def strict_json(text: str | bytes) -> Any:
    """As `json.loads`, but what could not be written back as JSON is a ValueError too."""
    too_deep = ValueError(f"it is nested more than {MAX_NESTING} deep")
    try:
        data = json.loads(text)
    except RecursionError:
        raise too_deep from None
    level = [data]
    for _ in range(MAX_NESTING):
        groups = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
    if level:
        raise too_deep
    try:
        json.dumps(data, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeEncodeError:
        raise ValueError("it holds a lone surrogate") from None
    return data


def _explained(errors: Sequence[ErrorDetails], data: object) -> Refusal:
    # Each branch of a union reports. The one that got furthest is the one that was meant.
    error = max(errors, key=lambda error: len(_path(error, data)))
    param = "".join(_path(error, data)).lstrip(".")[:200]
    if error["type"] == "extra_forbidden":
        return Refusal(f"{param} is not supported; leave it out", param, code="unknown_parameter")
    if error["type"] == "missing":
        return Refusal(f"{param} is missing; it is required", param)
    problem = error["msg"].removeprefix("Value error, ").partition(" or instance of")[0][:300]
    return Refusal(f"{param}: {problem[0].lower()}{problem[1:]}", param)


def _path(error: ErrorDetails, data: Any) -> list[str]:
    """Where in the body an error lies, without the names that pydantic gives to union branches."""
    steps = []
    for step in error["loc"]:
        if isinstance(step, int) or (isinstance(data, dict) and data.get(step) is not None):
            steps.append(f"[{step}]" if isinstance(step, int) else f".{step}")
            data = data[step]
    return [*steps, f".{error['loc'][-1]}"] if error["type"] == "missing" else steps

"""Failures, in OpenAI's error shape or Anthropic's."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Self

from fastapi import Response

from leadout.errors import LeadoutError, PromptTooLongError, SchemaError

ANTHROPIC_ROUTES = "/v1/messages"  # what their paths start with
ANTHROPIC_TYPES = MappingProxyType(
    {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        500: "api_error",
        503: "overloaded_error",
    }
)

log = logging.getLogger("leadout")


class Refusal(LeadoutError):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code
        self.anthropic_message = message

    @classmethod
    def of(cls, error: Exception) -> Self:
        """What to tell the client. A fault of the server's own goes only to the log."""
        if isinstance(error, cls):
            return error
        # Not a 5xx, which clients would retry with the same seed and so the same result.
        if isinstance(error, SchemaError):
            return cls(str(error), status=422, code="schema_violation")
        if isinstance(error, LeadoutError):
            return cls(str(error))
        if isinstance(error, MemoryError):
            return cls("the server is out of memory; try again, or with fewer tokens", status=503)
        log.error("a request failed: %s: %s", type(error).__name__, error, exc_info=error)
        return cls("the server failed on this request; its log has the cause", status=500)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def anthropic_body(self) -> dict[str, Any]:
        kind = ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.anthropic_message}}

    def response(self, path: str) -> Response:
        """In the shape of the protocol that `path` belongs to."""
        body = self.anthropic_body() if path.startswith(ANTHROPIC_ROUTES) else self.body()
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(json.dumps(body), self.status, headers, "application/json")


@contextmanager
def within_context(context: int) -> Iterator[None]:
    """Refuses a prompt that is too long in OpenAI's and Anthropic's own words, which agents match
    to know that they must compact their conversation."""
    try:
        yield
    except PromptTooLongError as error:
        count = error.tokens or f"more than {context}"
        refusal = Refusal(
            f"This model's maximum context length is {context} tokens. However, your messages "
            f"resulted in {count} tokens, which leaves no room to answer; shorten them",
            code="context_length_exceeded",
        )
        refusal.anthropic_message = f"prompt is too long: {count} tokens > {context - 1} maximum"
        raise refusal from None

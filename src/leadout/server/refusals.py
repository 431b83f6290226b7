"""Failures, in OpenAI's error shape."""

import json
import logging
from typing import Any, Self

from fastapi import Response

from leadout.errors import LeadoutError, PromptTooLongError

log = logging.getLogger("leadout")


class Refusal(LeadoutError):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: Exception) -> Self:
        """What to tell the client. A fault of the server's own goes only to the log."""
        if isinstance(error, cls):
            return error
        if isinstance(error, PromptTooLongError):
            return cls(str(error), code="context_length_exceeded")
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

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        return Response(json.dumps(self.body()), self.status, headers, "application/json")

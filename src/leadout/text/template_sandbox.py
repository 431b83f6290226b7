"""Renders chat templates in the sandbox.

A template is code from a checkpoint. jinja2 keeps it away from Python's objects, but not from
`10 ** 10 ** 10`.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError
from leadout.sandbox import Sandbox, SandboxError

MAX_REQUEST_CHARS = 2**25  # about eight million tokens


class TemplateSandbox:
    def __init__(self) -> None:
        self._sandbox = Sandbox(Path(__file__).with_name("template_worker.py"))

    def render(self, template: str, variables: Mapping[str, Any], must_read: Sequence[str]) -> str:
        """Refuses a template that ignores one of the variables in `must_read`."""
        request = _request_line(template=template, variables=variables, must_read=must_read)
        return str(self._ask(request)["text"])

    def variables(self, template: str) -> frozenset[str]:
        return frozenset(self._ask(_request_line(template=template))["reads"])

    def _ask(self, request: bytes) -> dict[str, Any]:
        try:
            reply: dict[str, Any] = self._sandbox.ask(request)
        except SandboxError as error:
            raise LeadoutError(f"the chat template {error}; pass another chat_template") from None
        except OSError as error:
            raise LeadoutError(f"cannot start Python for the chat template: {error}") from None
        if "error" in reply:
            problem = "".join(char if char.isprintable() else " " for char in reply["error"])
            raise LeadoutError(f"the chat template {problem}")
        return reply


def _request_line(**request: object) -> bytes:
    try:
        line = json.dumps(request, ensure_ascii=False)
        if len(line) > MAX_REQUEST_CHARS:
            raise LeadoutError(
                f"the chat has {len(line):,} characters, over the limit of "
                f"{MAX_REQUEST_CHARS:,}; shorten it"
            )
        return line.encode()
    except UnicodeEncodeError:
        raise LeadoutError("the chat holds a lone surrogate; pass valid Unicode text") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise LeadoutError(
            f"messages, tools and template_kwargs must be plain JSON data: {error}"
        ) from None

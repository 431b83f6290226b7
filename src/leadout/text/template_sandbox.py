"""Renders chat templates in the sandbox.

A template is code from a checkpoint. jinja2 keeps it away from Python's objects, but not from
`10 ** 10 ** 10`.
"""

import json
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError
from leadout.sandbox import Sandbox, SandboxError

MAX_REQUEST_CHARS = 2**25  # about eight million tokens
# Some templates look back over all messages for each message, so the time limit grows with the
# square of their number. It doubles at this many.
MESSAGES_PER_LIMIT = 1024
MAX_TIME_FACTOR = 16


class TemplateFailure(LeadoutError):
    """The template refused its input or failed on it. It may take the input in another shape."""


@dataclass(frozen=True)
class Rendering:
    text: str
    own: Sequence[Sequence[int]]  # the start and end of each piece that the template itself wrote

    def own_until(self, start: int) -> int:
        """The first place from `start` on whose character came from the template's input."""
        index = bisect_right(self.own, start, key=itemgetter(0))
        return max(start, self.own[index - 1][1]) if index else start


class TemplateSandbox:
    def __init__(self) -> None:
        self._sandbox = Sandbox(Path(__file__).with_name("template_worker.py"))

    def render(
        self,
        template: str,
        variables: Mapping[str, Any],
        must_read: Sequence[str],
        kept: Mapping[str, Sequence[str]],
    ) -> Rendering:
        """Refuses a template that ignores one of the variables in `must_read`. `kept` gives,
        for a role, the markers that count as the template's own in the text of its messages."""
        request = _request_line(
            template=template, variables=variables, must_read=must_read, kept=kept
        )
        factor = 1 + (len(variables["messages"]) / MESSAGES_PER_LIMIT) ** 2
        reply = self._ask(request, min(factor, MAX_TIME_FACTOR))
        return Rendering(reply["text"], reply["own"])

    def variables(self, template: str) -> frozenset[str]:
        return frozenset(self._ask(_request_line(template=template))["reads"])

    def _ask(self, request: bytes, time_factor: float = 1) -> dict[str, Any]:
        try:
            reply: dict[str, Any] = self._sandbox.ask(request, time_factor)
        except SandboxError as error:
            raise LeadoutError(f"the chat template {error}; pass another chat_template") from None
        except OSError as error:
            raise LeadoutError(f"cannot start Python for the chat template: {error}") from None
        if "error" in reply:
            problem = "".join(char if char.isprintable() else " " for char in reply["error"])
            raise TemplateFailure(f"the chat template {problem}")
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

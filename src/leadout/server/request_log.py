"""One log line for each request. It never holds any of a request's text."""

import logging
import re
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from leadout.engine.sequence import Sequence

SCOPE_KEY = "leadout.summary"
POLLED_PATHS = ("/health", "/metrics", "/page/markdown")  # logged only when they fail
# An unknown path is shown only if it looks like a mistyped address, such as /v1/v1/messages.
PLAIN_PATH = re.compile(r"[A-Za-z0-9/_.:-]{1,80}")
METHODS = ("GET", "POST", "DELETE", "HEAD", "OPTIONS", "PUT", "PATCH")
CLIENT_LEFT = 499  # nginx's status for a client that leaves before the response starts

log = logging.getLogger("leadout.requests")


@dataclass
class Summary:
    """What a route that generates adds to its line."""

    sequences: list[Sequence] = field(default_factory=list)
    n: int = 1  # sequences to each prompt
    arrival: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None
    stream_status: int | None = None  # of an error that came after the stream's 200

    def __str__(self) -> str:
        outputs = [sequence.output for sequence in self.sequences]
        stats = [output.stats for output in outputs]
        generated = sum(len(output.token_ids) for output in outputs)
        fields = [
            f"prompt={sum(each.prompt_tokens for each in stats[:: self.n])}",
            f"cached={sum(each.cached_tokens for each in stats[:: self.n])}",
            *self._misses(),
            f"generated={generated}",
        ]
        if starts := [each.caches.ready_at for each in self.sequences if each.caches.ready_at]:
            fields.append(f"before_prefill={min(starts) - self.arrival:.3f}s")
        if self.first_token_seconds is not None:
            fields.append(f"first_token={self.first_token_seconds:.2f}s")
        if seconds := max(each.decode_seconds for each in stats):
            # An answer's first token comes with its prefill.
            decoded = generated - sum(output.started for output in outputs)
            fields.append(f"tokens_per_second={decoded / seconds:.1f}")
        if drafted := sum(each.drafted for each in stats):
            fields.append(f"acceptance={sum(each.accepted for each in stats) / drafted:.2f}")
        if self.stream_status:
            fields.append(f"error={self.stream_status}")
        elif not all(output.finish_reason for output in outputs):
            fields.append("unfinished")
        return " ".join(fields)

    def _misses(self) -> list[str]:
        """Why tokens were prefilled that the server had read before."""
        misses = [sequence.caches.misses for sequence in self.sequences if not sequence.error]
        reread = sum((Counter(each.reread) for each in misses), Counter[str]())
        fields = [f"reread_{cause}={tokens}" for cause, tokens in reread.items()]
        return fields + [f"differs_at={each.differs_at}" for each in misses if each.differs_at][:1]


class LogRequests:
    def __init__(self, app: ASGIApp, paths: Collection[str]) -> None:
        """`paths` are the known routes. Any other path could hold a user's text, so it is not
        logged in full."""
        self._app, self._paths = app, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        status, summary = CLIENT_LEFT, scope.setdefault(SCOPE_KEY, Summary())

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, noted)
        finally:
            path = scope["path"]
            if path not in self._paths and "route" in scope:
                path = scope["route"].path_format
            elif path not in self._paths and not PLAIN_PATH.fullmatch(path):
                path = "(another path)"
            method = scope["method"] if scope["method"] in METHODS else "(another method)"
            if status != 200 or path not in POLLED_PATHS:
                log.info(
                    "%s %s %d%s", method, path, status, f" {summary}" if summary.sequences else ""
                )

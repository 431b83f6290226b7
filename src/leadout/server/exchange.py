"""One HTTP request, from its body to its last byte or its client's leaving."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from leadout.server.async_engine import AnswerUpdate, AsyncEngine
from leadout.server.bodies import parse_body
from leadout.server.refusals import Refusal
from leadout.server.replies import Reply
from leadout.server.schema import Body
from leadout.server.settings import STALL_SECONDS

B = TypeVar("B", bound=Body)

STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
)


class Exchange(Response, Generic[B]):
    """Starlette's own responses notice a disconnect only once they have something to send."""

    def __init__(
        self, engine: AsyncEngine, schema: type[B], prepare: Callable[[B], Reply], body: bytes
    ) -> None:
        super().__init__()
        self._engine, self._schema, self._prepare, self._received = engine, schema, prepare, body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [
            asyncio.create_task(self._answer(scope, receive, send)),
            asyncio.create_task(_disconnect(receive)),
        ]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await asyncio.to_thread(parse_body, self._schema, self._received)
            self._received = b""
            with self._engine.reserve(body.answers) as answers:
                reply = await asyncio.to_thread(self._prepare, body)
                updates = answers.updates(reply.sequences)
                if body.stream:
                    await _stream(_events(reply, updates), send)
                    return
                written = [update async for update in updates]
            whole = await asyncio.to_thread(lambda: _json(reply.whole(written)))
            response = Response(whole, media_type="application/json")
        except Exception as error:
            response = Refusal.of(error).response()
        await response(scope, receive, send)


async def _events(reply: Reply, updates: AsyncIterator[AnswerUpdate]) -> AsyncIterator[str]:
    try:
        async for update in updates:
            yield _json(reply.chunk(update))
        if reply.streams_usage:
            yield _json(reply.usage_chunk())
    except Exception as error:
        yield _json(Refusal.of(error).body())
    yield "[DONE]"


async def _stream(events: AsyncIterator[str], send: Send) -> None:
    try:
        await send({"type": "http.response.start", "status": 200, "headers": [*STREAM_HEADERS]})
        async for event in events:
            data = f"data: {event}\n\n".encode()
            async with asyncio.timeout(STALL_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": True})
        async with asyncio.timeout(STALL_SECONDS):
            await send({"type": "http.response.body", "body": b""})
    except OSError:  # the client is gone, or as good as gone: TimeoutError is one too
        pass


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _json(data: Any) -> str:
    # As ASCII, since some clients end a line at U+2028 or U+0085.
    return json.dumps(data, separators=(",", ":"), allow_nan=False)

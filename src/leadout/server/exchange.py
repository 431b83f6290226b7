"""One HTTP request that generates, from reading its body to the last byte or a disconnect."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from leadout.server.answers import Answer
from leadout.server.async_engine import AnswerUpdate, AsyncEngine
from leadout.server.generation import Generator
from leadout.server.protocols.reply import Event, Reply
from leadout.server.refusals import Refusal
from leadout.server.request_log import SCOPE_KEY, Summary
from leadout.server.settings import KEEP_ALIVE_SECONDS, STALL_SECONDS

STREAM_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
)
KEEP_ALIVE = ": keep-alive\n\n"  # a comment, which clients skip


class Exchange(Response):
    """A response that watches for a disconnect all the time. Starlette's own responses notice one
    only when they send, so a long prefill would go on after the client has left."""

    def __init__(
        self, engine: AsyncEngine, generator: Generator, parse: Callable[[], Reply]
    ) -> None:
        super().__init__()
        self._engine, self._generator, self._parse = engine, generator, parse
        self._arrival = time.perf_counter()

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
        summary: Summary = scope[SCOPE_KEY]
        reply = None
        try:
            reply = await asyncio.to_thread(self._parse)
            del self._parse  # it holds the body's bytes
            with self._engine.reserve(reply.request.answers) as reserved:
                answers = await asyncio.to_thread(self._generator.prepare, reply.request)
                sequences = [answer.sequence for answer in answers]
                summary.sequences, summary.n = sequences, reply.request.n
                updates = self._timed(reserved.updates(sequences, KEEP_ALIVE_SECONDS), summary)
                if reply.streams:
                    await _stream(_events(reply, answers, updates, summary), send)
                    return
                written = [update async for update in updates if update]
            whole = await asyncio.to_thread(
                lambda: as_json(reply.whole([answers[each.index].delta(each) for each in written]))
            )
            response = Response(whole, media_type="application/json")
        except Exception as error:
            refusal = Refusal.of(error)
            response = refusal.response(scope["path"])
            if reply and reply.streams and refusal.code in reply.codes_in_stream:
                summary.stream_status = refusal.status
                text = _server_sent([*reply.opening(0), *reply.failure(refusal)])
                response = Response(text, media_type="text/event-stream")
        await response(scope, receive, send)

    async def _timed(
        self, updates: AsyncIterator[AnswerUpdate | None], summary: Summary
    ) -> AsyncIterator[AnswerUpdate | None]:
        async for update in updates:
            if update and summary.first_token_seconds is None:
                summary.first_token_seconds = time.perf_counter() - self._arrival
            yield update


async def _events(
    reply: Reply,
    answers: list[Answer],
    updates: AsyncIterator[AnswerUpdate | None],
    summary: Summary,
) -> AsyncIterator[str]:
    def render(update: AnswerUpdate) -> str:
        return _server_sent(reply.events(answers[update.index].delta(update)))

    try:
        yield _server_sent(reply.opening(answers[0].sequence.output.stats.prompt_tokens))
        last_sent = time.monotonic()
        async for update in updates:
            if update and update.completion:  # checking a schema would hold up the other streams
                text = await asyncio.to_thread(render, update)
            else:
                text = render(update) if update else ""
            # The stream is silent during a prefill, in the queue, and while a thought is hidden.
            if text or not update or time.monotonic() - last_sent > KEEP_ALIVE_SECONDS:
                yield text or _server_sent(reply.keep_alive()) or KEEP_ALIVE
                last_sent = time.monotonic()
        yield _server_sent(reply.closing())
    except Exception as error:
        refusal = Refusal.of(error)
        summary.stream_status = refusal.status
        yield _server_sent(reply.failure(refusal))


def _server_sent(events: list[Event]) -> str:
    lines = []
    for event in events:
        if not isinstance(event, str) and "type" in event:
            lines.append(f"event: {event['type']}\n")
        lines.append(f"data: {event if isinstance(event, str) else as_json(event)}\n\n")
    return "".join(lines)


async def _stream(events: AsyncIterator[str], send: Send) -> None:
    try:
        await send({"type": "http.response.start", "status": 200, "headers": [*STREAM_HEADERS]})
        async for text in events:
            if text:
                message = {"type": "http.response.body", "body": text.encode(), "more_body": True}
                async with asyncio.timeout(STALL_SECONDS):
                    await send(message)
        async with asyncio.timeout(STALL_SECONDS):
            await send({"type": "http.response.body", "body": b""})
    except OSError:  # the client has left, or has stopped reading (TimeoutError is an OSError)
        pass


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def as_json(data: Any) -> str:
    # As ASCII, since some clients end a line at U+2028 or U+0085.
    return json.dumps(data, separators=(",", ":"), allow_nan=False)

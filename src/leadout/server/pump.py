"""Steps the scheduler on one thread, and hands what it writes to the event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from leadout.engine.request import Request
from leadout.engine.results import Chunk, Completion
from leadout.engine.scheduler import Scheduler
from leadout.server.metrics import Metrics
from leadout.server.refusals import Refusal
from leadout.server.settings import MAX_ANSWERS

MAX_UNSENT_CHUNKS = 64  # for each answer, before it is paused


@dataclass(frozen=True)
class Update:
    index: int  # among the answers of one HTTP request
    chunk: Chunk
    completion: Completion | None  # comes with the last chunk


class Pump:
    """Its public methods are for the event loop."""

    def __init__(self, scheduler: Scheduler, capacity: int) -> None:
        """`capacity` is the most answers that may run and wait together."""
        self.scheduler, self.metrics = scheduler, Metrics(scheduler)
        self._capacity, self._taken = capacity, 0
        self._feeds: dict[Request, Feed] = {}
        self._work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._closed = False

    @contextmanager
    def feed(self, answers: int) -> Iterator["Feed"]:
        """Room for one HTTP request's answers. Those unfinished at the end are cancelled."""
        if answers > (most := min(MAX_ANSWERS, self._capacity)):
            raise Refusal(
                f"the request asks for {answers} answers, over the limit of {most}; "
                "lower n, or send fewer prompts",
                "n",
            )
        if self._taken + answers > self._capacity:
            raise Refusal("the queue is full; try again shortly", status=429, code="queue_full")
        self._taken += answers
        feed = Feed(self)
        try:
            yield feed
        finally:
            self._taken -= answers
            for request in feed.requests:
                del self._feeds[request]
            feed.cancel()

    def add(self, request: Request, feed: "Feed") -> None:
        self._feeds[request] = feed
        self.scheduler.add(request)

    def wake(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._work.set()

    def fail_all(self, error: Exception) -> None:
        for request, feed in self._feeds.copy().items():
            feed.post(request, error, None)

    def close(self) -> None:
        self._closed = True
        self._work.set()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while not self._closed:
            self._work.wait()
            self._work.clear()
            try:
                while self.scheduler.busy and not self._closed:
                    self._step()
            except Exception as error:  # the clients must hear of it, and the next be served
                self.fail_all(error)

    def _step(self) -> None:
        with self.metrics.pass_seconds.time():
            outcomes = self.scheduler.step()
        for request, outcome in outcomes:
            if feed := self._feeds.get(request):
                is_last = isinstance(outcome, Chunk) and request.finish_reason is not None
                feed.post(request, outcome, request.completion() if is_last else None)


class Feed:
    """The chunks of one HTTP request's answers, in the order that they are written."""

    def __init__(self, pump: Pump) -> None:
        self._pump, self._metrics = pump, pump.metrics
        self._loop, self._arrival = asyncio.get_running_loop(), time.perf_counter()
        self._updates: asyncio.Queue[Update | Exception] = asyncio.Queue()
        self.requests: Sequence[Request] = ()
        self._unfinished: dict[Request, int] = {}
        self._begun: set[int] = set()
        self._paused = False

    async def updates(self, requests: Sequence[Request]) -> AsyncIterator[Update]:
        """Start the answers. Raises what ends any one of them."""
        self.requests = requests
        for index, request in enumerate(requests):
            self._unfinished[request] = index
            self._pump.add(request, self)
        self._pump.wake()
        while self._unfinished or not self._updates.empty():
            if self._updates.empty():
                self._pause(False)
            update = await self._updates.get()
            if isinstance(update, Exception):
                raise update
            yield update

    def post(
        self, request: Request, outcome: Chunk | Exception, completion: Completion | None
    ) -> None:
        """From any thread."""
        with suppress(RuntimeError):  # the loop has closed, and the client is gone with it
            self._loop.call_soon_threadsafe(self._take, request, outcome, completion)

    def cancel(self) -> None:
        for request in self._unfinished:
            self._pump.scheduler.cancel(request)
            self._metrics.answers.labels("cancelled").inc()
        self._unfinished.clear()
        self._pause(False)
        self._pump.wake()

    def _take(
        self, request: Request, outcome: Chunk | Exception, completion: Completion | None
    ) -> None:
        if (index := self._unfinished.get(request)) is None:
            return
        if isinstance(outcome, Exception):
            del self._unfinished[request]
            self._pump.scheduler.cancel(request)
            self._metrics.answers.labels("error").inc()
            self._updates.put_nowait(outcome)
            return
        self._updates.put_nowait(Update(index, outcome, completion))
        seconds = time.perf_counter() - self._arrival
        self._metrics.count_chunk(outcome)
        if index not in self._begun:
            self._begun.add(index)
            self._metrics.first_token_seconds.observe(seconds)
        if completion:
            del self._unfinished[request]
            self._metrics.count_answer(completion)
            self._metrics.answer_seconds.observe(seconds)
        if self._updates.qsize() > MAX_UNSENT_CHUNKS * len(self.requests):
            self._pause(True)

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused, scheduler = paused, self._pump.scheduler
            self._metrics.stalled.inc(1 if paused else -1)
            for request in self._unfinished:
                (scheduler.pause if paused else scheduler.resume)(request)
            self._pump.wake()

"""Steps the engine on a thread of its own, and hands its updates to the event loop."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from leadout.engine.llm_engine import LLMEngine, Update
from leadout.engine.results import Chunk, Completion
from leadout.engine.sequence import Sequence
from leadout.server.metrics import Metrics
from leadout.server.refusals import Refusal, log
from leadout.server.settings import MAX_ANSWERS

MAX_UNSENT_CHUNKS = 64  # per answer; a request whose client falls further behind is paused


@dataclass(frozen=True)
class AnswerUpdate:
    index: int  # among the answers of one HTTP request
    chunk: Chunk
    completion: Completion | None  # comes with the last chunk


class AsyncEngine:
    """Call its public methods only from the event loop's thread."""

    def __init__(self, engine: LLMEngine, capacity: int) -> None:
        """`capacity` is the most answers that may run and wait together."""
        self.engine, self.metrics = engine, Metrics(engine)
        self.fault: str | None = None  # why the engine loop failed, until it runs a step again
        self._capacity, self._taken = capacity, 0
        self._work = threading.Event()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._closed = False

    @contextmanager
    def reserve(self, answers: int) -> Iterator["Reservation"]:
        """Reserve places for one request's answers. Leaving the block aborts the unfinished."""
        if answers > (most := min(MAX_ANSWERS, self._capacity)):
            raise Refusal(
                f"the request asks for {answers} answers, over the limit of {most}; "
                "lower n, or send fewer prompts",
                "n",
            )
        if self._taken + answers > self._capacity:
            raise Refusal("the queue is full; try again shortly", status=429, code="queue_full")
        self._taken += answers
        reserved = Reservation(self)
        try:
            yield reserved
        finally:
            self._taken -= answers
            reserved.abort()

    def wake(self) -> None:
        if self._thread.ident is None:
            self._thread.start()
        self._work.set()

    def close(self) -> None:
        self._closed = True
        self._work.set()
        if self._thread.is_alive():
            self._thread.join()
        if store := self.engine.caches.store:
            store.flush()

    def _run(self) -> None:
        while not self._closed:
            self._work.wait()
            self._work.clear()
            try:
                while self.engine.busy and not self._closed:
                    with self.metrics.pass_seconds.time():
                        self.engine.step()
                    self.fault = None
            except BaseException as error:  # even SystemExit, or every client would wait forever
                self.fault = type(error).__name__
                log.error("the engine loop failed", exc_info=error)
                message = f"the engine failed ({self.fault}); see the server's log"
                self.engine.fail_all(Refusal(message, status=500))


class Reservation:
    """Runs one HTTP request's answers, and yields their chunks as they are generated."""

    def __init__(self, owner: AsyncEngine) -> None:
        self._engine, self._wake, self._metrics = owner.engine, owner.wake, owner.metrics
        self._loop, self._arrival = asyncio.get_running_loop(), time.perf_counter()
        self._updates: asyncio.Queue[AnswerUpdate | Exception] = asyncio.Queue()
        self._unfinished: dict[Sequence, int] = {}
        self._begun: set[int] = set()
        self._paused = False

    async def updates(
        self, sequences: list[Sequence], patience: float
    ) -> AsyncIterator[AnswerUpdate | None]:
        """Start the answers, and yield their updates. Raises if any answer fails, and yields None
        whenever `patience` seconds pass without an update."""
        for index, sequence in enumerate(sequences):
            self._unfinished[sequence] = index
            self._engine.add(sequence, self._post)
        self._wake()
        while self._unfinished or not self._updates.empty():
            if self._updates.empty():
                self._pause(False)
            update = None
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    update = await self._updates.get()
            if isinstance(update, Exception):
                raise update
            yield update

    def abort(self) -> None:
        for sequence in self._unfinished:
            self._engine.abort(sequence)
            self._metrics.answers.labels("cancelled").inc()
        self._unfinished.clear()
        self._pause(False)

    def _post(self, update: Update) -> None:
        with suppress(RuntimeError):  # the event loop has closed, so no client is left to tell
            self._loop.call_soon_threadsafe(self._take, update)

    def _take(self, update: Update) -> None:
        sequence, outcome = update.sequence, update.outcome
        if (index := self._unfinished.get(sequence)) is None:
            return
        if update.last:
            del self._unfinished[sequence]
        if isinstance(outcome, Exception):
            self._metrics.answers.labels("error").inc()
            self._updates.put_nowait(outcome)
            return
        completion = sequence.output.completion() if update.last else None
        self._updates.put_nowait(AnswerUpdate(index, outcome, completion))
        seconds = time.perf_counter() - self._arrival
        self._metrics.count_chunk(outcome)
        if index not in self._begun:
            self._begun.add(index)
            self._metrics.first_token_seconds.observe(seconds)
        if completion:
            self._metrics.count_answer(completion)
            self._metrics.answer_seconds.observe(seconds)
        if self._updates.qsize() > MAX_UNSENT_CHUNKS * len(self._begun):
            self._pause(True)

    def _pause(self, paused: bool) -> None:
        if paused != self._paused:
            self._paused, scheduler = paused, self._engine.scheduler
            self._metrics.stalled.inc(1 if paused else -1)
            for sequence in self._unfinished:
                (scheduler.pause if paused else scheduler.resume)(sequence)
            self._wake()

"""Answers for callers who wait for them. One waiting thread at a time steps the batch for all."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from leadout.engine.request import Request
from leadout.engine.results import Chunk, Completion
from leadout.engine.scheduler import Scheduler
from leadout.errors import LeadoutError

Progress = Callable[[int, int], None]
Inbox = deque[Chunk | Exception]

UNREAD_CHUNKS = 4  # a stream that nobody reads is written no further ahead than this


class Stream:
    """Yields an answer's chunks. Dropping or closing it cancels the rest."""

    def __init__(self, chunks: Generator[Chunk, None, Completion]) -> None:
        self._chunks = chunks
        self._result: Completion | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Chunk:
        try:
            return next(self._chunks)
        except StopIteration as end:
            self._result = self._result or end.value
            raise StopIteration from None

    def close(self) -> None:
        self._chunks.close()

    def result(self) -> Completion:
        """Write whatever is left, and return the whole answer."""
        deque(self, maxlen=0)
        if self._result is None:
            raise LeadoutError("the stream ended early, so it has no result; start it again")
        return self._result


class Streams:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._inboxes: dict[Request, Inbox] = {}
        self._streaming: set[Request] = set()
        self._stepped = threading.Condition()
        self._stepper: int | None = None  # a thread's id

    def open(self, request: Request, progress: Progress | None) -> Stream:
        return Stream(self._chunks(request, progress))

    def write_all(self, requests: Sequence[Request]) -> list[Completion]:
        with self._submitted(requests) as inbox:
            for request in requests:
                while request in self._inboxes or inbox:
                    self._take(inbox, request)
        return [request.completion() for request in requests]

    def _chunks(
        self, request: Request, progress: Progress | None
    ) -> Generator[Chunk, None, Completion]:
        with self._submitted([request], streaming=True) as inbox:
            while request in self._inboxes or inbox:
                self._scheduler.resume(request)
                if chunk := self._take(inbox, request):
                    yield chunk
                elif progress and not request.prefilled:
                    progress(len(request.tokens) - request.unread, len(request.tokens))
        return request.completion()

    @contextmanager
    def _submitted(self, requests: Sequence[Request], streaming: bool = False) -> Iterator[Inbox]:
        inbox: Inbox = deque()
        try:
            self._streaming.update(requests if streaming else ())
            for request in requests:
                self._inboxes[request] = inbox
                self._scheduler.add(request)
            yield inbox
        finally:
            self._streaming.difference_update(requests)
            for request in requests:
                if self._inboxes.pop(request, None) is not None:
                    self._scheduler.cancel(request)

    def _take(self, inbox: Inbox, request: Request) -> Chunk | None:
        """The next chunk, if one is there after a step at the most."""
        thread = threading.get_ident()
        with self._stepped:
            outer = self._stepper  # this very thread, if a logits processor has called the model
            waiting = not inbox and request in self._inboxes
            if stepping := waiting and outer in (None, thread):
                self._stepper = thread
            elif waiting:
                self._stepped.wait()
        if stepping:
            self._step(outer)
        outcome = inbox.popleft() if inbox else None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def _step(self, outer: int | None) -> None:
        try:
            for request, outcome in self._scheduler.step():
                if (inbox := self._inboxes.get(request)) is None:
                    continue
                inbox.append(outcome)
                if request.finish_reason or isinstance(outcome, Exception):
                    self._inboxes.pop(request, None)
                elif request in self._streaming and len(inbox) >= UNREAD_CHUNKS:
                    self._scheduler.pause(request)
        finally:
            with self._stepped:
                self._stepper = outer
                self._stepped.notify_all()

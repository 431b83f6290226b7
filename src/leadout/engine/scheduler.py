"""Chooses the requests for each step. They join and leave between steps, oldest first.

Any request's cache may be dropped at any time: the loop reads its tokens again, and goes on to the
same text. So requests are admitted by what they need soon, not by all that they might.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from leadout.engine.loop import Engine
from leadout.engine.prefix_cache import PrefixCache
from leadout.engine.request import Request, Session
from leadout.engine.results import Chunk
from leadout.errors import LeadoutError
from leadout.machine import available_memory, format_bytes
from leadout.settings import BatchLimits

Outcome = tuple[Request, Chunk | Exception]

MEGABYTE = 10**6
FREE_SHARE = 0.7  # of the free memory, when no budget is given
SPARE_SLOTS = 96  # that a cache holds for drafts
HEADROOM = 256  # tokens that a request must have room to write before it is admitted


class Scheduler:
    """One thread at a time may call `step`. The rest is for any thread, and never waits."""

    def __init__(
        self,
        engine: Engine,
        limits: BatchLimits,
        on_answer: Callable[[Sequence[int]], None] | None = None,
    ) -> None:
        self._engine, self._limits, self._on_answer = engine, limits, on_answer
        kept = None if limits.prefix_memory is None else limits.prefix_memory * MEGABYTE
        self._prefixes = PrefixCache(kept)
        free = FREE_SHARE * available_memory()
        self._budget = (limits.cache_memory or 0) * MEGABYTE or max(free - (kept or 0), free / 2)
        self._requests: dict[Request, None] = {}  # in order of arrival
        self._admitted: set[Request] = set()
        self._paused: set[Request] = set()
        self._suspects: set[Request] = set()  # of a failed step; each runs alone till it is cleared
        self._in_step: set[Request] = set()
        self._cancelled: deque[Request] = deque()
        self._outcomes: list[Outcome] = []
        self._lock = threading.RLock()  # a logits processor may call the model

    @property
    def busy(self) -> bool:
        return bool(self._cancelled or self._outcomes or self._requests.keys() - self._paused)

    @property
    def running(self) -> int:
        return len(self._admitted)

    @property
    def waiting(self) -> int:
        return max(len(self._requests) - len(self._admitted), 0)

    @property
    def prefix_bytes(self) -> int:
        return self._prefixes.nbytes

    def add(self, request: Request) -> None:
        self._requests[request] = None

    def pause(self, request: Request) -> None:
        """Hold a request back until its reader has caught up."""
        if request in self._requests:
            self._paused.add(request)

    def resume(self, request: Request) -> None:
        self._paused.discard(request)

    def cancel(self, request: Request) -> None:
        self._cancelled.append(request)
        if self._lock.acquire(blocking=False):
            try:
                if not self._in_step:
                    self._drop_cancelled()
            finally:
                self._lock.release()

    def clear_prefixes(self) -> None:
        self._prefixes.clear()

    def step(self) -> list[Outcome]:
        """One pass. An exception in the list has ended its request, and no other."""
        with self._lock:
            if not self._in_step:
                self._drop_cancelled()
            if batch := self._choose():
                self._in_step.update(batch)
                try:
                    self._run(batch)
                finally:
                    self._in_step.difference_update(batch)
            if not self._in_step:
                self._drop_cancelled()
            outcomes, self._outcomes = self._outcomes, []
            return outcomes

    def _choose(self) -> list[Request]:
        requests = [request for request in [*self._requests] if request not in self._in_step]
        paused, batch, full = self._paused.copy(), list[Request](), False
        held = promised = 0  # bytes: now, and when all have used their headroom
        for request in sorted(requests, key=paused.__contains__):
            admitted = request in self._admitted
            if full and not admitted:
                continue
            now, soon = self._bytes(request), self._bytes(request, HEADROOM)
            room = (held + now if admitted else promised + soon) <= self._budget
            if request in paused:
                fits = admitted and room
            elif not batch:
                fits = self._fits_alone(request)
            else:
                fits = room and len(batch) < self._limits.max_batch
                full |= not fits  # or small requests would starve a large one
            if fits:
                held, promised = held + now, promised + soon
                self._admitted.add(request)
                batch += [] if request in paused else [request]
            elif admitted:
                self._drop_cache(request)
        return [request for request in batch if request in self._suspects][:1] or batch

    def _fits_alone(self, request: Request) -> bool:
        if (need := self._bytes(request)) <= self._budget or not self._limits.cache_memory:
            return True
        error = LeadoutError(
            f"the request needs {format_bytes(need)} of cache, but cache_memory is "
            f"{self._limits.cache_memory} MB; use fewer tokens, or raise it"
        )
        self._end(request, error)
        return False

    def _run(self, batch: list[Request]) -> None:
        sound = (self._admitted - self._in_step) | {*batch}  # not those of an outer step
        for request in batch:
            if request.unread:
                self._prefixes.supply(request, [other.session for other in sound - {request}])
        written = [request.written for request in batch]
        try:
            outcomes = self._engine.step(batch)
        except BaseException as error:
            self._recover(batch, written, error)
            if not isinstance(error, Exception):
                raise
            return
        for request, outcome in outcomes:
            self._suspects.discard(request)
            if isinstance(outcome, Exception):
                self._end(request, outcome)
                continue
            self._outcomes.append((request, outcome))
            if request.finish_reason:
                if self._on_answer:
                    self._on_answer(request.tokens[request.sampler.prompt_length :])
                self._release(request, keep_cache=True)

    def _recover(self, batch: list[Request], written: list[int], error: BaseException) -> None:
        """The step left the caches in an unknown state, and did not say whose fault that was."""
        for request, before in zip(batch, written, strict=True):
            self._drop_cache(request)
            if request.written != before:
                self._end(request, LeadoutError("the answer was interrupted; ask for it again"))
            elif isinstance(error, Exception) and len(batch) == 1:
                self._end(request, error)
            elif isinstance(error, Exception):
                self._suspects.add(request)

    def _end(self, request: Request, error: Exception) -> None:
        if isinstance(error, MemoryError):
            error = LeadoutError("out of memory; use fewer tokens or smaller weights")
        self._outcomes.append((request, error))
        self._release(request, keep_cache=False)

    def _drop_cancelled(self) -> None:
        while self._cancelled:
            self._release(self._cancelled.popleft(), keep_cache=True)

    def _release(self, request: Request, keep_cache: bool) -> None:
        if keep_cache and request.session.target is not None:
            tokens = len(request.session.source) + len(request.tokens)
            self._prefixes.keep(request.session, tokens, self._bytes(request))
        self._drop_cache(request)
        self._requests.pop(request, None)
        self._paused.discard(request)
        self._suspects.discard(request)

    def _drop_cache(self, request: Request) -> None:
        request.session, request.unread = Session(request.session.source), len(request.tokens)
        self._admitted.discard(request)

    def _bytes(self, request: Request, headroom: int = 0) -> int:
        sampler = request.sampler
        answer = min(request.written + headroom, sampler.max_tokens) * request.settings.num_beams
        slots = len(request.session.source) + sampler.prompt_length + answer + SPARE_SLOTS
        return slots * self._engine.abilities.cache_bytes_per_token

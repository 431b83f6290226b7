"""The one driver of the engine loop. The library, batches, training and the server all use it."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from leadout.cache.protocol import CacheFullError
from leadout.engine.batch_proposer import BatchProposer
from leadout.engine.cache_manager import CacheManager, PrefixReuse
from leadout.engine.inputs import InputProcessor, Target
from leadout.engine.results import Chunk
from leadout.engine.runner import Runner
from leadout.engine.scheduler import Batch, Scheduler
from leadout.engine.sequence import Sequence
from leadout.engine.step import step
from leadout.errors import LeadoutError
from leadout.model import abilities
from leadout.settings import BatchLimits
from leadout.speculation.drafters.lookup import HistoryDrafter
from leadout.speculation.drafters.protocol import Drafts
from leadout.speculation.speculator import Speculator


@dataclass(slots=True)
class Update:
    sequence: Sequence
    outcome: Chunk | Exception  # an exception has ended this sequence, and no other
    last: bool


Listener = Callable[[Update], object]  # called on the thread that steps


class LLMEngine:
    """Add sequences, and step. Any thread may call any method, and only `step` waits."""

    def __init__(
        self,
        target: Target,
        drafts: Drafts,
        limits: BatchLimits | None = None,
        clock: Callable[[], float] = time.perf_counter,
        reuse: PrefixReuse | None = None,
    ) -> None:
        self.target, self.drafts, self._clock = target, drafts, clock
        model, limits = target.model, limits or BatchLimits()
        self._history = HistoryDrafter() if limits.share_text else None
        drafters = [*([self._history] if self._history else []), *drafts.drafters]
        speculator = Speculator(model, drafters)
        self._proposer = BatchProposer(model, clock)
        self._runner = Runner(model, speculator.target_costs, clock)
        self.inputs = InputProcessor(target, speculator)
        self.caches = CacheManager(target, drafters, limits, reuse or PrefixReuse())
        self.scheduler = Scheduler(self.caches, limits.max_batch, abilities(model).prefill_rows)
        self._listeners: dict[Sequence, Listener] = {}
        self._aborted: deque[Sequence] = deque()
        self._in_step: set[Sequence] = set()
        self._lock = threading.RLock()
        self._stepped = threading.Condition(self._lock)
        self._stepper: int | None = None  # the id of the thread that is in a step
        self._process = os.getpid()

    @property
    def busy(self) -> bool:
        return self.scheduler.busy

    def add(self, sequence: Sequence, listener: Listener) -> None:
        self._notice_fork()
        self._listeners[sequence] = listener
        self.scheduler.add(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Its listener gets no more updates. Aborting a sequence that has ended does nothing."""
        self._notice_fork()
        if self._listeners.pop(sequence, None):
            with self._lock:
                self._aborted.append(sequence)
                if self._stepper is None:
                    self._remove_aborted()

    def fail_all(self, error: Exception) -> None:
        for sequence, listener in self._listeners.copy().items():
            self.abort(sequence)
            listener(Update(sequence, error, last=True))

    def step(self, unless: Callable[[], bool] = lambda: False) -> None:
        """Run one step, or wait for the one that another thread is running. Return early if
        `unless()` is true. It is checked under the lock, so no wake-up is lost."""
        self._notice_fork()
        with self._lock:
            if unless():
                return
            # A logits processor may call the model, and so step from within a step.
            if (outer := self._stepper) not in (None, threading.get_ident()):
                self._stepped.wait()
                return
            self._stepper = threading.get_ident()
        try:
            self._step()
        finally:
            with self._lock:
                self._stepper = outer
                if outer is None:
                    self._remove_aborted()
                self._stepped.notify_all()

    def _step(self) -> None:
        start, batch = self._clock(), self.scheduler.schedule(excluded=self._in_step)
        generated = {sequence: sequence.generated for sequence in batch.sequences}
        self._in_step.update(batch.sequences)
        try:
            step(batch, self._proposer, self._runner)
            self.scheduler.suspects.difference_update(batch.decoding)
        except BaseException as error:
            self._recover(batch, generated, error)
            if not isinstance(error, Exception):
                raise
        finally:
            self._in_step.difference_update(batch.sequences)
            seconds = self._clock() - start
            if starved := [s for s in batch.sequences if isinstance(s.error, MemoryError)]:
                self._retry([s for s in starved if not _is_half_committed(s, generated[s])])
            for sequence in batch.sequences:
                self._report(sequence, seconds)

    def _recover(self, batch: Batch, generated: dict[Sequence, int], error: BaseException) -> None:
        """After a failed pass, which does not say which sequence caused it. The caches are in an
        unknown state, unless the pass never began."""
        for sequence in batch.sequences:
            if not isinstance(error, CacheFullError):
                self.scheduler.drop_caches(sequence, "failed_pass")
            if _is_half_committed(sequence, generated[sequence]):
                sequence.error = LeadoutError("the answer was interrupted; ask for it again")
            elif isinstance(error, MemoryError):
                sequence.error = sequence.error or error
            elif isinstance(error, Exception) and len(batch.sequences) == 1:
                sequence.error = error
            elif isinstance(error, Exception):
                self.scheduler.suspects.add(sequence)

    def _retry(self, starved: list[Sequence]) -> None:
        """These sequences ran out of memory. They retry the step if any memory can be freed."""
        if starved and self.scheduler.free_memory(starved, excluded=self._in_step):
            for sequence in starved:
                sequence.error = None
                self.caches.undo_step(sequence)

    def _report(self, sequence: Sequence, seconds: float) -> None:
        chunk, error = sequence.output.end_step(seconds), sequence.error
        if isinstance(error, MemoryError) and not isinstance(error, LeadoutError):
            sequence.error = error = LeadoutError(
                "out of memory; use fewer tokens or smaller weights"
            )
        listener = self._listeners.get(sequence)
        if last := bool(error or sequence.output.finish_reason):
            self.scheduler.remove(sequence, keep_prefix=not error)
            if self._history and not error and sequence.caches.salt is None:
                self._history.remember(sequence.output.token_ids)
            self._listeners.pop(sequence, None)
        if listener and (outcome := error or chunk):
            listener(Update(sequence, outcome, last))

    def _remove_aborted(self) -> None:
        while self._aborted:
            self.scheduler.remove(self._aborted.popleft(), keep_prefix=True)

    def _notice_fork(self) -> None:
        """A forked child has only the thread that forked. A step that another thread was running
        never finishes there, and leaves its caches half written."""
        if self._process == os.getpid():
            return
        self._process, self._lock = os.getpid(), threading.RLock()
        self._stepped = threading.Condition(self._lock)
        if self._stepper not in (None, threading.get_ident()):
            self._stepper, self._in_step = None, set()
            self.fail_all(LeadoutError("the process forked during this answer; ask for it again"))
            self._remove_aborted()
            self.caches.prefixes.clear()


def _is_half_committed(sequence: Sequence, generated: int) -> bool:
    """Whether a step that failed had already added to the answer, which had `generated` tokens."""
    return sequence.generated != generated or bool(sequence.output.unsent)

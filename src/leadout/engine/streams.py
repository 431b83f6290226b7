"""Blocking access to answers. Whichever thread is waiting steps the engine for all of them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Self

from leadout.engine.llm_engine import LLMEngine, Update
from leadout.engine.results import Chunk, Completion
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError

Progress = Callable[[int, int], None]

UNREAD_CHUNKS = 4  # a stream that nobody reads is paused once this many chunks wait


class UpdateQueue:
    """The updates of some sequences. Leaving its `with` block aborts those that are unfinished."""

    def __init__(self, engine: LLMEngine, pause_at: int | None = None) -> None:
        self._engine, self._pause_at = engine, pause_at
        self._updates: deque[Update] = deque()
        self.unfinished: set[Sequence] = set()  # until their last update is taken

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for sequence in self.unfinished:
            self._engine.abort(sequence)

    def add(self, sequence: Sequence) -> None:
        self.unfinished.add(sequence)
        self._engine.add(sequence, self._put)

    def take(self) -> Update | None:
        """The next update, if there is one after at most one step."""
        self._engine.step(unless=lambda: bool(self._updates))
        if not self._updates:
            return None
        if (update := self._updates.popleft()).last:
            self.unfinished.discard(update.sequence)
        self._engine.scheduler.resume(update.sequence)
        return update

    def _put(self, update: Update) -> None:
        self._updates.append(update)
        if self._pause_at and len(self._updates) >= self._pause_at:
            self._engine.scheduler.pause(update.sequence)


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
        """Generate whatever is left, and return the whole answer."""
        deque(self, maxlen=0)
        if self._result is None:
            raise LeadoutError("the stream ended early, so it has no result; start it again")
        return self._result


def chunks_of(
    engine: LLMEngine, sequence: Sequence, progress: Progress | None
) -> Generator[Chunk, None, Completion]:
    with UpdateQueue(engine, pause_at=UNREAD_CHUNKS) as queue:
        queue.add(sequence)
        while queue.unfinished:
            if update := queue.take():
                yield chunk_or_raise(update)
            elif progress and not sequence.output.started:
                progress(len(sequence.tokens) - sequence.unprefilled, len(sequence.tokens))
    return sequence.output.completion()


def complete_all(engine: LLMEngine, sequences: Iterable[Sequence]) -> list[Completion]:
    with UpdateQueue(engine) as queue:
        for sequence in (sequences := list(sequences)):
            queue.add(sequence)
        while queue.unfinished:
            if update := queue.take():
                chunk_or_raise(update)
    return [sequence.output.completion() for sequence in sequences]


def chunk_or_raise(update: Update) -> Chunk:
    if isinstance(update.outcome, Exception):
        raise update.outcome
    return update.outcome

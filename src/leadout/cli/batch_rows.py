"""Answers a batch's rows together, and gives the results in order."""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from leadout.cli.batch_job import Job
from leadout.cli.framing import said_by
from leadout.cli.options import resolve_draft
from leadout.engine.llm_engine import LLMEngine, Update
from leadout.engine.sequence import Sequence
from leadout.engine.streams import UpdateQueue
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.files import BadRow, Prompt
from leadout.loading.load import load_target
from leadout.sampling.sampler import NoTokenError

Result = dict[str, Any]

# Results wait in memory behind a long answer, and a kill costs their time. This many full
# batches may do so.
BATCHES_AHEAD = 8


class _Row:
    """A row's conversation so far. It ends with a result or a failure."""

    def __init__(self, row: Prompt | BadRow) -> None:
        self.line = row.line
        self.messages: list[dict[str, Any]] = []
        self.answers: list[Result] = []
        self.turns: deque[Iterable[dict[str, Any]]] = deque()
        self.end: Result | Exception | None = None
        self.names: Result = {"id": None, "category": None}
        if isinstance(row, BadRow):
            self.refuse(row.error)
        else:
            self.names = {"id": row.id, "category": row.category}
            turns = ([said_by("user", turn)] for turn in row.turns)
            self.turns.extend([row.messages] if row.messages else turns)

    def refuse(self, error: str) -> None:
        self.end = {**self.names, "line": self.line, "error": error}

    def record(self, last: Update) -> None:
        if isinstance(last.outcome, NoTokenError):  # a dead end, which a retry would meet again
            self.refuse(str(last.outcome))
        elif isinstance(last.outcome, Exception):
            self.end = last.outcome
        else:
            self._record_answer(asdict(last.sequence.output.completion()))

    def _record_answer(self, answer: Result) -> None:
        if not self.turns:
            earlier = {"earlier_answers": self.answers} if self.answers else {}
            self.end = {**self.names, **answer, **earlier}
        else:
            self.messages.append(said_by("assistant", answer["text"]))
            self.answers.append(answer)


class RowAnswerer:
    """Loads a job's model."""

    def __init__(self, job: Job) -> None:
        draft = resolve_draft(job.draft)
        target, loader = load_target(job.model, job.loading)
        drafts = loader.load(None if draft == "auto" and not job.settings.speculate else draft)
        self._job, self._engine = job, LLMEngine(target, drafts, job.limits)
        self.draft = drafts.description
        with suppress(PromptTooLongError):  # a fault of the flags must not fail row after row
            job.framing.sequence(self._engine.inputs, [said_by("user", "Hello")], job.settings)

    def results(self, rows: Iterable[Prompt | BadRow]) -> Generator[Result, None, None]:
        """A failure that is no fault of its row is raised once all rows before it are given."""
        unread, width = iter(rows), self._job.limits.max_batch
        window: deque[_Row] = deque()
        running: dict[Sequence, _Row] = {}
        with UpdateQueue(self._engine) as queue:
            while True:
                while len(running) < width and len(window) < BATCHES_AHEAD * width:
                    if (source := next(unread, None)) is None:
                        break
                    window.append(_Row(source))
                    self._start_turn(window[-1], queue, running)
                if not window:
                    return
                if (end := window[0].end) is None:
                    if (update := queue.take()) and update.last:
                        row = running.pop(update.sequence)
                        row.record(update)
                        self._start_turn(row, queue, running)
                elif isinstance(end, LeadoutError):
                    raise LeadoutError(f"line {window[0].line}: {end}") from end
                elif isinstance(end, Exception):
                    raise end
                else:
                    window.popleft()
                    yield end

    def _start_turn(self, row: _Row, queue: UpdateQueue, running: dict[Sequence, _Row]) -> None:
        if row.end is not None:
            return
        row.messages += row.turns.popleft()
        job = self._job
        try:
            sequence = job.framing.sequence(self._engine.inputs, row.messages, job.settings)
        except LeadoutError as error:
            row.refuse(str(error))
        else:
            running[sequence] = row
            queue.add(sequence)

"""Answers a batch's rows together, and gives the results in order."""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from leadout.cli.answers import as_json
from leadout.cli.batch.job import Job
from leadout.cli.batch.row_settings import own_settings, with_own_settings
from leadout.cli.flags.framing import said_by
from leadout.cli.flags.options import resolve_draft
from leadout.engine.inputs import InputProcessor
from leadout.engine.llm_engine import LLMEngine, Update
from leadout.engine.sequence import Sequence
from leadout.engine.streams import UpdateQueue
from leadout.errors import LeadoutError, PromptTooLongError, SchemaError
from leadout.files import BadRow, Prompt
from leadout.loading.load import load_target
from leadout.sampling.sampler import NoTokenError

Result = dict[str, Any]
NumberedRow = tuple[int, Prompt | BadRow]  # with its index in the whole batch

# Results are written in order, so they wait in memory behind a long answer, and a kill loses them.
# At most this many full batches may wait.
BATCHES_AHEAD = 8


class _Row:
    """A row's conversation so far. It ends with a result or a failure."""

    def __init__(self, job: Job, index: int, row: Prompt | BadRow) -> None:
        self._job, self._index, self.line = job, index, row.line
        self._settings, self._framing = job.settings, job.framing
        self._own_seed: int | None = None
        self.messages: list[dict[str, Any]] = []
        self.answers: list[Result] = []
        self.turns: deque[Iterable[dict[str, Any]]] = deque()
        self.end: Result | Exception | None = None
        self.names: Result = {"id": row.id, "category": row.category}
        if isinstance(row, BadRow):
            self.refuse(row.error)
            return
        turns = ([said_by("user", turn)] for turn in row.turns)
        self.turns.extend([row.messages] if row.messages else turns)
        if job.reads_row_settings and (own := dict(own_settings(row))):
            try:
                self._settings, self._framing = with_own_settings(row, job.settings, job.framing)
            except LeadoutError as error:
                self.refuse(str(error))
            self._own_seed = self._settings.seed if "seed" in own else None

    def next_turn(self, inputs: InputProcessor) -> Sequence:
        self.messages += self.turns.popleft()
        seed = self._job.seed_for(self._index, len(self.answers), self._own_seed)
        return self._framing.sequence(inputs, self.messages, replace(self._settings, seed=seed))

    def refuse(self, error: str) -> None:
        self.end = {**self.names, "line": self.line, "error": error}

    def record(self, last: Update) -> None:
        if isinstance(last.outcome, NoTokenError | SchemaError):  # a retry would end the same way
            self.refuse(str(last.outcome))
        elif isinstance(last.outcome, Exception):
            self.end = last.outcome
        else:
            self._record_answer(as_json(last.sequence.output.completion(), self._job.model_digest))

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
        target, loader = load_target(job.model, job.loading, draft=draft)
        # The model's files were replaced, or this node has a different copy.
        if target.digest != job.model_digest:
            raise LeadoutError(
                f"{job.model} is not the model that this batch began with; restore its files"
            )
        drafts = loader.load(None if draft == "auto" and not job.settings.speculate else draft)
        self._job, self._engine = job, LLMEngine(target, drafts, job.limits)
        self.draft = drafts.description
        # Try the flags once, so that a bad one is a single error and not one for each row.
        with suppress(PromptTooLongError):
            job.framing.sequence(self._engine.inputs, [said_by("user", "Hello")], job.settings)

    def results(self, rows: Iterable[NumberedRow]) -> Generator[Result, None, None]:
        """An error that is not a row's own fault is raised after all earlier rows are yielded."""
        unread, width = iter(rows), self._job.limits.max_batch
        window: deque[_Row] = deque()
        running: dict[Sequence, _Row] = {}
        with UpdateQueue(self._engine) as queue:
            while True:
                while len(running) < width and len(window) < BATCHES_AHEAD * width:
                    if (source := next(unread, None)) is None:
                        break
                    window.append(_Row(self._job, *source))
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
        try:
            sequence = row.next_turn(self._engine.inputs)
        except LeadoutError as error:
            row.refuse(str(error))
        else:
            running[sequence] = row
            queue.add(sequence)

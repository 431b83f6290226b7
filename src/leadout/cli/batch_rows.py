"""Answers a batch's rows together, and gives the results in order."""

from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from leadout.cli.batch_job import Job
from leadout.cli.framing import said_by
from leadout.cli.options import resolve_draft
from leadout.engine.llm_engine import Writer
from leadout.engine.request import Request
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

    def record(self, answer: Result) -> None:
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
        self._job, self._writer = job, Writer(target, drafts, job.limits)
        self.draft = drafts.description
        with suppress(PromptTooLongError):  # a fault of the flags must not fail row after row
            job.framing.request(self._writer.requests, [said_by("user", "Hello")], job.settings)

    def results(self, rows: Iterable[Prompt | BadRow]) -> Generator[Result, None, None]:
        """A failure that is no fault of its row is raised once all rows before it are given."""
        unread, width = iter(rows), self._job.limits.max_batch
        window: deque[_Row] = deque()
        running: dict[Request, _Row] = {}
        try:
            while True:
                while len(running) < width and len(window) < BATCHES_AHEAD * width:
                    if (source := next(unread, None)) is None:
                        break
                    window.append(_Row(source))
                    self._ask(window[-1], running)
                if not window:
                    return
                if (end := window[0].end) is None:
                    self._step(running)
                elif isinstance(end, LeadoutError):
                    raise LeadoutError(f"line {window[0].line}: {end}") from end
                elif isinstance(end, Exception):
                    raise end
                else:
                    window.popleft()
                    yield end
        finally:
            for request in running:
                self._writer.scheduler.cancel(request)

    def _ask(self, row: _Row, running: dict[Request, _Row]) -> None:
        if row.end is not None:
            return
        row.messages += row.turns.popleft()
        job = self._job
        try:
            request = job.framing.request(self._writer.requests, row.messages, job.settings)
        except LeadoutError as error:
            row.refuse(str(error))
        else:
            running[request] = row
            self._writer.scheduler.add(request)

    def _step(self, running: dict[Request, _Row]) -> None:
        for request, outcome in self._writer.scheduler.step():
            if isinstance(outcome, NoTokenError):  # a dead end, which a retry would meet again
                running.pop(request).refuse(str(outcome))
            elif isinstance(outcome, Exception):
                running.pop(request).end = outcome
            elif request.finish_reason is not None:
                row = running.pop(request)
                row.record(asdict(request.completion()))
                self._ask(row, running)

"""`leadout batch`."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Annotated

from cyclopts import Group, Parameter

from leadout.checkpoints import Checkpoint, open_checkpoint
from leadout.cli.batch import version1
from leadout.cli.batch.job import Job, job_id
from leadout.cli.batch.ray import results_from_workers
from leadout.cli.batch.row_settings import describe_fields, sets_temperature
from leadout.cli.batch.rows import NumberedRow, Result, RowAnswerer
from leadout.cli.flags.framing import DEFAULT_TEMPLATE, Framing, RawFlag, TemplateFlags
from leadout.cli.flags.options import (
    DEFAULT_LOADING,
    DEFAULT_MODEL,
    DEFAULT_SETTINGS,
    AnswerFlags,
    DraftFlag,
    LoadFlags,
    ModelFlag,
    PathOrDash,
    keywords,
    note_unused_sampling,
)
from leadout.cli.output.progress import Bar
from leadout.cli.output.terminal import note, write
from leadout.errors import LeadoutError
from leadout.files import BadRow, BatchResults, JobId, Prompt, job_of, result_line
from leadout.files.prompt_files import read_prompt_file
from leadout.files.table_export import check_export, export_table
from leadout.integrations.ray import check_cluster
from leadout.loading.backends import choose_backend
from leadout.settings import BatchLimits, Settings

BATCHING_GROUP = Group("Batching", sort_key=4)
DEFAULT_LIMITS = BatchLimits()


def batch(
    file: PathOrDash,
    *,
    column: str | None = None,
    row_settings: Annotated[bool, Parameter(negative="--no-row-settings")] = True,
    out: PathOrDash | None = None,
    export: PathOrDash | None = None,
    raw: RawFlag = False,
    template: TemplateFlags = DEFAULT_TEMPLATE,
    model: ModelFlag = DEFAULT_MODEL,
    draft: DraftFlag = "auto",
    loading: LoadFlags = DEFAULT_LOADING,
    settings: AnswerFlags = DEFAULT_SETTINGS,
    limits: Annotated[BatchLimits, Parameter(name="*", group=BATCHING_GROUP)] = DEFAULT_LIMITS,
    workers: Annotated[int | None, Parameter(group=BATCHING_GROUP)] = None,
    ray_address: Annotated[str | None, Parameter(group=BATCHING_GROUP)] = None,
) -> None:
    """Answer every prompt in a file, with one JSON line for each, in order.

    Parameters
    ----------
    file
        Text, JSON Lines, JSON or CSV; - is standard input.
    column
        The field that holds the prompt.
    row_settings
        Let a row's own fields, such as seed, temperature or system, outrank the flags.
    out
        Write here, and resume where an earlier run stopped. By default, standard output.
    export
        At the end, also write the prompts' table with the answers to this CSV file.
    workers
        Share the rows among this many Ray workers, each with its own model.
    ray_address
        Run the workers on the cluster whose head is at HOST:PORT. By default, on this machine.
    """
    if workers is not None:
        check_cluster(workers, "--workers")
    elif ray_address is not None:
        raise LeadoutError("--ray-address says where workers run; give --workers too")
    framing = Framing.from_flags(template, raw)
    if export is not None:
        check_export(export, [file, out])
    source = read_prompt_file(file, column=column)
    rows = source.rows
    checkpoint = open_checkpoint(model)
    framing = framing.for_model(checkpoint.tokenizer())
    job = Job(model, draft, loading, limits, framing, Settings(**keywords(settings)), row_settings)
    out = None if str(out) == "-" else out
    job, identity = _identified(job, checkpoint, rows, job_of(out) if out else None)

    with ExitStack() as stack:
        written = stack.enter_context(BatchResults(out, identity)) if out else None
        first = written.done if written else 0
        if first:
            note(f"{out} already holds {first:,} of {len(rows):,} rows")
        printed: list[Result] = []  # kept only for an export, when no file holds them
        bar, errors = Bar("prompts"), 0
        stack.callback(bar.hide)
        if first < len(rows):
            if fields := describe_fields(rows, job.reads_row_settings):
                note(fields)
            if not (job.reads_row_settings and any(map(sets_temperature, rows))):
                note_unused_sampling(job.settings)
            results = _results(job, [*enumerate(rows[first:], first)], workers, ray_address)
            stack.enter_context(closing(results))
        for index in range(first, len(rows)):
            bar.update(index, len(rows))
            result = next(results)
            if "error" in result:
                errors += 1
                note(f"line {result['line']}: {result['error']}", "yellow")
            if written:
                written.append(result)
            else:
                bar.hide()
                write(result_line(index, identity, result) + "\n")
                if export:
                    printed.append(result)
        bar.hide()
        if export and errors < len(rows):
            export_table(export, source, written.rows() if written else printed)
            note(f"exported {len(rows):,} rows to {export}")
    if first >= len(rows):
        return
    if errors == len(rows):
        raise LeadoutError("no row could be answered; see the errors above")
    note(f"{'LOSSY | ' * settings.lossy}{len(rows) - first - errors:,} answered, {errors:,} failed")


def _identified(
    job: Job, checkpoint: Checkpoint, rows: Sequence[Prompt | BadRow], begun: JobId | None
) -> tuple[Job, JobId]:
    """The job to run, with its model's digest, and the id for its results."""
    if begun and (same := _continuing(job, begun, checkpoint, rows)):
        if same.shares_seed and same.settings.seed is not None:
            note("an earlier release began this batch, so all rows share one seed", "yellow")
        if (job.loading.backend, same.loading.backend) == ("auto", "torch"):
            note("this batch began on torch, and finishes there", "yellow")
        choose_backend(checkpoint, same.loading)
        return same, begun
    # Check this first, since the digest downloads the weights.
    backend = choose_backend(checkpoint, job.loading)
    job = replace(job, model_digest=checkpoint.digest)
    return job, job_id(job.on(backend), rows)


def _continuing(
    job: Job, begun: JobId, checkpoint: Checkpoint, rows: Sequence[Prompt | BadRow]
) -> Job | None:
    """The job that resumes the results with the id `begun`, or None if they are another job's. It
    keeps its original backend, whatever `auto` would now choose, since backends round
    differently."""
    job, asked = replace(job, model_digest=checkpoint.digest), job.loading.backend
    for candidate in map(job.on, ("native", "torch") if asked == "auto" else (asked,)):
        if begun.format_version == 1:
            if migrated := version1.as_begun(candidate, begun, checkpoint, rows):
                return migrated
        elif job_id(candidate, rows) == begun:
            return candidate
    return None


def _results(
    job: Job, rows: Sequence[NumberedRow], workers: int | None, address: str | None
) -> Generator[Result, None, None]:
    if job.settings.lossy:
        note(f"LOSSY: lenience {job.settings.lenience:g} changes the distribution", "yellow")
    if workers is not None:
        return results_from_workers(job, rows, workers, address)
    answerer = RowAnswerer(job)
    note(f"draft: {answerer.draft}" if job.settings.speculate else "plain decoding, with no draft")
    return answerer.results(rows)

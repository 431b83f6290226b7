"""`leadout batch`."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from typing import Any

from leadout.api.llm import LLM
from leadout.api.memory import require_memory
from leadout.checkpoints import open_checkpoint
from leadout.cli.batch_job import describe_job
from leadout.cli.framing import DEFAULT_TEMPLATE, Framing, RawFlag, TemplateFlags, said_by
from leadout.cli.options import (
    DEFAULT_LOADING,
    DEFAULT_MODEL,
    DEFAULT_SETTINGS,
    AnswerFlags,
    DraftFlag,
    LoadFlags,
    ModelFlag,
    PathOrDash,
    resolve_draft,
)
from leadout.cli.progress import Bar
from leadout.cli.startup import start_up
from leadout.cli.terminal import note, write
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.files import BadRow, BatchResults, Prompt, read_prompts, result_line
from leadout.models.native import read_architecture
from leadout.settings import Settings


def batch(
    file: PathOrDash,
    *,
    column: str | None = None,
    out: PathOrDash | None = None,
    raw: RawFlag = False,
    template: TemplateFlags = DEFAULT_TEMPLATE,
    model: ModelFlag = DEFAULT_MODEL,
    draft: DraftFlag = "auto",
    loading: LoadFlags = DEFAULT_LOADING,
    settings: AnswerFlags = DEFAULT_SETTINGS,
) -> None:
    """Answer every prompt in a file, with one JSON line for each, in order.

    Parameters
    ----------
    file
        Text, JSON Lines, JSON or CSV; - is standard input.
    column
        The field that holds the prompt.
    out
        Write here, and go on from where an earlier run stopped. By default, standard output.
    """
    framing, drafter = Framing.from_flags(template, raw), resolve_draft(draft)
    rows = read_prompts(file, column=column)
    checkpoint = open_checkpoint(model)
    read_architecture(checkpoint)  # refuse what cannot run before the job's hash fetches weights
    require_memory(checkpoint, loading.weights, "weights")
    tokenizer = checkpoint.tokenizer()
    framing = framing.for_model(tokenizer)
    job = describe_job(checkpoint, tokenizer, draft, loading, settings, framing, rows)

    with ExitStack() as stack:
        to_file = out is not None and str(out) != "-"
        results = stack.enter_context(BatchResults(out, job)) if out and to_file else None
        first = results.done if results else 0
        if first:
            note(f"{out} already holds {first:,} of {len(rows):,} rows")
        if first >= len(rows):
            return
        llm = start_up(model, drafter, loading, settings).llm
        with suppress(PromptTooLongError):  # a fault of the flags must not fail row after row
            framing.start(llm, [said_by("user", "Hello")], settings)

        bar, errors = Bar("prompts"), 0
        stack.callback(bar.hide)
        for index in range(first, len(rows)):
            bar.update(index, len(rows))
            result = _result(rows[index], llm, framing, settings)
            if "error" in result:
                errors += 1
                note(f"line {result['line']}: {result['error']}", "yellow")
            if results:
                results.append(result)
            else:
                bar.hide()
                write(result_line(index, job, result) + "\n")
    if errors == len(rows):
        raise LeadoutError("no row could be answered; see the errors above")
    note(f"{'LOSSY | ' * settings.lossy}{len(rows) - first - errors:,} answered, {errors:,} failed")


def _result(row: Prompt | BadRow, llm: LLM, framing: Framing, settings: Settings) -> dict[str, Any]:
    if isinstance(row, BadRow):
        return {"id": None, "category": None, "line": row.line, "error": row.error}
    names = {"id": row.id, "category": row.category}
    additions: Sequence[Sequence[dict[str, Any]]] = (
        [row.messages] if row.messages else [[said_by("user", turn)] for turn in row.turns]
    )
    messages: list[dict[str, Any]] = []
    answers = []
    for addition in additions:
        messages += addition
        try:
            stream = framing.start(llm, messages, settings)
        except LeadoutError as error:
            return {**names, "line": row.line, "error": str(error)}
        # What fails from here on is no fault of the row, so it ends the run, which can resume.
        completion = stream.result()
        messages.append(said_by("assistant", completion.text))
        answers.append(asdict(completion))
    *earlier, last = answers
    return {**names, **last, **({"earlier_answers": earlier} if earlier else {})}

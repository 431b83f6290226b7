"""`leadout bench`."""

import json
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter
from rich.cells import cell_len

from leadout.atomic import atomic_write, check_writable
from leadout.bench.benchmark import Benchmark, Result, fitting, require_measurable, require_rollback
from leadout.bench.prompts import choose_prompts, label
from leadout.bench.report import Report, build_report
from leadout.bench.summary import speedup
from leadout.bench.tables import Table, findings, heading, tables
from leadout.bench.verdict import Mismatch, mismatches, verdict
from leadout.cli.flags.framing import Framing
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
    resolve_draft,
)
from leadout.cli.output.terminal import note, printable, write
from leadout.errors import LeadoutError
from leadout.loading.load import load_target
from leadout.machine import default_threads
from leadout.settings import MAX_DRAFT_LENGTH
from leadout.text import Tokenizer

MAX_TOKENS = 128
MISMATCHES_SHOWN = 5


def bench(
    *,
    model: ModelFlag = DEFAULT_MODEL,
    draft: DraftFlag = "auto",
    prompts: PathOrDash | None = None,
    column: str | None = None,
    limit: int | None = None,
    raw: bool = False,
    sweep: str | None = None,
    json_file: Annotated[Path | None, Parameter(name="--json")] = None,
    html_file: Annotated[Path | None, Parameter(name="--html")] = None,
    loading: LoadFlags = DEFAULT_LOADING,
    settings: AnswerFlags = DEFAULT_SETTINGS,
) -> None:
    """Measure speculative against plain decoding. Here --max-tokens is 128 by default.

    Parameters
    ----------
    prompts
        A text, JSON Lines, JSON or CSV file. By default, six built-in prompts.
    column
        The field that holds the prompt.
    limit
        Use this many prompts in all, spread evenly over the categories.
    raw
        Continue each prompt as it is, without the chat template.
    sweep
        Also time these fixed draft lengths, such as 2,4,8.
    json_file
        Write the figures and every run here, after each prompt.
    html_file
        Write a page with the tables, a plot and coloured traces here.
    """
    require_measurable(settings, [draft])
    note_unused_sampling(settings)
    default_tokens = max(MAX_TOKENS, settings.min_tokens)
    settings = replace(settings, max_tokens=settings.max_tokens or default_tokens)
    lengths = _lengths(sweep)
    _check_outputs([path for path in (json_file, html_file) if path], prompts)
    chosen, drafter = choose_prompts(prompts, column=column, limit=limit), resolve_draft(draft)

    start = time.perf_counter()
    target, loader = load_target(model, loading, draft=drafter)
    require_rollback(target)
    drafts = loader.load(drafter)
    load_seconds = time.perf_counter() - start
    raw = Framing(raw).for_model(target.tokenizer).raw
    chosen = fitting(target, chosen, raw)
    traced = bool(lengths or settings.draft_length or html_file)
    benchmark = Benchmark(target, drafts, keywords(settings), sweep=lengths, raw=raw, traced=traced)
    threads = loading.threads or default_threads()
    report = partial(
        build_report, benchmark, planned=len(chosen), load_seconds=load_seconds, threads=threads
    )

    note(f"draft: {drafts.description}")
    benchmark.warm_up()
    try:
        for number, prompt in enumerate(chosen, 1):
            result = benchmark.measure(prompt)
            note(f"{number}/{len(chosen)} {_progress(result)}")
            if json_file and (json_file.is_file() or not json_file.exists()):  # not a pipe
                _save(json_file, _as_json(report()))
        benchmark.measure_machine(threads)
    finally:
        if benchmark.results:
            _publish(final := report(), json_file, html_file, target.tokenizer)
    if final["backend"] == "native" and (wrong := mismatches(final)):
        raise LeadoutError(
            f"MISMATCH: speculation changed the text ({wrong[0].place}); "
            "check your own rule, or report a bug"
        )


def format_table(table: Table) -> str:
    """Columns as wide as they need to be: a figure is never cut to fit the terminal."""
    header = [name.rpartition("\n")[::2] for name in table.header]
    rows = [row for row in zip(*header, strict=True) if any(row)] + [*table.rows]
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    lines = [table.title]
    for name, *figures in cells:
        padded = [figure.rjust(width) for figure, width in zip(figures, widths[1:], strict=True)]
        lines.append("  ".join([name + " " * (widths[0] - cell_len(name)), *padded]).rstrip())
    return "\n".join(lines)


def one_line(text: str) -> str:
    return printable(text).replace("\n", " ").replace("\t", " ")


def _lengths(sweep: str | None) -> list[int]:
    parts = [] if sweep is None else [part.strip() for part in sweep.split(",")]
    if not set(parts) <= {str(length) for length in range(1, MAX_DRAFT_LENGTH + 1)}:
        raise LeadoutError(
            f"--sweep takes lengths from 1 to {MAX_DRAFT_LENGTH}, such as 2,4,8, not {sweep!r}"
        )
    return [int(part) for part in parts]


def _check_outputs(outputs: list[Path], prompts: Path | None) -> None:
    taken = [] if prompts is None else [prompts]
    for path in outputs:
        check_writable(path)
        if any(path.resolve() == other.resolve() for other in taken):
            raise LeadoutError(f"{path} is named twice and would be overwritten; choose another")
        taken.append(path)


def _progress(result: Result) -> str:
    pair = next(iter(result.pairs.values()))
    gain = speedup([pair])
    figure = "one token" if gain is None else f"{gain.value:.2f}×"
    return f"{label(result.prompt)}: {figure}{', looping' if result.looped else ''}"


def _publish(
    report: Report,
    json_file: Path | None,
    html_file: Path | None,
    tokenizer: Tokenizer,
) -> None:
    """Print the report and write its files. If one output fails, the others are still written."""
    try:
        if json_file:
            _save(json_file, _as_json(report))
        if html_file:
            from leadout.bench.page import render_page

            _save(html_file, render_page(report, tokenizer))
    finally:
        _print(report)


def _print(report: Report) -> None:
    wrong = mismatches(report)
    write(verdict(report), "bold white on red" if wrong else "bold")
    parts = [*map(_format_mismatch, wrong[:MISMATCHES_SHOWN])]
    if len(wrong) > MISMATCHES_SHOWN:
        parts.append(f"{len(wrong) - MISMATCHES_SHOWN} more differ; --html shows them all.")
    setup, details = ("\n".join(map(one_line, part(report))) for part in (heading, findings))
    write("\n\n".join(["", *parts, setup, *map(format_table, tables(report)), details]) + "\n")


def _format_mismatch(mismatch: Mismatch) -> str:
    sides = {
        "both": repr(mismatch.shared) if mismatch.shared else "(nothing)",
        "then plain": repr(mismatch.plain) if mismatch.plain else "(ends)",
        "speculative": repr(mismatch.speculative) if mismatch.speculative else "(ends)",
    }
    lines = (f"{name:>13}: {text}" for name, text in sides.items())
    return "\n".join([f"The texts part in {one_line(mismatch.place)}", *lines])


def _as_json(report: Report) -> str:
    return json.dumps(report, allow_nan=False) + "\n"


def _save(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))

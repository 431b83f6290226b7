"""`leadout plan`."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated

from cyclopts import Parameter

from leadout.bench.benchmark import fitting, predictable, require_measurable, require_rollback
from leadout.bench.forecast import Choice, Forecast, Outlook, forecast
from leadout.bench.prompts import choose_prompts
from leadout.bench.tables import Table
from leadout.cli.bench import format_table, one_line
from leadout.cli.flags.framing import Framing
from leadout.cli.flags.options import (
    DEFAULT_LOADING,
    DEFAULT_MODEL,
    DEFAULT_SETTINGS,
    MODEL_GROUP,
    AnswerFlags,
    LoadFlags,
    ModelFlag,
    PathOrDash,
    keywords,
    note_unused_sampling,
    resolve_draft,
)
from leadout.cli.output.terminal import note, write
from leadout.errors import LeadoutError
from leadout.loading.load import load_target
from leadout.machine import format_bytes
from leadout.settings import Settings
from leadout.speculation.drafters.protocol import Drafts

MAX_TOKENS = 64
# Publishers report that their heads' first drafts are accepted well over half of the time.
LEAST_OWN_HEAD_ACCEPTANCE = 0.3


def plan(
    *,
    model: ModelFlag = DEFAULT_MODEL,
    draft: Annotated[tuple[str, ...], Parameter(group=MODEL_GROUP, show_default=False)] = (),
    prompts: PathOrDash | None = None,
    column: str | None = None,
    limit: int = 6,
    raw: bool = False,
    loading: LoadFlags = DEFAULT_LOADING,
    settings: AnswerFlags = DEFAULT_SETTINGS,
) -> None:
    """Predict which draft pays on this machine. Here --max-tokens is 64 by default.

    Parameters
    ----------
    draft
        A candidate: auto, lookup, a model, an n-gram table, or your Drafter as module:object.
        Repeat it to compare several. By default, auto and lookup.
    prompts
        A text, JSON Lines, JSON or CSV file. By default, six built-in prompts.
    column
        The field that holds the prompt.
    limit
        Use this many prompts in all, spread evenly over the categories.
    raw
        Continue each prompt as it is, without the chat template.
    """
    require_measurable(settings, draft)
    note_unused_sampling(settings)
    default_tokens = max(MAX_TOKENS, settings.min_tokens)
    settings = replace(settings, max_tokens=settings.max_tokens or default_tokens)
    if not predictable(settings) or settings.draft_length == 0:
        raise LeadoutError(
            "plan cannot weigh --prediction, a constraint or --draft-length 0; use leadout bench"
        )
    chosen = choose_prompts(prompts, column=column, limit=limit)
    choices = {name: resolve_draft(name) for name in draft or ("auto", "lookup")}

    target, loader = load_target(model, loading)
    require_rollback(target)
    candidates = {name: loader.load(choice) for name, choice in choices.items()}
    raw = Framing(raw).for_model(target.tokenizer).raw
    chosen = fitting(target, chosen, raw)
    found = forecast(
        target,
        [*candidates.values()],
        chosen,
        keywords(settings),
        raw=raw,
        progress=lambda done: note(f"answering prompt {done + 1} of {len(chosen)}"),
    )

    drafts = [*candidates.values()]
    opening = (
        f"{target.name}: a plain pass takes {found.costs.pass_seconds[1] * 1000:.1f} ms. "
        f"Acceptance rests on {found.tokens} tokens."
    )
    closing = [_advice([*candidates], found.choice), *_caveats(found, settings, len(chosen))]
    closing += _poor_heads(drafts, found)
    parts = [one_line(opening), *map(format_table, _tables(drafts, found))]
    write("\n\n".join([*parts, "\n".join(map(one_line, closing))]) + "\n")


def _tables(candidates: Sequence[Drafts], found: Forecast) -> Iterator[Table]:
    names = [drafts.description for drafts in candidates]
    yield Table(
        "Candidates: measured as they would run, and predicted at their best fixed length",
        ["", "measured", "α", "accepted", "c", "length", "predicted", "formula", "memory"],
        [
            [f"{number} {name}", *_figures(outlook), _memory(drafts)]
            for number, (name, drafts, outlook) in enumerate(
                zip(names, candidates, found.outlooks, strict=True), 1
            )
        ],
    )
    seconds, rows = found.costs.pass_seconds, []
    for predictions in zip(*(outlook.predictions for outlook in found.outlooks), strict=True):
        length = predictions[0].length
        cost = f"{seconds[length + 1] / seconds[1]:.2f}" if length + 1 in seconds else "-"
        rows.append([str(length), cost, *(f"{item.speedup:.2f}×" for item in predictions)])
    numbers = [f"draft {number}" for number in range(1, len(names) + 1)]
    yield Table("Predicted decoding speed-up", ["length", "pass cost", *numbers], rows)


def _figures(outlook: Outlook) -> list[str]:
    best = outlook.best
    shares = [f"{outlook.alpha:.2f}", f"{outlook.acceptance:.2f}", f"{outlook.c:.3f}"]
    return [
        f"{outlook.measured:.2f}×",
        *shares,
        str(best.length),
        f"{best.speedup:.2f}×",
        f"{best.formula:.2f}×",
    ]


def _memory(drafts: Drafts) -> str:
    return format_bytes(drafts.weight_bytes) if drafts.weight_bytes else "-"


def _advice(names: Sequence[str], best: Choice) -> str:
    if not best.pays:
        return (
            f"Nothing pays here: the best run decoded {best.speedup:.2f}× as fast. "
            "Use --no-speculate, or try a cheaper or closer draft."
        )
    length = f" --draft-length {best.length}" if best.length else ""
    draft = shlex.quote(names[best.candidate])
    return f"Best: --draft {draft}{length}, which decoded {best.speedup:.2f}× as fast."


def _poor_heads(candidates: Sequence[Drafts], found: Forecast) -> Iterator[str]:
    """A mismatched head only makes decoding slow, so nothing else would reveal it."""
    for drafts, outlook in zip(candidates, found.outlooks, strict=True):
        if drafts.has_own_head and outlook.acceptance < LEAST_OWN_HEAD_ACCEPTANCE:
            yield (
                f"The model's own head has only {outlook.acceptance:.0%} of its first drafts "
                "accepted, where over half is usual. The model may have been fine-tuned without "
                "it, or the file converted wrongly; try the publisher's files, or --draft lookup."
            )


def _caveats(found: Forecast, settings: Settings, prompts: int) -> Iterator[str]:
    if found.looping == prompts:
        yield "Every answer ends in a loop, which flatters any drafter."
    elif found.looping:
        yield f"Answers that end in a loop ({found.looping}) are left out."
    if settings.temperature and settings.acceptance_rule.judges_blocks:
        yield "Drafts were judged one at a time, so a rule that judges blocks may accept more."
    if settings.lossy:
        yield f"LOSSY: lenience {settings.lenience:g} changes the distribution."

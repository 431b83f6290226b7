"""`leadout train`."""

import math
import shlex
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from leadout.bench.runs import messages
from leadout.checkpoints import Checkpoint, open_checkpoint
from leadout.checkpoints.folder import FolderCheckpoint
from leadout.checkpoints.heads import is_head
from leadout.cli.flags.framing import DEFAULT_TEMPLATE, Framing, RawFlag, TemplateFlags
from leadout.cli.flags.options import (
    DEFAULT_LOADING,
    DEFAULT_MODEL,
    MODEL_GROUP,
    LoadFlags,
    ModelFlag,
    PathOrDash,
)
from leadout.cli.output.progress import Bar
from leadout.cli.output.terminal import note, write
from leadout.engine.inputs import InputProcessor
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError, missing_extra
from leadout.files import BadRow, Prompt, read_prompts, read_text
from leadout.loading.families import sibling_for
from leadout.machine import format_bytes
from leadout.settings import LoadSettings, Settings
from leadout.train.ngram import MAX_TEXT_BYTES, train_ngram

if TYPE_CHECKING:
    from leadout.train.schedule import PromptSource, TrainingResult

CLEAR_GAIN = 1.03  # a smaller speed-up is within the noise of so few timings


def ngram(*, text: PathOrDash, out: Path, order: int = 2, model: ModelFlag = DEFAULT_MODEL) -> None:
    """Count the n-grams of a text into a table that --draft takes.

    Parameters
    ----------
    text
        Text like the answers that you expect; - is standard input.
    out
        Where to save the table.
    order
        1 counts single tokens, 2 pairs, and so on.
    """
    summary = train_ngram(model, text, out, order)
    note(
        f"{summary.tokens:,} tokens, {summary.contexts:,} contexts, {format_bytes(summary.bytes)}; "
        f"use it with --draft {out}"
    )


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainingFlags:
    """What to learn from, and for how long.

    Parameters
    ----------
    out
        The folder for the draft. Run the same command again to resume after a kill.
    prompts
        Prompts like those that you expect: a text, JSON Lines, JSON or CSV file.
    column
        The field that holds the prompt.
    text
        In place of --prompts, a text for the model to score.
    minutes
        The most time to take. Up to half goes to collecting the dataset.
    max_tokens
        The longest answer, or piece of the text.
    temperature
        The temperature that you will generate with.
    """

    out: Path
    prompts: PathOrDash | None = None
    column: str | None = None
    text: PathOrDash | None = None
    minutes: float = 30
    max_tokens: int = 256
    temperature: float = 0

    def __post_init__(self) -> None:
        if (self.prompts is None) == (self.text is None):
            raise LeadoutError("give either --prompts or --text, to learn from")
        if not 0 < self.minutes < math.inf:
            raise LeadoutError(f"--minutes must be a number above 0, not {self.minutes}")
        Settings(max_tokens=self.max_tokens, temperature=self.temperature)


def distill(
    *,
    flags: TrainingFlags,
    raw: RawFlag = False,
    template: TemplateFlags = DEFAULT_TEMPLATE,
    model: ModelFlag = DEFAULT_MODEL,
    draft: Annotated[str, Parameter(group=MODEL_GROUP)] = "auto",
    loading: LoadFlags = DEFAULT_LOADING,
) -> None:
    """Tune a small model to predict what --model writes.

    Parameters
    ----------
    draft
        The model to start from, with the same tokenizer. auto takes a known relative.
    """
    _train(flags, Framing.from_flags(template, raw), model, draft, loading)


def head(
    *,
    flags: TrainingFlags,
    raw: RawFlag = False,
    template: TemplateFlags = DEFAULT_TEMPLATE,
    model: ModelFlag = DEFAULT_MODEL,
    loading: LoadFlags = DEFAULT_LOADING,
) -> None:
    """Train an EAGLE-3 head, which drafts from --model's hidden states."""
    _train(flags, Framing.from_flags(template, raw), model, None, loading)


def _train(
    flags: TrainingFlags, framing: Framing, model: str, draft: str | None, loading: LoadSettings
) -> None:
    if not all(map(find_spec, ("torch", "transformers", "safetensors"))):
        raise missing_extra("training a draft", "train")
    target = open_checkpoint(model)
    source = _source(flags, framing, target)
    start = None if draft is None else _starting_point(target, draft)

    from leadout.train.schedule import TrainingJob, run_schedule

    bars: dict[str, Bar] = {}

    def progress(stage: str, done: int, total: int) -> None:
        if stage not in bars:
            hide()
        bars.setdefault(stage, Bar(stage)).update(done, total)

    def hide() -> None:
        for bar in bars.values():
            bar.hide()

    job = TrainingJob(target, start, source, loading, flags.temperature, flags.max_tokens)
    try:
        result = run_schedule(job, flags.out, flags.minutes, progress)
    finally:
        hide()
    _report(result)
    write(f"--draft {shlex.quote(str(flags.out.absolute()))}\n")


def _source(flags: TrainingFlags, framing: Framing, target: Checkpoint) -> "PromptSource | str":
    if flags.text is not None:
        if flags.column is not None or framing != Framing(raw=False):
            raise LeadoutError("--text is read as it is; leave out --column and the prompt's flags")
        return read_text(flags.text, limit=MAX_TEXT_BYTES)
    assert flags.prompts is not None
    rows, chosen = (
        read_prompts(flags.prompts, column=flags.column),
        framing.for_model(target.tokenizer()),
    )
    for row in rows:
        if isinstance(row, BadRow):
            note(f"line {row.line} is left out: {row.error}", "yellow")

    def start(inputs: InputProcessor, prompt: Prompt, settings: Settings) -> Sequence:
        return chosen.sequence(inputs, messages(prompt), settings)

    from leadout.train.schedule import PromptSource

    prompts = [row for row in rows if isinstance(row, Prompt)]
    return PromptSource(prompts, start, asdict(chosen))


def _starting_point(target: Checkpoint, name: str) -> FolderCheckpoint:
    sibling = sibling_for(target.config, target.parameter_count, 2 * target.parameter_count)
    if name in ("lookup", "none") or (name == "auto" and not sibling):
        raise LeadoutError(
            f"no smaller relative of {target.name} is named or known to start from; name one "
            "with --draft, or run `leadout train head`, which needs none"
        )
    draft = open_checkpoint(sibling if sibling and name == "auto" else name)
    if not isinstance(draft, FolderCheckpoint) or is_head(draft):
        raise LeadoutError(f"{name} cannot be tuned; give --draft a whole model in safetensors")
    kinds = {bool(each.config.get("is_encoder_decoder")) for each in (target, draft)}
    if len(kinds) > 1 or not target.tokenizer().same_tokens(draft.tokenizer()):
        raise LeadoutError(
            f"{draft.name} has other tokens than {target.name}, or is another kind of model; "
            "choose a relative, or run `leadout train head`"
        )
    return draft


def _report(result: "TrainingResult") -> None:
    note(
        f"α on {result.held_out} held-out examples: {result.alpha_before:.3f} before, "
        f"{result.alpha_after:.3f} after"
    )
    note(
        f"tokens/s on {result.timed_prompts} of them: {result.speed:.1f} with this draft, "
        f"{result.auto_speed:.1f} with auto ({result.auto_draft})"
    )
    if result.speed <= CLEAR_GAIN * result.auto_speed:
        note("this draft is no better than auto; give it more --minutes or more data", "yellow")

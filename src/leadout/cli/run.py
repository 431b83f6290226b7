"""`leadout run`."""

import sys
from pathlib import Path

from leadout.cli.answers import DEFAULT_OUTPUT, Answerer, OutputFlags, closing_line
from leadout.cli.framing import DEFAULT_TEMPLATE, Framing, RawFlag, TemplateFlags, said_by
from leadout.cli.options import (
    DEFAULT_LOADING,
    DEFAULT_MODEL,
    DEFAULT_SETTINGS,
    MAX_TEXT_BYTES,
    AnswerFlags,
    DraftFlag,
    LoadFlags,
    ModelFlag,
    PathOrDash,
    resolve_draft,
)
from leadout.cli.startup import start_up
from leadout.cli.terminal import note, typed_text
from leadout.errors import LeadoutError
from leadout.files import read_text


def run(
    prompt: str | None = None,
    *,
    file: PathOrDash | None = None,
    output: OutputFlags = DEFAULT_OUTPUT,
    raw: RawFlag = False,
    template: TemplateFlags = DEFAULT_TEMPLATE,
    model: ModelFlag = DEFAULT_MODEL,
    draft: DraftFlag = "auto",
    loading: LoadFlags = DEFAULT_LOADING,
    settings: AnswerFlags = DEFAULT_SETTINGS,
) -> None:
    """Answer one prompt.

    Parameters
    ----------
    prompt
        The prompt, in quotes. By default it comes from standard input.
    file
        Read the prompt from this file.
    """
    output.check(settings)
    framing = Framing.from_flags(template, raw)
    text = _prompt(prompt, file, raw)
    loaded = start_up(model, resolve_draft(draft), loading, settings)
    answerer = Answerer(loaded, framing.for_model(loaded.tokenizer), settings, output)
    answerer.show_legend()
    completion = answerer.answer([said_by("user", text)])
    note(closing_line(completion, settings, loaded.seconds))


def _prompt(argument: str | None, file: Path | None, raw: bool) -> str:
    if argument is not None and file is not None:
        raise LeadoutError("give the prompt as an argument or with --file, not both")
    if argument is None and file is None and sys.stdin is not None and sys.stdin.isatty():
        raise LeadoutError("there is no prompt; give one in quotes, with --file or through a pipe")
    if argument is None:
        text = read_text(file, limit=MAX_TEXT_BYTES)
        text = text if raw else text.rstrip("\n")
    else:
        text = typed_text(argument, "the prompt")
    if not raw and not text.strip():
        raise LeadoutError("the prompt is empty; give some text, or --raw to start from nothing")
    return text

"""`leadout run`."""

import fcntl
import sys
import termios
from array import array
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from leadout.cli.answers import DEFAULT_OUTPUT, Answerer, OutputFlags, closing_line
from leadout.cli.flags.framing import DEFAULT_TEMPLATE, Framing, RawFlag, TemplateFlags, said_by
from leadout.cli.flags.options import (
    DEFAULT_LOADING,
    DEFAULT_MODEL,
    DEFAULT_SETTINGS,
    MAX_TEXT_BYTES,
    AnswerFlags,
    DraftFlag,
    LoadFlags,
    ModelFlag,
    PathOrDash,
    note_unused_sampling,
    resolve_draft,
)
from leadout.cli.misuse import looks_like_model, model_flag
from leadout.cli.output.terminal import note, typed_text
from leadout.cli.run.advice import advise_if_slow
from leadout.cli.startup import start_up
from leadout.errors import LeadoutError
from leadout.files.text_files import display_name, read_text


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
        Put this file's text before the prompt, or use it as the prompt; - is standard input.
    """
    if settings.receipt and not output.show_drafts:
        output = replace(output, json=True)
    output.check(settings)
    framing = Framing.from_flags(template, raw)
    text = _prompt(prompt, file, raw)
    if prompt and model == DEFAULT_MODEL and looks_like_model(prompt):
        note(
            f"{prompt!r} is taken as the prompt; to name a model, write {model_flag(prompt)}",
            "yellow",
        )
    loaded = start_up(model, resolve_draft(draft), loading, settings)
    note_unused_sampling(settings)
    noted = _note_unused_input(file)  # by now, whatever feeds the pipe has had time to start
    answerer = Answerer(loaded, framing.for_model(loaded.tokenizer), settings, output)
    answerer.show_legend()
    completion = answerer.answer([said_by("user", text)])
    if not noted:
        _note_unused_input(file)
    note(closing_line(completion, settings, loaded.seconds))
    advise_if_slow(loaded, loading, settings, completion)


def _prompt(argument: str | None, file: Path | None, raw: bool) -> str:
    if argument is None and file is None and sys.stdin is not None and sys.stdin.isatty():
        raise LeadoutError("there is no prompt; give one in quotes, with --file or through a pipe")
    parts = [] if argument is None else [typed_text(argument, "the prompt")]
    if argument is None or file is not None:
        text = read_text(file, limit=MAX_TEXT_BYTES)
        if parts and not text.strip():
            raise LeadoutError(f"{display_name(file)} is empty; leave out --file, or fill it")
        parts.insert(0, text if raw else text.rstrip("\n"))
    text = ("" if raw else "\n\n").join(filter(None, parts))
    if not raw and not text.strip():
        raise LeadoutError("the prompt is empty; give some text, or --raw to start from nothing")
    return text


def _note_unused_input(file: Path | None) -> bool:
    """Warn of piped input that is ignored. This never reads or waits, because a script's loop may
    be reading the same pipe or holding it open."""
    waiting = array("i", [0])
    with suppress(OSError, ValueError):
        if sys.stdin is not None and not sys.stdin.isatty():
            fcntl.ioctl(sys.stdin.fileno(), termios.FIONREAD, waiting)
    if waiting[0] > 0:
        advice = "add --file - to put it before the prompt"
        if file is not None:
            advice = "use --file - in place of the file to read it"
        note(f"the text on standard input is not used; {advice}", "yellow")
    return waiting[0] > 0

"""`leadout chat`."""

from leadout.cli.answers import (
    DEFAULT_OUTPUT,
    Answerer,
    OutputFlags,
    closing_line,
    is_cut_by_context,
)
from leadout.cli.framing import DEFAULT_TEMPLATE, Framing, TemplateFlags, said_by
from leadout.cli.keyboard import FENCE, Keyboard, deferred_interrupt
from leadout.cli.options import (
    DEFAULT_LOADING,
    DEFAULT_MODEL,
    DEFAULT_SETTINGS,
    AnswerFlags,
    DraftFlag,
    LoadFlags,
    ModelFlag,
    resolve_draft,
)
from leadout.cli.startup import start_up
from leadout.cli.terminal import complain, note, typed_text
from leadout.errors import LeadoutError, PromptTooLongError

History = list[dict[str, str]]  # a user's message and its answer for each turn


def chat(
    *,
    output: OutputFlags = DEFAULT_OUTPUT,
    template: TemplateFlags = DEFAULT_TEMPLATE,
    model: ModelFlag = DEFAULT_MODEL,
    draft: DraftFlag = "auto",
    loading: LoadFlags = DEFAULT_LOADING,
    settings: AnswerFlags = DEFAULT_SETTINGS,
) -> int:
    """Hold a conversation. From a pipe, each line is a message."""
    output.check(settings)
    framing, keyboard = Framing.from_flags(template), Keyboard()
    loaded = start_up(model, resolve_draft(draft), loading, settings)
    if framing.lacks_template(loaded.tokenizer):
        raise LeadoutError(
            "this model has no chat template; give --chat-template, or use `leadout run`"
        )
    answerer = Answerer(loaded, framing, settings, output, whole_lines=True)
    answerer.show_legend()
    if keyboard.interactive:
        note(f"Ctrl-C cancels an answer, {FENCE} fences many lines, /clear forgets, /exit ends")

    history: History = []
    failed = False
    for message in keyboard.messages():
        if message.strip() == "/exit":
            break
        if message.strip() == "/clear":
            history = []
            note("the conversation is forgotten")
            continue
        try:
            question = said_by("user", typed_text(message, "the message"))
            history = _turn(answerer, keyboard, history, question)
        except KeyboardInterrupt:
            note("cancelled; this turn is forgotten")
        except LeadoutError as error:
            complain(str(error))
            failed = True
    return int(failed and not keyboard.interactive)


def _turn(
    answerer: Answerer, keyboard: Keyboard, history: History, question: dict[str, str]
) -> History:
    """Answer, and return the history from now on. After an exception the old one stands."""
    while True:
        try:
            with deferred_interrupt() as between_steps:
                completion = answerer.answer([*history, question], between_steps)
        except PromptTooLongError:
            shorter = _shortened(answerer, history, question)
            if not _may_drop(keyboard, history, shorter, "The context is full."):
                raise LeadoutError(
                    "the context is full; write a shorter message, or /clear the conversation"
                ) from None
            history = shorter
            continue
        note(closing_line(completion, answerer.settings))
        # A pipe has taken the answer already, so there the next turn makes the room.
        if history and keyboard.interactive and is_cut_by_context(completion, answerer.settings):
            shorter = _shortened(answerer, history, question)
            if _may_drop(keyboard, history, shorter, "The context cut the answer off."):
                history = shorter
                continue
        return [*history, question, said_by("assistant", completion.text)]


def _shortened(answerer: Answerer, history: History, question: dict[str, str]) -> History:
    """Halve the turns until they fit: each drop costs a prefill, so it should make real room."""
    while True:
        history = history[len(history) - len(history) // 4 * 2 :]
        try:
            answerer.framing.start(answerer.loaded.llm, [*history, question], answerer.settings)
        except PromptTooLongError:
            if not history:
                raise
        else:
            return history


def _may_drop(keyboard: Keyboard, history: History, shorter: History, cause: str) -> bool:
    turns = f"the oldest {(len(history) - len(shorter)) // 2} of {len(history) // 2} turns"
    if keyboard.interactive:
        return keyboard.agrees(f"{cause} Drop {turns} and try again?")
    note(f"{cause} Dropping {turns}.", "yellow")
    return True

"""`leadout chat`."""

from leadout.checkpoints import open_checkpoint
from leadout.cli.answers import DEFAULT_OUTPUT, Answerer, OutputFlags
from leadout.cli.chat.conversation import Conversation
from leadout.cli.chat.keyboard import Entry, Keyboard
from leadout.cli.chat.settings import DEFAULT_CHAT_SETTINGS, ChatFlags, describe, recommended
from leadout.cli.chat.slash_commands import COMMANDS, Commands, parse_command
from leadout.cli.flags.framing import DEFAULT_TEMPLATE, Framing, TemplateFlags
from leadout.cli.flags.options import (
    DEFAULT_LOADING,
    DEFAULT_MODEL,
    DraftFlag,
    LoadFlags,
    ModelFlag,
    note_unused_sampling,
    resolve_draft,
)
from leadout.cli.output.terminal import complain, note, typed_text
from leadout.cli.startup import start_up
from leadout.errors import LeadoutError
from leadout.text.thinking import thinking_form


def chat(
    *,
    output: OutputFlags = DEFAULT_OUTPUT,
    template: TemplateFlags = DEFAULT_TEMPLATE,
    model: ModelFlag = DEFAULT_MODEL,
    draft: DraftFlag = "auto",
    loading: LoadFlags = DEFAULT_LOADING,
    settings: ChatFlags = DEFAULT_CHAT_SETTINGS,
) -> int:
    """Hold a conversation. From a pipe, each line is a message.

    On a terminal, the model's recommended sampling settings replace the defaults below.
    """
    output.check(settings)
    framing, keyboard = Framing.from_flags(template), Keyboard(COMMANDS)
    loaded = start_up(model, resolve_draft(draft), loading, settings, name_model=True)
    if framing.lacks_template(loaded.tokenizer):
        raise LeadoutError(
            "this model has no chat template; give --chat-template, or use `leadout run`"
        )
    answerer = Answerer(loaded, framing, settings, output, whole_lines=True)
    answerer.show_legend()
    conversation = Conversation(answerer, keyboard)
    if keyboard.interactive:
        thinks = bool(thinking_form(framing.chat_template or loaded.tokenizer.chat_template or ""))
        conversation.settings, source = recommended(settings, open_checkpoint(model), thinks)
        note(f"sampling: {describe(conversation.settings)}" + f" ({source})" * bool(source))
        note("/help lists the commands, Ctrl-C cancels an answer, and Ctrl-D ends the chat")
    else:
        note_unused_sampling(settings)
    commands = Commands(conversation, keyboard, model, settings.given)

    failed = False
    for entry in keyboard.entries():
        try:
            text = typed_text(entry.text, "the message")
            match parse_command(Entry(text, entry.fenced), keyboard.interactive):
                case None:
                    conversation.say(text)
                case "/exit", _:
                    break
                case name, argument:
                    commands.run(name, argument)
        except KeyboardInterrupt:
            note("cancelled; the conversation is as it was before")
        except LeadoutError as error:
            complain(str(error))
            failed = True
    return int(failed and not keyboard.interactive)

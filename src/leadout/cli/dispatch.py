"""Runs a subcommand, and turns each kind of failure into a message and an exit status."""

import errno
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from cyclopts import App, CycloptsError, Group, Parameter, UnusedCliTokensError

from leadout import __version__
from leadout.cli.interrupts import leaving_on_interrupt
from leadout.cli.misuse import for_extra_words, for_unknown_word
from leadout.cli.output.terminal import complain, notes_on_stderr, tolerate_any_text
from leadout.errors import LeadoutError

# Each is imported only when it runs.
COMMANDS = {
    "run": "Answer one prompt.",
    "chat": "Hold a conversation.",
    "batch": "Answer every prompt in a file.",
    "verify": "Check that a model wrote a result.",
    "serve": "Answer requests over HTTP, as OpenAI's API does.",
    "bench": "Measure speculative against plain decoding.",
    "plan": "Predict which draft pays on this machine.",
}


def dispatch(arguments: Sequence[str]) -> int:
    """Run a command, and return the exit status."""
    tolerate_any_text()
    try:
        if sys.stdout is None:
            raise LeadoutError("standard output is closed; send it to /dev/null instead")
        if arguments and arguments[0] in (*COMMANDS, "train", "models"):
            with leaving_on_interrupt():
                import_module(f"leadout.cli.{arguments[0]}")
        with notes_on_stderr():
            status = _app()(arguments, print_error=False, exit_on_error=False)
        sys.stdout.flush()
    except UnusedCliTokensError as error:
        complain(for_extra_words(arguments, error.unused_tokens or ()))
        return 2
    except CycloptsError as error:
        error.verbose = False
        complain(for_unknown_word(arguments) or f"{str(error).strip()} See --help.")
        return 2
    except LeadoutError as error:
        complain(str(error))
        return 1
    except MemoryError:
        complain("out of memory; use fewer tokens or smaller weights")
        return 1
    except KeyboardInterrupt:
        complain("interrupted")
        return 128 + signal.SIGINT
    except OSError as error:
        return _failed_write(error)
    return status if isinstance(status, int) else 0


def _app() -> App:
    app = App(
        name="leadout",
        help="Make a language model write faster without changing one token of what it writes.",
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=False, json_dict=False, json_list=False),
        group_parameters=Group("Options", sort_key=0),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for order, (name, summary) in enumerate(COMMANDS.items()):
        app.command(f"leadout.cli.{name}:{name}", name=name, help=summary, sort_key=order)
    train = App(name="train", help="Build a drafter.", sort_key=len(COMMANDS))
    train.command("leadout.cli.train:ngram", name="ngram", help="Count the n-grams of a text.")
    train.command("leadout.cli.train:distill", name="distill", help="Tune a small model.")
    train.command("leadout.cli.train:head", name="head", help="Train an EAGLE-3 head.")
    app.command(train)
    models = App(name="models", help="List the models on disk.", sort_key=len(COMMANDS) + 1)
    models.default(_list_models)
    models.command("leadout.cli.models:pull", name="pull", help="Fetch a model and its drafter.")
    models.command("leadout.cli.models:clear", name="clear", help="Delete the packed weights.")
    app.command(models)
    return app


def _list_models(*, json: bool = False) -> None:
    """List the models on disk, with what runs each and what drafts for it.

    Parameters
    ----------
    json
        Print one JSON object, with sizes in bytes.
    """
    from leadout.cli.models import list_models  # a default command cannot be named lazily

    list_models(as_json=json)


def _failed_write(error: OSError) -> int:
    try:
        sys.stdout.flush()
    # Otherwise Python would flush again at exit, and print a traceback.
    except OSError:
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if error.errno == errno.EPIPE:
        return 128 + signal.SIGPIPE  # the reader closed the pipe, as `| head` does
    what = f"use {error.filename}" if error.filename else "write the output"
    complain(f"cannot {what}: {error.strerror or error}; make room, or choose another place")
    return 1

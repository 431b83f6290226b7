"""The program that renders chat templates: a JSON line in, a JSON line out.

It runs as a script and imports nothing of leadout, so it starts fast and stays small.
"""

import contextlib
import functools
import json
import resource
import signal
import sys
from collections.abc import Callable
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment


class Refusal(Exception):
    """Its message completes the sentence "the chat template ..."."""


class GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Its body renders as it is."""

    tags = {"generation"}  # noqa: RUF012 (jinja2 declares it)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def raise_exception(message: object) -> NoReturn:
    raise Refusal(f"refused the messages: {message}")


def tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Models are trained on plain JSON; jinja2's own filter sorts keys and escapes HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def compile_template(source: str) -> tuple[Template, set[str]]:
    """The template, and the variables it reads."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    variables = meta.find_undeclared_variables(environment.parse(source))
    return environment.from_string(source), variables


def answer(line: bytes, compiled: Callable[[str], tuple[Template, set[str]]]) -> dict[str, Any]:
    try:
        request = json.loads(line)
        template, variables = compiled(request["template"])
        if unread := [name for name in request["must_read"] if name not in variables]:
            raise Refusal(f"never reads {unread[0]!r}; leave it out, or pass another chat_template")
        # Room for a long system prompt, and for messages that are escaped or indented.
        room = 2**20 + 8 * len(line)
        pieces = []
        for piece in template.generate(request["variables"]):
            room -= len(piece)
            if room < 0:
                raise Refusal("writes far more text than it was given; pass another chat_template")
            pieces.append(piece)
        return {"text": "".join(pieces)}
    except Refusal as refusal:
        problem = str(refusal)
    except MemoryError:
        problem = "needs too much memory; pass another chat_template"
    except TemplateSyntaxError as error:
        problem = f"has a syntax error on line {error.lineno}: {error.message}"
    except Exception as error:
        problem = f"failed on these messages: {type(error).__name__}: {error}"
    return {"error": problem[:400]}


def main(cpu_seconds: float, memory_bytes: int) -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS refuses; the parent watches as well
        resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
    # The default action ends the process even inside one long call into C.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    compiled = functools.lru_cache(maxsize=8)(compile_template)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        print(json.dumps(answer(line, compiled)), flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]))

"""The script that renders chat templates in the sandbox. It imports nothing of leadout."""

import functools
import json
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


@functools.lru_cache(maxsize=8)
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


def answer(line: bytes) -> dict[str, Any]:
    try:
        request = json.loads(line)
        template, variables = compile_template(request["template"])
        if "variables" not in request:
            return {"reads": sorted(variables)}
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

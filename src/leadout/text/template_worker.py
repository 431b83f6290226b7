"""The script that renders chat templates in the sandbox. It imports nothing of leadout."""

import functools
import json
import sys
from collections.abc import Callable, Iterable
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from jinja2 import Template, TemplateSyntaxError, meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.filters import do_center, do_indent, do_title, make_attrgetter
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

if TYPE_CHECKING:
    from leadout.text import template_text as traces
else:
    sys.path.append(str(Path(__file__).parent))
    import template_text as traces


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
    text = json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return traces.written(text) if traces.is_written(value) else text


class TracingEnvironment(ImmutableSandboxedEnvironment):
    """Renders as transformers does, and records which characters the template itself wrote."""

    concat = staticmethod(traces.joined)

    def __init__(self) -> None:
        extensions = [GenerationTag, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self.globals["raise_exception"] = raise_exception
        self.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        self.filters |= {"tojson": tojson, "join": self._join, "safe": traces.safe}
        for name, function in ("center", do_center), ("indent", do_indent), ("title", do_title):
            self.filters[name] = traces.with_trace(function)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """The sandbox's checks take most of a loop's time, and these cases need none."""
        if type(obj) is Namespace and attribute[0] != "_":
            value = getattr(obj, attribute, self)
            return self.undefined(obj=obj, name=attribute) if value is self else value
        if type(obj) is dict and attribute in obj and not hasattr(dict, attribute):
            return obj[attribute]
        if type(obj) is dict and attribute == "get":
            return obj.get
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A dictionary's `get` needs no check either, and none of the context."""
        if type(getattr(function, "__self__", None)) is dict and function.__name__ == "get":
            return function(*args)
        return super().call(context, function, *args, **kwargs)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if super().wrap_str_format(value) is None:
            return None
        sandboxed, name = super().wrap_str_format, value.__name__

        def formatted(form: str, /, *args: Any, **kwargs: Any) -> str:
            method = sandboxed(getattr(form, name))
            assert method
            return method(*args, **kwargs)

        return functools.partial(traces.with_trace(formatted), value.__self__)

    def _join(self, value: Iterable[Any], d: str = "", attribute: str | int | None = None) -> str:
        items = value if attribute is None else map(make_attrgetter(self, attribute), value)
        return traces.joined(items, d)


class TraceLiterals(NodeTransformer):
    """Makes each string in a template's source a traced one. jinja2 compiles a constant to a plain
    str, so each becomes an attribute of the environment instead."""

    def __init__(self, environment: TracingEnvironment) -> None:
        self._environment = environment

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        match node:
            case nodes.Const(value=str(text)) | nodes.TemplateData(data=text):
                name = f"literal_{len(vars(self._environment))}"
                setattr(self._environment, name, traces.written(text))
                return nodes.EnvironmentAttribute(name, lineno=node.lineno)
            case nodes.Getitem(arg=nodes.Const()):  # a key is never written, and is faster plain
                node.node = self.visit(node.node)
                return node
            case nodes.Concat():  # the operator ~
                pieces = nodes.List([*map(self.visit, node.nodes)], lineno=node.lineno)
                return nodes.Filter(pieces, "join", [], [], None, None, lineno=node.lineno)
        return self.generic_visit(node)


@functools.lru_cache(maxsize=8)
def compile_template(source: str) -> tuple[Template, set[str]]:
    """The template, and the variables it reads."""
    environment = TracingEnvironment()
    variables = meta.find_undeclared_variables(environment.parse(source))
    tree = TraceLiterals(environment).visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment)), variables


def traced(variables: dict[str, Any], kept: dict[str, list[str]]) -> dict[str, Any]:
    """The named tokens count as the template's own, and so do roles, as in "<|" + role + "|>"."""
    for name, value in variables.items():
        if name.endswith("_token") and isinstance(value, str):
            variables[name] = traces.written(value)
    for message in variables["messages"]:
        role = message["role"]
        for name, value in message.items():
            if isinstance(value, str):
                message[name] = traces.given(value, kept.get(role, ()))
        if role.isidentifier():
            message["role"] = traces.written(role)
    return variables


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
        for piece in template.generate(traced(request["variables"], request["kept"])):
            room -= len(piece)
            if room < 0:
                raise Refusal("writes far more text than it was given; pass another chat_template")
            pieces.append(piece)
        text = traces.joined(pieces)
        return {"text": text, "own": traces.own_spans(text)}
    except Refusal as refusal:
        problem = str(refusal)
    except MemoryError:
        problem = "needs too much memory; pass another chat_template"
    except TemplateSyntaxError as error:
        problem = f"has a syntax error on line {error.lineno}: {error.message}"
    except Exception as error:
        problem = f"failed on these messages: {type(error).__name__}: {error}"
    return {"error": problem[:400]}

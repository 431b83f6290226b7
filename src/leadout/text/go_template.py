"""Translates a Modelfile's TEMPLATE, which is in Go's text/template language, to Jinja.

The result is a chat template like any other, and runs in the same sandbox.
"""

import json
import re
from collections import deque
from dataclasses import dataclass, field
from types import MappingProxyType

from leadout.errors import LeadoutError

MAX_TEMPLATE_CHARS = 200_000  # the longest in ollama's library has about 8,000

_STRING = r'"(?:[^"\\\n]|\\.)*+"|`[^`]*+`'
_ACTION = re.compile(rf"(?s)\{{\{{(-\s)?(?:/\*.*?\*/|((?:{_STRING}|[^\"`])*?))(\s-)?\}}\}}")
_WORD = re.compile(rf"{_STRING}|:=|[(,|=]|\)[.\w]*|-?[$.\w]+|\S")
_COMPARISONS = MappingProxyType({"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="})
_CONSTANTS = MappingProxyType({"true": "true", "false": "false", "nil": "none"})

# Go prints objects as compact JSON, and a field that is missing as nothing.
_MACROS = """\
{% macro show(x) %}{% if x is string %}{{ x }}{% elif x is boolean %}{{ x | lower }}\
{% elif x is defined and x is not none %}{{ x | tojson(separators=(',', ':')) }}{% endif %}\
{% endmacro %}\
{% macro typescript(p) %}{% if p.anyOf %}{% for each in p.anyOf %}{{ typescript(each) }}\
{{ ' | ' if not loop.last }}{% endfor %}{% else %}\
{% for kind in ([p.type] if p.type is string else p.type or ['any']) %}\
{{ {'string': 'string', 'number': 'number', 'integer': 'number', 'boolean': 'boolean', \
'null': 'null', 'array': 'any[]', 'object': 'Record<string, any>'}.get(kind, 'any') }}\
{{ ' | ' if not loop.last }}{% endfor %}{% endif %}{% endmacro %}"""
# As ollama does, this joins consecutive messages of one role and collects the system prompts.
_MESSAGES = """\
{% set go = namespace(turns=[], system=[], names={}) %}{% for m in messages %}\
{% set role = 'system' if m.role == 'developer' else m.role %}{% set text = m.content or '' %}\
{% set go.system = go.system + [text] * (role == 'system') %}\
{% for call in m.tool_calls or [] %}\
{% set go.names = dict(go.names, **{call.id or '': call.function.name}) %}{% endfor %}\
{% set last = go.turns[-1] if go.turns and role != 'tool' else {} %}\
{% if last.role == role and not (last.toolcalls or m.tool_calls) %}\
{% set go.turns = go.turns[:-1] + [dict(last, content=last.content + '\\n\\n' + text)] %}\
{% else %}{% set go.turns = go.turns + [{'role': role, 'content': text, \
'thinking': m.reasoning_content or m.thinking or '', 'toolcalls': m.tool_calls or [], \
'toolname': m.name or go.names.get(m.tool_call_id or '', ''), 'toolcallid': m.tool_call_id or ''}] \
%}{% endif %}{% endfor %}"""
_WHOLE = """\
{% set root = dict(settings, system=go.system | join('\\n\\n'), messages=go.turns) %}BODY"""
# A template that never reads .Messages is run once for each exchange, as in ollama. The last run
# stops where the response would go.
_BY_EXCHANGE = """\
{% set go.now = {} %}{% for m in go.turns %}\
{% if go.now.response and m.role == 'user' or (go.now.prompt or go.now.response) \
and m.role == 'system' %}{% set root = dict(settings, **go.now) %}BODY{% set go.now = {} %}\
{% endif %}{% set part = {'user': 'prompt', 'assistant': 'response'}.get(m.role, m.role) %}\
{% set go.now = dict(go.now, **{part: m.content}) %}{% endfor %}\
{% set root = dict(settings, **go.now) %}LAST"""


def to_jinja(source: str) -> str:
    """Raises for what Go would refuse, and for the few features that no chat template needs."""
    if len(source) > MAX_TEMPLATE_CHARS:
        raise LeadoutError(f"it is longer than {MAX_TEMPLATE_CHARS:,} characters")
    try:
        whole = _Translator(source)
        if "messages" in whole.fields:
            frame, last = _WHOLE, ""
        else:
            frame, last = _BY_EXCHANGE, _Translator(source, stop_at="response").jinja
    except (IndexError, RecursionError):
        raise LeadoutError("it has a syntax error") from None
    body = whole.jinja
    if not whole.fields & {"messages", "response"}:
        body += "{{ root.response }}"
    # A variable is read only if the template uses it, so that one which it ignores is refused.
    settings = ["prompt=''", "response=''", "system=''"]
    if "tools" in whole.fields:
        settings.append("tools=tools or []")
    if whole.fields & {"think", "thinklevel"}:  # ollama has such models think unless told not to
        settings += ["think=enable_thinking is not false", "isthinkset=true"]
    if "thinklevel" in whole.fields:
        settings.append(
            "thinklevel='' if enable_thinking is false else reasoning_effort or 'medium'"
        )
    frame = re.sub("BODY|LAST", lambda found: body if found[0] == "BODY" else last, frame)
    return f"{_MACROS}{_MESSAGES}{{% set settings = dict({', '.join(settings)}) %}}{frame}"


@dataclass
class _Block:
    closing: str
    dot: str  # the Jinja expression that "." stands for
    variables: dict[str, str] = field(default_factory=dict)  # from Go's names to Jinja's


class _Translator:
    """Go's field names become lower-case keys, and its variables members of the namespace `go`."""

    def __init__(self, source: str, stop_at: str | None = None) -> None:
        """The translation ends after the first action that reads the field `stop_at`."""
        self.fields: set[str] = set()
        self._blocks = [_Block("", "root", {"$": "root"})]
        self._words: deque[str] = deque()
        self._count = 0
        pieces, position, trims = [], 0, False
        while (start := source.find("{{", position)) >= 0 and stop_at not in self.fields:
            if (action := _ACTION.match(source, start)) is None:
                raise LeadoutError("it has an action that is not closed")
            text = source[position:start]
            text = text.lstrip() if trims else text
            pieces.append(_text(text.rstrip() if action[1] else text))
            self._words = deque(_WORD.findall(action[2] or ""))
            pieces.append(self._action() if self._words else "")
            if self._words:
                raise LeadoutError(f"it has an unexpected {self._words[0][:40]!r}")
            position, trims = action.end(), bool(action[3])
        if stop_at in self.fields:
            pieces += [block.closing for block in reversed(self._blocks)]
        elif len(self._blocks) > 1:
            raise LeadoutError("it lacks an {{ end }}")
        else:
            pieces.append(_text(source[position:].lstrip() if trims else source[position:]))
        self.jinja = "".join(pieces)

    def _action(self) -> str:
        if self._words[0] not in ("if", "with", "range", "else", "end", "break", "continue"):
            if len(self._words) > 1 and self._words[1] in (":=", "="):
                return self._assignment()[0]
            return f"{{{{ show({self._pipeline()}) }}}}"
        keyword = self._words.popleft()
        if keyword in ("break", "continue"):
            return f"{{% {keyword} %}}"
        if keyword not in ("else", "end"):
            return self._open(keyword)
        block, outer = self._blocks.pop(), self._blocks[-1]
        if keyword == "end":
            return block.closing
        block.dot = outer.dot
        self._blocks.append(block)
        if not self._words:
            return "{% else %}"
        # "else if" and "else with" open a block that the outer one's "end" closes too.
        opening, inner = self._open(self._words.popleft()), self._blocks.pop()
        block.closing, block.dot = inner.closing + block.closing, inner.dot
        block.variables |= inner.variables
        return "{% else %}" + opening

    def _open(self, keyword: str) -> str:
        block = _Block(
            "{% endfor %}" if keyword == "range" else "{% endif %}", self._blocks[-1].dot
        )
        self._blocks.append(block)
        if keyword != "range":
            setting, value = self._assignment()
            block.dot = value if keyword == "with" else block.dot
            return f"{setting}{{% if {value} %}}"
        names = []
        while len(self._words) > 1 and self._words[1] in (",", ":="):
            names.append(self._words.popleft())
            self._words.popleft()
        over, number = _as_list(self._pipeline()), self._next_number()
        key, block.dot = f"key{number}", f"item{number}"
        block.variables |= zip(reversed(names), (block.dot, key), strict=False)
        pairs = f"({over} | dictsort(true) if {over} is mapping else {over} or [])"
        return (
            f"{{% for each in {pairs} %}}{{% set {key}, {block.dot} = "
            f"each if {over} is mapping else (loop.index0, each) %}}"
        )

    def _assignment(self) -> tuple[str, str]:
        """A statement that stores the action's value, and the variable that then holds it."""
        name = operator = ""
        if len(self._words) > 1 and self._words[1] in (":=", "="):
            name, operator = self._words.popleft(), self._words.popleft()
        value = self._pipeline()
        variable = self._variable(name) if operator == "=" else f"go.v{self._next_number()}"
        if operator == ":=":
            self._blocks[-1].variables[name] = variable
        return f"{{% set {variable} = {value} %}}", variable

    def _pipeline(self) -> str:
        value = self._command([])
        while self._words and self._words[0] == "|":
            self._words.popleft()
            value = self._command([value])
        return value

    def _command(self, piped: list[str]) -> str:
        is_call = self._words[0].isidentifier() and self._words[0] not in _CONSTANTS
        if not is_call:
            return self._operand()
        function, arguments = self._words.popleft(), []
        while self._words and self._words[0][0] not in "|)":
            arguments.append(self._operand())
        return f"({_call(function, arguments + piped)})"

    def _operand(self) -> str:
        word = self._words.popleft()
        if word[0] in '"`' and len(word) > 1:
            return _string(word)
        if word in _CONSTANTS or re.fullmatch(r"-?\d+", word):
            return _CONSTANTS.get(word, word)
        start, *names = word.split(".")
        if word == "(":
            value, (start, *names) = self._pipeline(), self._words.popleft().split(".")
        elif start:
            value = self._variable(start) if start[0] == "$" else f"({_call(word, [])})"
        else:
            value = self._blocks[-1].dot
        for name in filter(None, map(str.lower, names)):
            self.fields.add(name)
            value = f"({value} or {{}})[{name!r}]"
        return value

    def _variable(self, name: str) -> str:
        for block in reversed(self._blocks):
            if name in block.variables:
                return block.variables[name]
        raise LeadoutError(f"it uses the undefined variable {name[:40]!r}")

    def _next_number(self) -> int:
        self._count += 1
        return self._count


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case "and" | "or", [_, *_]:
            return f" {function} ".join(arguments)
        case "not", [value]:
            return f"not {value}"
        case "eq", [first, *others] if others:
            return f"{first} in [{', '.join(others)}]"
        case _, [first, second] if function in _COMPARISONS:
            return f"{first} {_COMPARISONS[function]} {second}"
        case "len", [value]:
            return f"({_as_list(value)} or '') | length"
        case "index", [value, *keys]:
            return _as_list(value) + "".join(f"[{key}]" for key in keys)
        case "slice", [value, start, *stop] if len(stop) < 2:
            return f"{value}[{start}:{''.join(stop)}]"
        case "print", [_, *_]:
            return " ~ ".join(f"show({value})" for value in arguments)
        case "printf", [pattern, *values]:
            return f"{pattern}.replace('%v', '%s') % ({''.join(f'{v}, ' for v in values)})"
        case "json", [value]:
            return f"{value} | tojson(separators=(',', ':'))"
        case "toTypeScriptType", [value]:
            return f"typescript({value})"
        case "currentDate", _:
            return "strftime_now('%Y-%m-%d')"
    raise LeadoutError(f"it calls {function[:40]!r} in a way that is not supported")


def _as_list(value: str) -> str:
    """A tool parameter's type is always a list in ollama, and a string or a list in JSON."""
    if not value.endswith("['type']"):
        return value
    return f"([{value}] if {value} is string else {value} or ['any'])"


def _string(word: str) -> str:
    try:
        return json.dumps(word[1:-1] if word[0] == "`" else json.loads(word), ensure_ascii=False)
    except ValueError:
        raise LeadoutError(f"it has an unsupported escape in {word[:40]!r}") from None


def _text(text: str) -> str:
    """Text goes in a string, where Jinja neither trims it nor finds tags in it."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""

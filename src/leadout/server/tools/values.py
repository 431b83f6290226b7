"""Rewrites a value that a model is writing as JSON, piece by piece, in the layout of json.dumps.

It reads JSON and Gemma's variant, which has bare keys and a marker for a quotation mark. It
forgives a line break or an unknown escape in a string, a comma before a bracket, Python's single
quotation marks, True, False and None, and a string without any marks after a bare key.
"""

import json
import re
from types import MappingProxyType

from leadout.server.settings import MAX_NESTING
from leadout.server.strict_json import strict_json
from leadout.server.tools.scanner import Emit, Malformed, Scanner, Waiting

GEMMA_QUOTE = '<|"|>'
QUOTES = '"', "'", GEMMA_QUOTE
PYTHON_WORDS = MappingProxyType({"True": "true", "False": "false", "None": "null"})

_UNESCAPED = re.compile(r"""[^"'\\]*""")
_BARE_KEY = re.compile(r"""[^:{}\[\],"'<\n]*""")
_SCALAR = re.compile(r"[\w.+-]*")
_BARE_VALUE = re.compile(r"""[^{}\[\],"'<\n]*""")


def dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def escaping(emit: Emit) -> Emit:
    """Emits pieces of a string's text as they stand inside JSON's quotation marks."""
    return lambda text: emit(dumps(text)[1:-1])


def copy_value(scanner: Scanner, emit: Emit, depth: int = 0, bare: bool = False) -> Waiting[None]:
    """`bare` says that the value's key had no quotation marks, so a string may lack them too."""
    if depth >= MAX_NESTING:
        raise Malformed
    yield from scanner.skip_space()
    opening = yield from scanner.accept("{", "[", *QUOTES)
    if opening is None:
        word = (yield from scanner.run(_BARE_VALUE if bare else _SCALAR)).rstrip()
        try:
            emit(dumps(_parsed(PYTHON_WORDS.get(word, word))))
        except Malformed:
            if not (bare and word):
                raise
            emit(dumps(word))
    elif opening in "{[":
        emit(opening)
        closing, count = "}" if opening == "{" else "]", 0
        while (yield from has_item(scanner, closing, count)):
            emit(", " if count else "")
            if opening == "{":
                bare = not (yield from scanner.peek(*QUOTES))
                emit(f"{dumps((yield from read_key(scanner)))}: ")
            yield from copy_value(scanner, emit, depth + 1, bare)
            count += 1
        emit(closing)
    else:
        emit('"')
        yield from _string(scanner, opening, escaping(emit))
        emit('"')


def has_item(scanner: Scanner, closing: str, count: int) -> Waiting[bool]:
    """Step to the next item of an object or array that has had `count`, or over its end."""
    if count and (yield from scanner.expect(",", closing)) == closing:
        return False
    yield from scanner.skip_space()
    return not (yield from scanner.accept(closing))


def read_key(scanner: Scanner) -> Waiting[str]:
    """Read an object's key and the colon after it."""
    if (yield from scanner.peek(*QUOTES)):
        key = yield from read_string(scanner)
    elif not (key := (yield from scanner.run(_BARE_KEY)).strip()):
        raise Malformed
    yield from scanner.expect(":")
    return key


def read_string(scanner: Scanner) -> Waiting[str]:
    pieces: list[str] = []
    yield from _string(scanner, (yield from scanner.expect(*QUOTES)), pieces.append)
    return "".join(pieces)


def _string(scanner: Scanner, quote: str, emit: Emit) -> Waiting[None]:
    if quote == GEMMA_QUOTE:
        if not (yield from scanner.until([quote], emit)):
            raise Malformed
        return
    while True:
        yield from scanner.run(_UNESCAPED, emit)
        if (char := (yield from scanner.take(1))) == "\\":
            emit((yield from _escape(scanner)))
        elif char != quote or (char == "'" and (yield from _is_apostrophe(scanner))):
            emit(char)
        else:
            return


def _is_apostrophe(scanner: Scanner) -> Waiting[bool]:
    """Whether the single quotation mark just read stands inside its string, as in 'it's'."""
    start = scanner.at
    yield from scanner.skip_space()
    is_end = yield from scanner.peek(",", ":", "}", "]")
    scanner.at = start
    return not is_end


def _escape(scanner: Scanner) -> Waiting[str]:
    """The text that a backslash and what follows it stand for."""
    escape = yield from scanner.take(1)
    if escape == "u":
        escape += yield from scanner.take(4)
        if "d8" <= escape[1:3].lower() <= "db":  # the first half of a surrogate pair
            escape += yield from scanner.take(6)
    elif escape not in '"\\/bfnrt':  # such as a regex's \d, which the model meant as it stands
        return escape if escape == "'" else f"\\{escape}"
    return str(_parsed(f'"\\{escape}"'))


def _parsed(text: str) -> object:
    try:
        return strict_json(text)
    except ValueError:
        raise Malformed from None

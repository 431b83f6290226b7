"""Builds a grammar in llguidance's form of Lark."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from leadout.constraints.schemas import is_regular, warn_relaxed
from leadout.constraints.syntax import literal
from leadout.text import Tokenizer
from leadout.text.markers import marker_tokens

ANY_TEXT = "/(?s:.*)/"

_ESCAPES_AND_CLASSES = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)


class Rules:
    """Its methods return Lark expressions, and keep the rules that those refer to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._markers = marker_tokens(tokenizer.vocabulary)
        self._rules: dict[str, str] = {}

    def grammar(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._rules}.items()
        )

    def define(self, body: str, name: str | None = None) -> str:
        """To define a recursive rule, define a placeholder first, and then redefine its `name`."""
        self._rules[name := name or f"rule_{len(self._rules)}"] = body
        return name

    def literal(self, text: str) -> str:
        return literal(self._markers, text)

    def starts_with_token(self, text: str) -> bool:
        return self.literal(text).startswith("<")

    def either(self, options: Iterable[str]) -> str:
        return self.define(" | ".join(options))

    def json(self, schema: Mapping[str, Any]) -> str:
        """Keywords that no grammar can express are left to the check of the finished answer."""
        if isinstance(options := schema.get("x-guidance", {}), Mapping):
            schema = {**schema, "x-guidance": {"lenient": True, **options}}
        return self.define(f"%json {json.dumps(schema)}")

    def text_through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Matches `text` up to and including the first `marker`. A regex never matches a marker
        that is a token of its own, so only one that is spelled as text needs a lazy rule."""
        terminal = self.define(text, f"TEXT_{len(self._rules)}")
        if self.starts_with_token(marker):
            return self.define(f"{terminal} {self.literal(marker)}")
        name = f"rule_{len(self._rules)}"
        self.define(f"{terminal} {json.dumps(marker)}", f"{name}[lazy]")
        return name


def string_terminal(schema: Mapping[str, Any]) -> str:
    """For a string that is written as it is, not in JSON's quotation marks."""
    from llguidance import regex_to_lark

    shortest, longest = schema.get("minLength", 0), schema.get("maxLength", "")
    terms = []
    if type(shortest) is int and (longest == "" or type(longest) is int) and (shortest or longest):
        terms.append(f"/(?s:.{{{shortest},{longest}}})/")
    if isinstance(pattern := schema.get("pattern"), str):
        inner = pattern.removeprefix("^").removesuffix("$")
        bare = _ESCAPES_AND_CLASSES.sub("_", inner)
        if is_regular(pattern) and not {"^", "$"} & {*bare} and not inner.endswith("\\"):
            before = "" if pattern.startswith("^") else "(?s:.*)"
            after = "" if pattern.endswith("$") else "(?s:.*)"
            terms.append(f"/{before}(?:{regex_to_lark(inner, 'dw')}){after}/")
        else:
            warn_relaxed("a pattern with look-around or inner anchors, in a call that is not JSON")
    if "format" in schema:
        warn_relaxed("the format of a string, in a call that is not JSON")
    return " & ".join(terms) or ANY_TEXT

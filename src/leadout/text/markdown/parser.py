"""Parses an answer so that only markup is hidden. HTML in it stays text."""

import re
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.token import Token

# markdown-it drops whatever is nested deeper than this.
_MAX_NESTING = 20


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "maxNesting": _MAX_NESTING})
        self.enable(["table", "strikethrough"])
        # These rules would hide characters, such as LaTeX's backslashes or a [1]: footnote.
        self.disable(["entity", "escape", "image", "reference", "autolink", "lheading"])

    def validateLink(self, url: str) -> bool:
        """Anything else stays text: a javascript: address, or code such as handlers[name](x)."""
        return url.lower().startswith(("http://", "https://", "mailto:"))


_PARSER = _Parser()
_BLOCK_PARSER = _Parser().disable("inline")


def parse(source: str) -> list[Token]:
    tokens = _PARSER.parse(source)
    if any(token.level >= _MAX_NESTING - 1 for token in tokens):
        return [Token("code_block", "code", 0, map=[0, len(lines_of(source))], content=source)]
    for token in tokens:
        _keep_literal(token.children or [])
    return tokens


def outline(source: str) -> list[Token]:
    """The blocks' tokens, without the cost of parsing the text inside them."""
    return _BLOCK_PARSER.parse(source)


def lines_of(source: str) -> list[str]:
    """The lines that a token's `map` counts, with their ends."""
    return re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", source)


def split_blocks(source: str) -> list[str]:
    """The source, cut before each paragraph, list, table or other block at the top level."""
    starts = [token.map[0] for token in outline(source) if token.level == 0 and token.map]
    lines = lines_of(source)
    return ["".join(lines[start:end]) for start, end in pairwise([0, *starts[1:], len(lines)])]


def finished_blocks(source: str) -> list[str]:
    """The blocks that no further text can change."""
    # A line that is still being written may yet turn out to continue the block above it.
    return split_blocks(source[: source.rfind("\n") + 1])[:-1]


def _keep_literal(inline: list[Token]) -> None:
    """Keeps a poem's line breaks, and 2*3*4 and __init__, which Markdown reads as emphasis."""
    is_literal: list[bool] = []  # for each emphasis that is open
    for before, token in zip([None, *inline], inline, strict=False):
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.tag in ("em", "strong"):
            if token.nesting > 0:
                last = before.content[-1:] if before else ""
                in_formula = last.isascii() and (last.isalnum() or last == ")")
                is_literal.append(in_formula or token.markup == "__")
            if is_literal[-1] if token.nesting > 0 else is_literal.pop():
                token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup

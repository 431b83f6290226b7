"""Renders an answer's Markdown as a tree of elements, with its drafts marked.

A tree is used in place of an HTML string so that the page never has to parse markup.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from markdown_it.token import Token

from leadout.text.markdown.parser import lines_of, parse

# A kind of mark and its text, as in `engine.marks`. The answer is all but the "rejected" pieces.
Piece = tuple[str, str]


class Element(NamedTuple):
    tag: str
    attributes: dict[str, str]
    children: list["Element | str"]


Node = Element | str


def text_of(pieces: Iterable[Piece]) -> str:
    return "".join(text for kind, text in pieces if kind != "rejected")


def split_pieces(pieces: Iterable[Piece], blocks: Iterable[str]) -> list[list[Piece]]:
    """The pieces for each of these blocks at the start of the text, and then those left over."""
    waiting, groups = deque(pieces), list[list[Piece]]()
    for block in blocks:
        group, room = [], len(block)
        while room:
            kind, text = waiting.popleft()
            if kind != "rejected":
                if len(text) > room:
                    waiting.appendleft((kind, text[room:]))
                text = text[:room]
                room -= len(text)
            group.append((kind, text))
        groups.append(group)
    return [*groups, [*waiting]]


def as_plain_text(pieces: Iterable[Piece]) -> list[Node]:
    return [Element("p", {"class": "verbatim", "dir": "auto"}, [_mark(*each) for each in pieces])]


def as_markdown(pieces: Sequence[Piece]) -> list[Node]:
    source, root = _MarkedSource(pieces), Element("", {}, [])
    _build(parse(source.text), source, root)
    source.finish()
    return root.children


class _MarkedSource:
    """Finds each piece of rendered text in the source, to give it the marks that it has there.

    markdown-it records only line numbers. Within those lines, text comes out in the source's
    order, so a search from the last match finds it. A miss costs the colour, never the text.
    """

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.text = text_of(pieces)
        self._kinds: list[str] = []
        self._ends: list[int] = []  # of the pieces with those kinds
        self._rejected: deque[tuple[int, str]] = deque()  # those not yet placed, by offset
        offset = 0
        for kind, text in pieces:
            if kind == "rejected":
                self._rejected.append((offset, text))
            else:
                offset += len(text)
                self._kinds.append(kind)
                self._ends.append(offset)
        self._line_starts = [0, *accumulate(map(len, lines_of(self.text)))]
        self._at, self._limit, self._last_parent = 0, len(self.text), Element("", {}, [])

    def seek(self, first_line: int, end_line: int) -> None:
        last = len(self._line_starts) - 1
        self._at = max(self._at, self._line_starts[min(first_line, last)])
        self._limit = self._line_starts[min(end_line, last)]

    def skip(self, markup: str) -> None:
        if (start := self.text.find(markup, self._at, self._limit)) >= 0:
            self._at = start + len(markup)

    def write(self, text: str, parent: Element) -> None:
        if not text:
            return
        self._last_parent = parent
        if (start := self.text.find(text, self._at, self._limit)) < 0:
            parent.children.append(text)  # the parser changed it, as it does a tab in an indent
            return
        self._at = end = start + len(text)
        self._place_rejected(start)
        while start < end:
            index = bisect_right(self._ends, start)
            stop = min(self._ends[index], end)
            parent.children.append(_mark(self._kinds[index], self.text[start:stop]))
            self._place_rejected(start := stop)

    def finish(self) -> None:
        self._place_rejected(len(self.text))

    def _place_rejected(self, offset: int) -> None:
        while self._rejected and self._rejected[0][0] <= offset:
            self._last_parent.children.append(_mark("rejected", self._rejected.popleft()[1]))


def _mark(kind: str, text: str) -> Element:
    if kind != "rejected":
        return Element("span", {"class": kind}, [text])
    # The style sheet draws this text from the attribute, so that no copy can include it.
    return Element("del", {"class": kind, "data-text": text.replace("\n", "\\n")}, [])


def _build(tokens: Iterable[Token], source: _MarkedSource, root: Element) -> None:
    parents = [root]
    for token in tokens:
        parent = parents[-1]
        if token.map:
            source.seek(*token.map)
        if token.hidden:  # the paragraph around an item of a tight list
            continue
        if token.type in ("list_item_open", "link_close"):
            source.skip(token.markup or ")")
        if token.nesting > 0:
            parents.append(_opened(token))
            parent.children.append(_scrollable(parents[-1]))
        elif token.nesting < 0:
            parents.pop()
        elif token.type == "inline":
            _build(token.children or [], source, parent)
        elif token.type in ("fence", "code_block"):
            parent.children.append(_code_block(token, source))
        elif token.type == "code_inline":
            parent.children.append(code := Element("code", {}, []))
            source.write(token.content, code)
        elif token.type == "hr":
            parent.children.append(Element("hr", {}, []))
        else:
            source.write("\n" if token.type == "hardbreak" else token.content, parent)


def _opened(token: Token) -> Element:
    tag, attributes = token.tag, {}
    if token.type == "heading_open":
        tag = f"h{min(int(tag[1]) + 3, 6)}"  # below the headings of the page around it
    elif tag == "a":
        address = str(token.attrs["href"])
        attributes = {"href": address, "title": address, "target": "_blank", "rel": "noreferrer"}
    elif "start" in token.attrs:
        attributes = {"start": str(token.attrs["start"])}
    elif "style" in token.attrs:  # a column's alignment; the page's policy forbids inline styles
        attributes = {"class": str(token.attrs["style"]).removeprefix("text-align:")}
    return Element(
        tag, attributes | ({"dir": "auto"} if token.level == 0 and token.block else {}), []
    )


def _scrollable(element: Element) -> Element:
    return Element("div", {"class": "wide"}, [element]) if element.tag == "table" else element


def _code_block(token: Token, source: _MarkedSource) -> Element:
    assert token.map
    code, lines = Element("code", {}, []), lines_of(token.content)
    first = token.map[0] + (token.type == "fence")
    for number, line in enumerate(lines):
        source.seek(first + number, first + number + 1)
        source.write(line.removesuffix("\n") if number == len(lines) - 1 else line, code)
    button = Element("button", {"class": "copy", "type": "button", "aria-label": "Copy code"}, [])
    attributes = {"class": "code", "data-language": token.info.strip(), "dir": "ltr"}
    return Element("div", attributes, [button, Element("pre", {}, [code])])

"""Renders Markdown on a terminal while it streams."""

import re
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from leadout.cli.terminal import printable

DRAWING_SHARE = 0.03  # of the time; the model has every core, so drawing slows it down

# Most of these rules would hide characters: List<String>, LaTeX's backslashes, a [1]: footnote.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable(["entity", "escape", "image", "reference", "autolink", "lheading"])
# rich's own styles for code have a black background, which glares on a light terminal.
_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})


class _CodeBlock(markdown.CodeBlock):
    """Without padding or a background, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        code = str(self.text).rstrip()
        yield Syntax(code, self.lexer_name, theme="ansi_dark", word_wrap=True)


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text  # on the left, at every level


class _Table(markdown.TableElement):
    """Wraps a long word, which rich would cut off."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                for column in table.columns:
                    column.overflow = "fold"
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar = markdown.Markdown.elements | {
        "fence": _CodeBlock,
        "code_block": _CodeBlock,
        "heading_open": _Heading,
        "table_open": _Table,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)  # a link's address shows beside its text
        self.parsed = _PARSER.parse(source)
        for token in self.parsed:
            _keep_literal(token.children or [])


def _keep_literal(inline: list[Token]) -> None:
    """Keeps a poem's line breaks, and 2*3*4 and __init__, which Markdown reads as emphasis."""
    opened: list[bool] = []
    for before, token in zip([None, *inline], inline, strict=False):
        if token.type == "softbreak":
            token.type = "hardbreak"
        elif token.tag in ("em", "strong"):
            if token.nesting > 0:
                last = before.content[-1:] if before else ""
                in_formula = last.isascii() and (last.isalnum() or last == ")")
                opened.append(in_formula or token.markup == "__")
            if opened[-1] if token.nesting > 0 else opened.pop():
                token.type, token.tag, token.nesting, token.content = "text", "", 0, token.markup


def _blocks(source: str) -> list[str]:
    """The source, cut before each paragraph, list, table or other block at the top level."""
    starts = [token.map[0] for token in _PARSER.parse(source) if token.level == 0 and token.map]
    lines = re.split("(?<=\n)", source)
    return ["".join(lines[start:end]) for start, end in pairwise([0, *starts[1:], len(lines)])]


class MarkdownView:
    """Finished blocks are printed once. Only the last block, which may still change, is redrawn."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._source = ""  # of the blocks that are not printed yet
        self._gap: list[Text] = []  # the blank line before every block but the first
        self._next_drawing = 0.0
        self._live = Live(
            console=console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def add(self, text: str) -> None:
        self._source += printable(text.replace("\r", ""))
        if text and (start := time.monotonic()) >= self._next_drawing:
            work = time.thread_time()
            # A line that is still being written may yet turn out to continue the block above it.
            for block in _blocks(self._source[: self._source.rfind("\n") + 1])[:-1]:
                self._print(block)
                self._source = self._source.removeprefix(block)
            # What has scrolled off the screen cannot be redrawn, so only a block's end shows.
            room = max(1, self._console.height - 2)
            tail = [*self._gap, *self._lines(self._source)][-room:]
            self._live.update(Text("\n", no_wrap=True).join(tail), refresh=True)
            self._live.start(refresh=True)
            # The cap is for a short block that was slow only because it imported a highlighter.
            longest = 0.3 + len(self._source) / 10_000
            self._next_drawing = start + min(longest, (time.thread_time() - work) / DRAWING_SHARE)

    def close(self) -> None:
        for block in _blocks(self._source):
            self._print(block)

    def _print(self, source: str) -> None:
        self._live.update("", refresh=True)
        self._live.stop()
        if lines := [*self._lines(source)]:
            self._console.print(Text("\n").join([*self._gap, *lines]), soft_wrap=True)
            self._gap = [Text()]

    def _lines(self, source: str) -> Iterator[Text]:
        with self._console.use_theme(_THEME):
            rendered = self._console.render_lines(_Markdown(source), pad=False)
        lines = [Text.assemble(*((s.text, s.style or "") for s in line)) for line in rendered]
        filled = [index for index, line in enumerate(lines) if line.plain.strip()]
        if not filled and source.strip():  # such as a lone "#" or "-"
            yield from Text(source.strip()).wrap(self._console, self._console.width)
        for line in lines[filled[0] : filled[-1] + 1] if filled else ():
            line.rstrip()
            yield line

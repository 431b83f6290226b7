"""Renders Markdown on a terminal while it streams."""

import math
import time
from collections.abc import Iterator
from typing import ClassVar

from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from leadout.cli.output.terminal import printable
from leadout.text.markdown.parser import finished_blocks, lines_of, outline, parse, split_blocks

# The most time that drawing may take, since it takes a core from the model.
DRAWING_SHARE = 0.03
# Seconds between redraws, even after a slow one that imported a highlighter.
LONGEST_PAUSE = 0.3

# How many of a block's first lines determine how the parser reads the others.
_OPENING_LINES = {"fence": 1, "list_item_open": 1, "paragraph_open": 1, "table_open": 2}
# rich's own styles for code have a black background, which glares on a light terminal.
_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none"})


class _CodeBlock(markdown.CodeBlock):
    """A code block without padding or a background, so that it can be copied."""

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
        self.parsed = parse(source)


def _abridged(source: str, height: int, width: int) -> str:
    """A block without the lines that have scrolled off the screen. It keeps those that the parser
    needs for the rest: a code fence, a table's header, a list item's marker."""
    lines, screenful = lines_of(source), height * width
    lines = [
        line[:width] + line[-screenful:] if len(line) > 2 * screenful else line for line in lines
    ]
    cut, rows = len(lines), 0
    while cut and rows <= height:
        cut -= 1
        rows += math.ceil(len(lines[cut].strip()) / width)
        rows += len(lines) - cut > 2 * height  # so that a run of blank lines ends the search too
    needed: set[int] = set()
    for token in outline("".join(lines)) if cut else ():
        if token.map and token.map[0] < cut < token.map[1] and token.type in _OPENING_LINES:
            first = token.map[0]
            needed.update(range(first, min(first + _OPENING_LINES[token.type], cut)))
            # If a docstring's opening quotes were cut, the highlighter would open one at its
            # closing quotes.
            quotes = [n for n in range(first + 1, cut) if lines[n].count('"""') % 2]
            if token.type == "fence" and len(quotes) % 2:
                needed.add(quotes[-1])
    return "".join([*(lines[number] for number in sorted(needed)), *lines[cut:]])


class MarkdownView:
    """Finished blocks are printed once. Of the last block, which may still change, only the last
    screenful is parsed and redrawn, so the cost of an answer is linear in its length."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._source = ""  # of the blocks that are not printed yet
        self._visible = ""  # the same, abridged to what fits the screen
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
        text = printable(text.replace("\r", ""))
        self._source += text
        self._visible += text
        if text and (start := time.monotonic()) >= self._next_drawing:
            work = time.thread_time()
            self._draw()
            pause = (time.thread_time() - work) / DRAWING_SHARE
            self._next_drawing = start + min(pause, LONGEST_PAUSE)

    def close(self) -> None:
        for block in split_blocks(self._source):
            self._print(block)

    def _draw(self) -> None:
        if finished_blocks(self._visible):
            for block in finished_blocks(self._source):
                self._print(block)
                self._source = self._source.removeprefix(block)
            self._visible = self._source
        # What has scrolled off the screen cannot be redrawn, so only a block's end shows.
        room = max(1, self._console.height - 2)
        self._visible = _abridged(self._visible, room, self._console.width)
        tail = [*self._gap, *self._lines(self._visible)][-room:]
        self._live.update(Text("\n", no_wrap=True).join(tail), refresh=True)
        self._live.start(refresh=True)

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

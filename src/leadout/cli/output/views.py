"""The ways to show an answer on stdout while it is written."""

import sys
from typing import Protocol

from rich.console import Console

from leadout.cli.output.terminal import note, write
from leadout.cli.output.trace import Trace
from leadout.engine.results import Chunk
from leadout.text.thinking import ThoughtSplitter


class View(Protocol):
    def add(self, chunk: Chunk) -> None: ...

    def close(self) -> None:
        """Show what is held back, and end the line."""


class NoView:
    def add(self, chunk: Chunk) -> None:
        pass

    def close(self) -> None:
        pass


class PlainView:
    """The text as it is, or with the marks of a trace."""

    def __init__(self, trace: Trace | None, whole_lines: bool) -> None:
        self._trace, self._whole_lines, self._last = trace, whole_lines, ""

    def add(self, chunk: Chunk) -> None:
        if self._trace:
            print(text := self._trace.add(chunk), end="", flush=True)
        else:
            write(text := chunk.text)
        self._last = text or self._last

    def close(self) -> None:
        if not self._last or self._last.endswith("\n"):
            return
        if self._whole_lines or sys.stdout.isatty():
            write("\n")
        else:
            # Piped text gets no final newline, so start one on stderr for the figures.
            note("")


class RenderedView:
    """For a terminal: the thinking dimmed, and then the answer as Markdown."""

    def __init__(self, splitter: ThoughtSplitter) -> None:
        from leadout.cli.output.markdown import MarkdownView  # slow to import

        self._splitter, self._answer = splitter, MarkdownView(Console(highlight=False))
        self._in_thought = False

    def add(self, chunk: Chunk) -> None:
        self._show(*self._splitter.add(chunk.text))

    def close(self) -> None:
        self._show(*self._splitter.add("", last=True))
        if self._in_thought:
            write("\n")
        self._answer.close()

    def _show(self, thought: str, answer: str) -> None:
        if thought:
            write(thought, "dim")
            self._in_thought = True
        if answer and self._in_thought:
            write("\n\n")
            self._in_thought = False
        self._answer.add(answer)

"""Groups an answer's parts into the blocks that all three protocols stream: thought, text, call."""

import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from leadout.server.events import Part

Step = Literal["start", "delta", "stop"]


@dataclass
class Block:
    kind: Literal["thought", "text", "call"]
    index: int  # among the answer's blocks
    name: str = ""  # of a call's tool
    key: str = field(default_factory=lambda: secrets.token_hex(12))  # for a call's id
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    is_last: bool = False  # known once it stops

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Blocks:
    """Groups one answer's parts into blocks of thought, text and tool calls."""

    def __init__(self) -> None:
        self._open: Block | None = None

    def steps(self, parts: Sequence[Part], last: bool) -> Iterator[tuple[Step, Block]]:
        """The starts, deltas and stops that these parts cause. A delta is its block's last
        piece."""
        for part in parts:
            block = self._open
            if block is None or part.kind == "call" or part.kind not in (block.kind, "arguments"):
                if block:
                    yield "stop", block
                kind = "call" if part.kind == "arguments" else part.kind
                name = part.text if part.kind == "call" else ""
                self._open = block = Block(kind, block.index + 1 if block else 0, name)
                yield "start", block
            if part.kind != "call":
                block.pieces.append(part.text)
                yield "delta", block
        if last and self._open:
            self._open.is_last = True
            yield "stop", self._open

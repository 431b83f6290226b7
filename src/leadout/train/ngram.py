"""Counts a text's n-grams into a table that `draft=` takes."""

import os
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from leadout.atomic import check_writable
from leadout.checkpoints import open_checkpoint
from leadout.errors import LeadoutError
from leadout.files import read_text
from leadout.files.text_files import display_name
from leadout.speculation.drafters.ngram import MAX_ORDER, TOKEN_BITS, Level, save_table

MAX_TEXT_BYTES = 50_000_000
PIECE_CHARS = 2**16  # tokenizing takes a hundred bytes or more per character


@dataclass(frozen=True)
class NgramSummary:
    tokens: int  # read from the text
    contexts: int  # of every length, the empty one included
    bytes: int  # of the table


def train_ngram(
    model: str | os.PathLike[str], text_file: Path, out: Path, order: int = 2
) -> NgramSummary:
    """Count runs of up to `order` tokens, as `model`'s tokenizer splits the text."""
    if type(order) is not int or not 1 <= order <= MAX_ORDER:
        raise LeadoutError(f"order must be a whole number from 1 to {MAX_ORDER}, not {order!r}")
    text_file, out = Path(text_file), Path(out)
    check_writable(out)
    if out.is_file() and text_file.is_file() and out.samefile(text_file):
        raise LeadoutError(f"the table would overwrite {display_name(out)}; choose another path")
    text = read_text(text_file, limit=MAX_TEXT_BYTES)
    tokenizer = open_checkpoint(model).tokenizer()
    tokens = array("q")
    try:
        for piece in text_pieces(text):
            tokens.extend(tokenizer.encode(piece, special_tokens=False))
        if not tokens or text.isspace():
            raise LeadoutError(f"{display_name(text_file)} holds no text; give a file with some")
        levels = list(_count(np.frombuffer(tokens, np.int64), order))
        contexts = sum(len(np.unique(level.keys >> TOKEN_BITS)) for level in levels)
    except MemoryError:
        raise LeadoutError("out of memory; use a shorter text or a lower order") from None
    return NgramSummary(len(tokens), contexts, save_table(out, levels, tokenizer))


def text_pieces(text: str) -> Iterator[str]:
    """Split a long text before spaces, where tokenizers split too."""
    start = 0
    while start < len(text):
        end = start + PIECE_CHARS
        if end < len(text) and (space := text.rfind(" ", start + 1, end)) > 0:
            end = space
        yield text[start:end]
        start = end


def _count(tokens: NDArray[np.int64], order: int) -> Iterator[Level]:
    prefixes = np.zeros(len(tokens), np.int64)  # for the n-gram that starts at each position
    for length in range(order):
        last = tokens[length:]
        keys, prefixes, counts = np.unique(
            prefixes[: len(last)] << TOKEN_BITS | last, return_inverse=True, return_counts=True
        )
        yield Level(keys, counts.astype(np.uint32))

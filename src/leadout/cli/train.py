"""`leadout train`."""

from pathlib import Path

from leadout.cli.options import DEFAULT_MODEL, ModelFlag, PathOrDash
from leadout.cli.terminal import note
from leadout.machine import format_bytes
from leadout.train.ngram import train_ngram


def ngram(*, text: PathOrDash, out: Path, order: int = 2, model: ModelFlag = DEFAULT_MODEL) -> None:
    """Count the n-grams of a text into a table that --draft takes.

    Parameters
    ----------
    text
        Text like the answers that you expect; - is standard input.
    out
        Where to save the table.
    order
        1 counts single tokens, 2 pairs, and so on.
    """
    summary = train_ngram(model, text, out, order)
    note(
        f"{summary.tokens:,} tokens, {summary.contexts:,} contexts, {format_bytes(summary.bytes)}; "
        f"use it with --draft {out}"
    )

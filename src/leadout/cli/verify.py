"""`leadout verify`."""

from typing import Annotated

from cyclopts import Parameter

from leadout.cli.flags.options import DEFAULT_LOADING, MODEL_GROUP, LoadFlags, PathOrDash
from leadout.cli.output.terminal import note, write
from leadout.errors import LeadoutError
from leadout.receipts.verify import verify_each


def verify(
    file: PathOrDash,
    *,
    model: Annotated[str, Parameter(group=MODEL_GROUP)],
    loading: LoadFlags = DEFAULT_LOADING,
) -> None:
    """Check that a model writes the answers in a file. The status is 0 only if it writes them all.

    Parameters
    ----------
    file
        Results of run, chat or batch with --receipt, or a reply of the server; - is standard input.
    model
        The model to check them against. Its formats are taken from the receipts.
    """
    answers = failures = 0
    for outcome in verify_each(file, model, loading):
        write(f"{outcome}\n", "" if outcome else "red")
        answers, failures = answers + 1, failures + (not outcome)
    if failures:
        raise LeadoutError(f"{failures:,} of {answers:,} answers failed verification")
    note(f"{answers:,} of {answers:,} answers verified")

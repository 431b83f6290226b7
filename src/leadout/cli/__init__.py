"""The `leadout` command. It imports nothing slow until Ctrl-C is taken care of."""

import sys
from collections.abc import Sequence

from leadout.cli.interrupts import leaving_on_interrupt


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return the exit status."""
    with leaving_on_interrupt():
        from leadout.cli.dispatch import dispatch
    return dispatch(sys.argv[1:] if arguments is None else arguments)

"""Exits at once on Ctrl-C during start-up, when there is no work to lose."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn


@contextmanager
def leaving_on_interrupt() -> Iterator[None]:
    """Wrap imports in this, as they may swallow a KeyboardInterrupt or raise an ImportError."""
    ours = False
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        with suppress(ValueError):  # only the main thread has signals
            signal.signal(signal.SIGINT, _leave)
            ours = True
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)


def _leave(*_: object) -> NoReturn:
    with suppress(OSError):
        os.write(2, b"leadout: interrupted\n")
    os._exit(128 + signal.SIGINT)

"""Shows on a terminal how far a long load has come."""

import sys
import time

QUIET_SECONDS = 2  # a shorter load shows nothing


class LoadProgress:
    """One line on stderr. The cursor stays at its start, so that any message overwrites it."""

    def __init__(self, total_bytes: int) -> None:
        self._total, self._done, self._line = max(total_bytes, 1), 0, ""
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._start = time.monotonic()

    def advance(self, count: int) -> None:
        self._done += count
        if self._is_terminal and time.monotonic() - self._start >= QUIET_SECONDS:
            self._show(f"loading: {min(100 * self._done // self._total, 100)}%")

    def clear(self) -> None:
        self._show(" " * len(self._line))

    def _show(self, line: str) -> None:
        if line != self._line:
            self._line = line
            print(line, end="\r", file=sys.stderr, flush=True)

"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import time
from typing import TYPE_CHECKING

from leadout.cli.terminal import console, note

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_INTERVAL_SECONDS = 10


class Bar:
    """Appears at the first update, and leaves nothing behind."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._display: Progress | None = None
        self._logged = time.monotonic()

    def update(self, done: int, total: int) -> None:
        if console.is_interactive:
            self._display = self._display or self._new_display()
            self._display.update(self._display.task_ids[0], completed=done, total=total)
            self._display.start()
        elif time.monotonic() - self._logged >= LOG_INTERVAL_SECONDS:
            self._logged = time.monotonic()
            note(f"{self._label}: {done:,} of {total:,}")

    def hide(self) -> None:
        """Clear the line for other output, until the next update."""
        if self._display is not None:
            self._display.stop()

    def _new_display(self) -> "Progress":
        from rich import progress

        display = progress.Progress(
            self._label,
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,  # its thread takes a core from the kernels
        )
        display.add_task(self._label)
        return display

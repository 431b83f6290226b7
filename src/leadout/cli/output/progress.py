"""Progress on stderr: a bar on a terminal, and a line now and then in a log."""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from leadout.cli.output.terminal import console, note

if TYPE_CHECKING:
    from rich.progress import Progress

LOG_INTERVAL_SECONDS = 10


class Bar:
    """A progress bar that appears at the first update, and is erased at the end."""

    def __init__(
        self, label: str, unit: str = "", clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._label, self._unit, self._clock = label, unit, clock
        self._display: Progress | None = None
        self._logged = clock()
        self._samples: deque[tuple[float, int]] = deque()  # the time, and how much was done

    def update(self, done: int, total: int) -> None:
        status = f"{done:,} of {total:,} {self._unit}".rstrip() + self._time_left(done, total)
        if console.is_interactive:
            self._display = self._display or self._new_display()
            task = self._display.task_ids[0]
            self._display.update(task, completed=done, total=total, status=status)
            self._display.start()
        elif self._clock() - self._logged >= LOG_INTERVAL_SECONDS:
            self._logged = self._clock()
            note(f"{self._label}: {status}")

    def hide(self) -> None:
        """Clear the line for other output, until the next update."""
        if self._display is not None:
            self._display.stop()

    def _time_left(self, done: int, total: int) -> str:
        """Estimated from the later half of the work so far, since a prefill slows as it goes."""
        self._samples.append((now := self._clock(), done))
        while len(self._samples) > 2 and self._samples[1][1] <= done / 2:
            self._samples.popleft()
        then, before = self._samples[0]
        if done <= before:
            return ""
        minutes, seconds = divmod(math.ceil((total - done) * (now - then) / (done - before)), 60)
        return f", {minutes} min {seconds} s left" if minutes else f", {seconds} s left"

    def _new_display(self) -> "Progress":
        from rich import progress

        display = progress.Progress(
            self._label,
            progress.BarColumn(bar_width=24),
            "{task.fields[status]}",
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,  # its thread takes a core from the kernels
        )
        display.add_task(self._label, status="")
        return display

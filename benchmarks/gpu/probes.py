"""What the benchmarks read from the driver itself."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

from cuda.bindings import driver as cu

from leadout.kernels.cuda.driver import Driver, _call

COPIES = 20


def copy_bandwidth(driver: Driver, size: int) -> float:
    """Bytes read and written in a second, by copies within the GPU's memory."""
    with driver:
        source, target = driver.allocate(size), driver.allocate(size)
        driver.clear(source.handle, size)
        driver.wait()
        start = time.perf_counter()
        for _ in range(COPIES):
            driver.copy(target.handle, source.handle, size)
        driver.wait()
        return 2 * size * COPIES / (time.perf_counter() - start)


@dataclass
class Activity:
    waits: int = 0  # of the host for the GPU
    kernel_seconds: float = 0


@contextmanager
def watching(driver: Driver) -> Iterator[Activity]:
    """Puts a pair of events around each graph and each run of launches. They slow the host a
    little, so time the whole in another run. The figures are ready when the block ends."""
    activity, events, recording = Activity(), [], False

    def mark() -> None:
        if not recording:  # the launches of a graph that is being recorded do not run
            events.append(_call(cu.cuEventCreate(0)))
            _call(cu.cuEventRecord(events[-1], driver._stream))

    def timed(method: Callable[..., None], work: Any, **options: Any) -> None:
        mark()
        method(work, **options)
        mark()

    def unwatched(method: Callable[[Any], Any], launches: Any) -> Any:
        nonlocal recording
        recording = True
        try:
            return method(launches)
        finally:
            recording = False

    def counted(method: Callable[[], None]) -> None:
        activity.waits += 1
        method()

    wrappers = {"launch": timed, "replay": timed, "record": unwatched, "wait": counted}
    with ExitStack() as patches:
        for name, wrapper in wrappers.items():
            patches.enter_context(
                patch.object(driver, name, partial(wrapper, getattr(driver, name)))
            )
        yield activity
    with driver:
        driver.wait()
        for start, end in zip(events[::2], events[1::2], strict=True):
            activity.kernel_seconds += _call(cu.cuEventElapsedTime(start, end)) / 1000
        for event in events:
            _call(cu.cuEventDestroy(event))

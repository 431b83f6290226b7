"""The threads that read and write the prefix store, so that the engine never waits for a disk."""

import logging
import threading
import time
from collections import abc, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from leadout.cache.paged import PagedCache
from leadout.cache.stored_files import Arrays, StoredFiles
from leadout.cache.stored_prefixes import Found, StoredPrefixes
from leadout.cache.tokens import Ids, Tokens

# A sequence waits this long for its prefix, and a little longer for each file that arrives. After
# that it starts to prefill, and takes the prefix only if it comes in time to help.
PATIENCE_SECONDS, SECONDS_PER_FILE = 0.5, 0.02
STALL_SECONDS = 10.0  # `flush` gives up on a disk that takes this long over one file

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class Lookup:
    """The search for one model's prefix."""

    stored: StoredPrefixes
    drafter: int | None  # None for the target
    text: Tokens
    ids: Ids  # a copy of the text, for the reader's thread
    least: int


class Reader:
    """Reads one sequence's prefixes on a thread of its own."""

    def __init__(self, lookups: list[Lookup], salt: str | None) -> None:
        self.lookups, self.salt = lookups, salt
        self.found: list[Found] = []  # for each lookup
        self.done, self.cancelled = threading.Event(), False
        self._due = time.monotonic() + PATIENCE_SECONDS
        threading.Thread(target=self._run, name="prefix-reader", daemon=True).start()

    @property
    def overdue(self) -> bool:
        return not self.done.is_set() and time.monotonic() > self._due

    def cancel(self) -> None:
        """Stop reading, and free what was read."""
        self.cancelled, self.found = True, []

    def _run(self) -> None:
        found = self.found
        try:
            with suppress(MemoryError):
                for each in self.lookups:
                    found.append(each.stored.read(each.ids, self.salt, each.least, self._go_on))
        finally:
            self.done.set()

    def _go_on(self) -> bool:
        self._due += SECONDS_PER_FILE
        return not self.cancelled


@dataclass(frozen=True)
class Write:
    """One model's cache, forked so that the engine may go on with the original."""

    stored: StoredPrefixes
    ids: Ids
    salt: str | None
    cache: PagedCache
    snapshots: abc.Collection[int]
    nbytes: int


class Writer:
    """Writes caches in the order that they come, on a thread that runs while there are any."""

    def __init__(self, files: StoredFiles, queue_bytes: int) -> None:
        self._files, self._queue_bytes = files, queue_bytes
        self._queue: deque[Write] = deque()
        self._lock, self._idle = threading.Lock(), threading.Event()
        self._discarding = self._failing = False
        self._progress = 0  # rises with every file
        self._start(files.trim)

    def add(self, write: Write) -> None:
        """If the disk has fallen far behind, the oldest caches in the queue are never written."""
        with self._lock:
            while sum(queued.nbytes for queued in self._queue) > self._queue_bytes:
                self._queue.popleft()
            self._queue.append(write)
            if self._idle.is_set():
                self._start(self._write_next)

    def discard(self) -> bool:
        with self._lock:
            if self._idle.is_set():
                return False
            had_queue, self._discarding = bool(self._queue), True
            self._queue.clear()
        return self._idle.wait(PATIENCE_SECONDS) or had_queue

    def flush(self) -> None:
        progress = self._progress
        while not self._idle.wait(STALL_SECONDS):
            if progress == (progress := self._progress):
                log.warning("prefix store: the disk does not respond, so some prefixes are lost")
                return

    def _start(self, job: Callable[[], None]) -> None:
        self._idle.clear()
        threading.Thread(target=self._run, args=[job], name="prefix-writer", daemon=True).start()

    def _run(self, job: Callable[[], None]) -> None:
        while True:
            try:
                job()
                self._failing = False
            except Exception as error:
                if not self._failing:
                    log.warning("prefix store: new prefixes are not kept: %s", error)
                self._failing = True
            with self._lock:
                job, self._discarding = self._write_next, False
                if not self._queue:
                    self._idle.set()
                    return

    def _write_next(self) -> None:
        with self._lock:
            write = self._queue.popleft() if self._queue else None
        if write:
            entries = write.stored.entries(write.ids, write.salt, write.cache, write.snapshots)
            self._files.keep([(key, partial(self._fetch, fetch)) for key, fetch in entries])

    def _fetch(self, fetch: Callable[[], Arrays | None]) -> Arrays | None:
        self._progress += 1
        return None if self._discarding else fetch()

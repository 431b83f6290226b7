"""Keeps finished sequences' caches on disk, so that a prefix outlives the process.

The store only saves time, so it must never cost any. Other threads do all its reading and writing,
and the engine goes on without them if the disk is slow, full or stuck.
"""

import logging
import threading
import time
from collections import abc, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import cast

from leadout.cache.cached_tokens import CachedTokens
from leadout.cache.paged import PagedCache
from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.snapshots import Boundaries
from leadout.cache.stored_files import Arrays, StoredFiles
from leadout.cache.stored_prefixes import Found, Storable, StoredPrefixes
from leadout.cache.tokens import Ids, Tokens
from leadout.engine.inputs import Target
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError
from leadout.kernels import PAGE_SLOTS
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import DeclaredDrafter

# Reading a token is about this many times as fast as prefilling it. A stored prefix is read whole,
# so it must be longer by that share than what the memory has.
READ_SPEEDUP = 64
# A sequence waits this long for its prefix, and a little longer for each file that arrives. After
# that it starts to prefill, and takes the prefix only if it comes in time to help.
PATIENCE_SECONDS, SECONDS_PER_FILE = 0.5, 0.02
POLL_SECONDS = 0.005  # long enough to find that nothing is stored, and too short for others to feel
STALL_SECONDS = 10.0  # `flush` gives up on a disk that takes this long over one file

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class _Lookup:
    """The search for one model's prefix."""

    stored: StoredPrefixes
    drafter: int | None  # None for the target
    text: Tokens
    ids: Ids  # a copy of the text, for the reader's thread
    least: int


class _Reader:
    """Reads one sequence's prefixes on a thread of its own."""

    def __init__(self, lookups: list[_Lookup], salt: str | None) -> None:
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
class _Write:
    """One model's cache, forked so that the engine may go on with the original."""

    stored: StoredPrefixes
    ids: Ids
    salt: str | None
    cache: PagedCache
    snapshots: abc.Collection[int]
    nbytes: int


class _Writer:
    """Writes caches in the order that they come, on a thread that runs while there are any."""

    def __init__(self, files: StoredFiles, queue_bytes: int) -> None:
        self._files, self._queue_bytes = files, queue_bytes
        self._queue: deque[_Write] = deque()
        self._lock, self._idle = threading.Lock(), threading.Event()
        self._discarding = self._failing = False
        self._progress = 0  # rises with every file
        self._start(files.trim)

    def add(self, write: _Write) -> None:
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


@dataclass
class _Client:
    """What the store knows of a running sequence."""

    reader: _Reader | None = None
    shared: int = 0
    drafts_kept: bool = False

    def stop_reading(self) -> None:
        if self.reader:
            self.reader.cancel()
        self.reader = None


class PrefixStore:
    """It keeps the target's cache and a draft model's. A head has one small layer, and is prefilled
    from the target's stored hidden states once the first token is out."""

    def __init__(
        self,
        files: StoredFiles,
        target: Target,
        drafters: abc.Sequence[DeclaredDrafter],
        queue_bytes: int,
    ) -> None:
        """`queue_bytes` limits the memory of the caches that wait to be written."""
        if not isinstance(target.model, Storable) or target.rules.decoder_start is not None:
            raise LeadoutError(
                "--prefix-store needs a model without an encoder, on the native backend; "
                "leave it out"
            )
        self._end_tokens = target.rules.end
        self._target = StoredPrefixes(target.model, files)
        self._drafts = {
            index: (drafter, StoredPrefixes(drafter.model, files))
            for index, drafter in enumerate(drafters)
            if isinstance(drafter, ModelDrafter) and isinstance(drafter.model, Storable)
        }
        self._clients: dict[Sequence, _Client] = {}
        self._readers: list[_Reader] = []  # also those whose sequences no longer need them
        self._writer = _Writer(files, queue_bytes)

    def supply(self, sequence: Sequence) -> bool:
        """Replace each of the sequence's caches that the disk has more for. False means that the
        sequence should wait for the disk. Call it again before each chunk of the prefill."""
        if not (client := self._clients.get(sequence)):
            lookups = self._lookups(sequence)
            self._readers = [reader for reader in self._readers if not reader.done.is_set()]
            if any(reader.overdue for reader in self._readers):
                lookups = []  # the disk has not even kept up with earlier requests
            elif any(_overlap(reader, lookups, sequence.caches.salt) for reader in self._readers):
                return False  # it can soon fork the cache that is being read
            client = self._clients[sequence] = _Client()
            if lookups:
                client.reader = _Reader(lookups, sequence.caches.salt)
                self._readers.append(client.reader)
                client.reader.done.wait(POLL_SECONDS)
        if reader := client.reader:
            if not reader.done.is_set():
                return reader.overdue
            for lookup, found in zip(reader.lookups, reader.found, strict=False):
                self._install(sequence, client, lookup, found)
            client.stop_reading()
        return True

    def shared_length(self, sequence: Sequence) -> int:
        """How far the prompt agrees with a stored text, even if the model cannot resume there.
        0 if the disk has little more of it than the memory had."""
        return self._clients[sequence].shared

    def wait(self) -> None:
        """Wait a moment for the prefixes that are being read."""
        if reader := next((each for each in self._readers if not each.done.is_set()), None):
            reader.done.wait(POLL_SECONDS)

    def cancel(self, sequence: Sequence) -> None:
        """The sequence has ended, or has lost its caches."""
        if client := self._clients.pop(sequence, None):
            client.stop_reading()

    def keep(self, caches: SequenceCaches, snapshots: abc.Collection[int]) -> None:
        """Queue a finished sequence's caches, with those of the snapshots that the target has."""
        assert caches.target is not None
        self._queue(self._target, caches.target, caches.salt, snapshots)
        for index, (drafter, stored) in self._drafts.items():
            if state := caches.drafter_states.get(index):
                cached = drafter.cache(state, ())
                self._queue(stored, cached, caches.salt, cached.snapshots)

    def follow(self, sequence: Sequence) -> None:
        """Call this now and then while the sequence decodes, before its drafters see new tokens."""
        if not (client := self._clients.get(sequence)):
            return
        client.stop_reading()  # the prefill was faster than the disk
        # A draft model reads only an excerpt of a long text, which moves on as the answer grows.
        # The same prompt will seek the first excerpt, so that is queued before it is overwritten.
        caches = sequence.caches
        for index, (drafter, stored) in () if client.drafts_kept else self._drafts.items():
            if sequence.speculates and (state := caches.drafter_states.get(index)):
                cached = drafter.cache(state, ())
                if cached.shared_length(sequence.drafter_text(index)) < len(cached.contents[0]):
                    self._queue(stored, cached, caches.salt, cached.snapshots)
                    client.drafts_kept = True

    def discard(self) -> bool:
        """Free the memory of the caches that wait to be written. False if that frees none."""
        return self._writer.discard()

    def flush(self) -> None:
        """Wait until all that was kept is on disk, or the disk stops responding."""
        self._writer.flush()

    def _lookups(self, sequence: Sequence) -> list[_Lookup]:
        wanted: list[tuple[StoredPrefixes, int | None, Tokens]] = []
        wanted.append((self._target, None, sequence.tokens))
        for index, (drafter, stored) in self._drafts.items() if sequence.speculates else ():
            if len(text := sequence.drafter_text(index)) <= drafter.model.context_length:
                wanted.append((stored, index, text))
                if stored.needs_snapshots:
                    ends = Boundaries.of(text, self._end_tokens)
                    pages = {ends.first_message // PAGE_SLOTS, ends.last_message // PAGE_SLOTS}
                    lengths = [page * PAGE_SLOTS for page in sorted(pages) if page]
                    self._cache(sequence, index).snapshots = lengths
        lookups = []
        for stored, model, text in wanted:
            held = len(text) - 1 - self._cache(sequence, model).missing(text)
            if (least := held + max(held // READ_SPEEDUP, PAGE_SLOTS)) < len(text):
                lookups.append(_Lookup(stored, model, text, text.array()[:-1].copy(), least))
        return lookups

    def _install(self, sequence: Sequence, client: _Client, lookup: _Lookup, found: Found) -> None:
        cached, text = self._cache(sequence, lookup.drafter), lookup.text
        length, is_target = found.length, lookup.drafter is None
        client.shared = found.shared if is_target else client.shared
        if length > len(text) - 1 - cached.missing(text):
            lookup.stored.install(found, cached, text)
            if is_target and not sequence.output.started:
                sequence.output.stats.cached_tokens = length

    def _cache(self, sequence: Sequence, drafter: int | None) -> CachedTokens:
        if drafter is None:
            return cast(CachedTokens, sequence.caches.target)
        return self._drafts[drafter][0].cache(sequence.caches.drafter_state(drafter), ())

    def _queue(
        self,
        stored: StoredPrefixes,
        cached: CachedTokens,
        salt: str | None,
        snapshots: abc.Collection[int],
    ) -> None:
        text, cache = cached.contents
        if len(text) >= PAGE_SLOTS:
            with suppress(MemoryError):  # a fork copies the recurrent and the hidden states
                fork = cast(PagedCache, cache).fork()
                nbytes = stored.cache_bytes(len(text)) + fork.snapshot_bytes(cached.snapshots)
                self._writer.add(_Write(stored, text.array().copy(), salt, fork, snapshots, nbytes))


def _overlap(reader: _Reader, lookups: list[_Lookup], salt: str | None) -> bool:
    """Whether the reader may be reading what the target's lookup would find."""
    if reader.cancelled or reader.salt != salt or not lookups:
        return False
    theirs, ours = reader.lookups[0], lookups[0]
    is_target = theirs.drafter is None and ours.drafter is None
    return is_target and theirs.text.shared_length(ours.text) >= ours.least

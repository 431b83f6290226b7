"""Keeps finished sequences' caches on disk, so that a prefix outlives the process.

The store only saves time, so it must never cost any. Other threads do all its reading and writing,
and the engine goes on without them if the disk is slow, full or stuck.
"""

from collections import abc
from contextlib import suppress
from dataclasses import dataclass
from typing import cast

from leadout.cache.cached_tokens import CachedTokens
from leadout.cache.paged import PagedCache
from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.snapshots import Boundaries
from leadout.cache.stored_files import StoredFiles
from leadout.cache.stored_prefixes import Found, Storable, StoredPrefixes
from leadout.cache.stored_threads import Lookup, Reader, Write, Writer
from leadout.cache.tokens import Tokens
from leadout.engine.inputs import Target
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError
from leadout.kernels import PAGE_SLOTS
from leadout.model import abilities
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import DeclaredDrafter

# Reading a token is about this many times as fast as prefilling it. A stored prefix is read whole,
# so it must be longer by that share than what the memory has.
READ_SPEEDUP = 64
POLL_SECONDS = 0.005  # long enough to find that nothing is stored, and too short for others to feel


@dataclass
class _Client:
    """What the store knows of a running sequence."""

    reader: Reader | None = None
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
        if not abilities(target.model).native or target.rules.decoder_start is not None:
            raise LeadoutError(
                "--prefix-store needs a model without an encoder, on the native backend; "
                "leave it out"
            )
        self._end_tokens = target.rules.end
        self._target = StoredPrefixes(cast(Storable, target.model), files)
        self._drafts = {
            index: (drafter, StoredPrefixes(cast(Storable, drafter.model), files))
            for index, drafter in enumerate(drafters)
            if isinstance(drafter, ModelDrafter) and abilities(drafter.model).native
        }
        self._clients: dict[Sequence, _Client] = {}
        self._readers: list[Reader] = []  # also those whose sequences no longer need them
        self._writer = Writer(files, queue_bytes)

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
                client.reader = Reader(lookups, sequence.caches.salt)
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
        """Queue a draft model's cache before it is overwritten. Call this periodically while the
        sequence decodes, before its drafters see new tokens."""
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

    def _lookups(self, sequence: Sequence) -> list[Lookup]:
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
                lookups.append(Lookup(stored, model, text, text.array()[:-1].copy(), least))
        return lookups

    def _install(self, sequence: Sequence, client: _Client, lookup: Lookup, found: Found) -> None:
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
                self._writer.add(Write(stored, text.array().copy(), salt, fork, snapshots, nbytes))


def _overlap(reader: Reader, lookups: list[Lookup], salt: str | None) -> bool:
    """Whether the reader may be reading what the target's lookup would find."""
    if reader.cancelled or reader.salt != salt or not lookups:
        return False
    theirs, ours = reader.lookups[0], lookups[0]
    is_target = theirs.drafter is None and ours.drafter is None
    return is_target and theirs.text.shared_length(ours.text) >= ours.least

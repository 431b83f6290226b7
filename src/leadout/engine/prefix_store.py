"""Keeps finished sequences' caches on disk, so that a prefix outlives the process."""

import logging
import threading
from collections import abc
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from leadout.cache.cached_tokens import CachedTokens
from leadout.cache.stored_files import StoredFiles
from leadout.cache.stored_prefixes import Entry, Storable, StoredPrefixes
from leadout.cache.tokens import Tokens
from leadout.engine.inputs import Target
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError
from leadout.kernels import PAGE_SLOTS
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import DeclaredDrafter

# Reading a token is about this many times as fast as prefilling it. A stored prefix is read whole,
# so it must be longer by that share than what the memory has.
READ_SPEEDUP = 64
MAX_PENDING = 4  # caches that wait in memory to be written, before the engine waits for the disk

log = logging.getLogger("leadout")


class PrefixStore:
    """It keeps the target's cache and a draft model's. A head has one small layer, and is prefilled
    from the target's stored hidden states once the first token is out."""

    def __init__(
        self, folder: Path, limit: int, target: Target, drafters: abc.Sequence[DeclaredDrafter]
    ) -> None:
        """`limit` is in bytes."""
        if not isinstance(target.model, Storable) or target.rules.decoder_start is not None:
            raise LeadoutError(
                "--prefix-store needs a model without an encoder, on the native backend; "
                "leave it out"
            )
        self._files = StoredFiles(folder, limit)
        self._target = StoredPrefixes(target.model, self._files)
        self._drafts = {
            index: (drafter, StoredPrefixes(drafter.model, self._files))
            for index, drafter in enumerate(drafters)
            if isinstance(drafter, ModelDrafter) and isinstance(drafter.model, Storable)
        }
        self._writer = ThreadPoolExecutor(1, "prefix-store")
        self._places = threading.Semaphore(MAX_PENDING)
        self._failing = False

    def supply(self, sequence: Sequence) -> None:
        """Replace each of the sequence's caches that the disk has more for."""
        caches, text = sequence.caches, sequence.tokens
        assert caches.target is not None
        # Where two prompts part, a third is likely to.
        if shared := self._target.shared_length(text.prefix(len(text) - 1), caches.salt):
            caches.snapshots = sorted({*caches.snapshots, shared})
        if _load(self._target, caches.target, text, caches.salt) and not sequence.output.started:
            sequence.output.stats.cached_tokens = len(text) - 1 - caches.target.missing(text)
        for index, (drafter, stored) in self._drafts.items():
            if sequence.speculates and len(text) <= drafter.model.context_length:
                cache = drafter.cache(caches.drafter_state(index), ())
                cache.snapshots = caches.snapshots
                _load(stored, cache, text, caches.salt)

    def keep(self, sequence: Sequence) -> None:
        """Another thread writes the files, while the engine goes on."""
        caches, entries = sequence.caches, list[Entry]()
        assert caches.target is not None
        with suppress(MemoryError):  # recurrent and hidden states are copied for that thread
            entries += self._target.entries(caches.target, caches.salt)
            for index, (drafter, stored) in self._drafts.items():
                if state := caches.drafter_states.get(index):
                    entries += stored.entries(drafter.cache(state, ()), caches.salt)
        if entries:
            self._places.acquire()
            self._writer.submit(self._write, entries)

    def flush(self) -> None:
        """Wait until all that was kept is on disk."""
        self._writer.submit(lambda: None).result()

    def _write(self, entries: list[Entry]) -> None:
        """The store only saves time, so a full disk fails no request."""
        try:
            self._files.keep(entries)
            self._failing = False
        except (OSError, LeadoutError) as error:
            if not self._failing:
                log.warning("prefix store: new prefixes are not kept: %s", error)
            self._failing = True
        finally:
            self._places.release()


def _load(stored: StoredPrefixes, cache: CachedTokens, text: Tokens, salt: str | None) -> bool:
    held = len(text) - 1 - cache.missing(text)
    least = held + max(held // READ_SPEEDUP, PAGE_SLOTS)
    return stored.load(cache, text.prefix(len(text) - 1), salt, least)

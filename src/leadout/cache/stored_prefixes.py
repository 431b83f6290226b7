"""One model's prefixes, as files of the prefix store.

A page of 32 tokens is one file, whose key is a hash of the model, the salt and all the tokens up to
the page's end. So texts share the files of their common prefix, and a conversation's next turn
writes only its new pages. Sliding windows and recurrent states are not kept by the page: they go
into one more file at each snapshot, and such a model resumes only there.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Protocol

from leadout.cache.cached_tokens import CachedTokens
from leadout.cache.paged import PagedCache
from leadout.cache.stored_files import Entry, Payload, StoredFiles
from leadout.cache.tokens import Ids, Tokens
from leadout.checkpoints.digest import file_sha256
from leadout.kernels import PAGE_SLOTS

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class Origin:
    """All that the bits of a model's caches depend on, besides the tokens."""

    files: Sequence[Path]
    formats: str  # also the config, and the layers whose inputs are kept


class Storable(Protocol):
    """A model whose caches can go to disk."""

    tapped: list[int]
    width: int

    def origin(self) -> Origin: ...

    def cache_bytes(self, tokens: int) -> int: ...

    def new_cache(self, source: Sequence[int]) -> PagedCache: ...


@dataclass
class Found:
    """What the store has of a text."""

    shared: int = 0  # the tokens whose pages are stored, even if the model cannot resume there
    pages: list[Payload] = field(default_factory=list)  # up to where it can
    snapshot: Payload | None = None

    @property
    def length(self) -> int:
        return len(self.pages) * PAGE_SLOTS


class StoredPrefixes:
    """`install` is for the engine's thread. Any other may call `entries` and `read`."""

    def __init__(self, model: Storable, files: StoredFiles) -> None:
        self._model, self._files, origin = model, files, model.origin()
        self._identity = _hash(*sorted(map(file_sha256, origin.files)), origin.formats.encode())
        self.cache_bytes = model.cache_bytes
        self.needs_snapshots = bool(model.new_cache(()).snapshot_bytes([PAGE_SLOTS]))

    def entries(
        self, ids: Ids, salt: str | None, cache: PagedCache, snapshots: Collection[int]
    ) -> list[Entry]:
        """The files for a cache that holds `ids`. Only those that are missing will be fetched."""
        entries: list[Entry] = []
        for page, key in enumerate(self._page_keys(ids, salt)):
            entries.append((key, partial(cache.page, page)))
            if self.needs_snapshots and (length := (page + 1) * PAGE_SLOTS) in snapshots:
                entries.append((_snapshot_key(key), partial(cache.snapshot, length)))
        return entries

    def read(self, ids: Ids, salt: str | None, least: int, go_on: Callable[[], bool]) -> Found:
        """The longest stored prefix of `ids`, if that has `least` tokens or more. `go_on` is asked
        before each file is read."""
        keys, fewest = self._page_keys(ids, salt), -(-least // PAGE_SLOTS)
        # Earlier pages are evicted after later ones, so they need no probe.
        stored = next((n for n in range(fewest - 1, len(keys)) if keys[n] not in self._files), None)
        if len(keys := keys[:stored]) < fewest:
            return Found()
        ends = range(len(keys), fewest - 1, -1)
        resumable = (n for n in ends if self._resumes_after(keys[n - 1]))
        found = Found(len(keys) * PAGE_SLOTS)
        if not (end := next(resumable, 0)):
            return found
        # Every file is read even after a failure, so that all the damaged ones are replaced.
        pages = [self._files.read(key) for key in keys[:end] if go_on()]
        if len(pages) < end:
            return Found()
        lost = [number for number, page in enumerate(pages) if page is None]
        damaged, sound = len(lost), min(lost, default=end)
        while end >= fewest:
            if self.needs_snapshots and go_on():
                found.snapshot = self._files.read(_snapshot_key(keys[end - 1]))
                damaged += found.snapshot is None
            if end <= sound and (found.snapshot is not None or not self.needs_snapshots):
                found.pages = [page for page in pages[:end] if page is not None]
                break
            end = next(resumable, 0)
        if damaged:
            log.warning("prefix store: dropped %d damaged or missing files", damaged)
            found.shared = found.length
        return found

    def install(self, found: Found, cached: CachedTokens, text: Tokens) -> None:
        """Make `cached` hold what was found of `text`. This empties `found`, page by page, so that
        the memory is not needed twice."""
        length, cache = found.length, self._model.new_cache(())
        cache.allocate(length, len(self._model.tapped), self._model.width)
        while found.pages:
            cache.write_page(len(found.pages) - 1, found.pages.pop())
        if found.snapshot is not None:
            cache.write_snapshot(length, found.snapshot)
        cached.adopt(text.prefix(length), cache)

    def _resumes_after(self, page_key: bytes) -> bool:
        return not self.needs_snapshots or _snapshot_key(page_key) in self._files

    def _page_keys(self, ids: Ids, salt: str | None) -> list[bytes]:
        keys = [_hash(self._identity, json.dumps(salt).encode())]
        for end in range(PAGE_SLOTS, len(ids) + 1, PAGE_SLOTS):
            keys.append(_hash(keys[-1], ids[end - PAGE_SLOTS : end].tobytes()))
        return keys[1:]


def _snapshot_key(page_key: bytes) -> bytes:
    return _hash(page_key, b"snapshot")


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()

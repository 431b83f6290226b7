"""One model's prefixes, as files of the prefix store.

A page of 32 tokens is one file, whose key is a hash of the model, the salt and all the tokens up to
the page's end. So texts share the files of their common prefix, and a conversation's next turn
writes only its new pages. Sliding windows and recurrent states are not kept by the page: they go
into one more file at each snapshot, and such a model resumes only there.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, cast, runtime_checkable

import numpy as np

from leadout.cache.cached_tokens import CachedTokens
from leadout.cache.paged import PagedCache
from leadout.cache.stored_files import Arrays, StoredFiles
from leadout.cache.tokens import Tokens
from leadout.errors import LeadoutError
from leadout.kernels import PAGE_SLOTS

Entry = tuple[bytes, Arrays | None]

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class Origin:
    """All that the bits of a model's caches depend on, besides the tokens."""

    files: Sequence[Path]
    formats: str  # also the config, and the layers whose inputs are kept


@runtime_checkable
class Storable(Protocol):
    """A model whose caches can go to disk."""

    tapped: list[int]
    width: int

    def origin(self) -> Origin: ...

    def new_cache(self, source: Sequence[int]) -> PagedCache: ...


class StoredPrefixes:
    def __init__(self, model: Storable, files: StoredFiles) -> None:
        self._model, self._files, origin = model, files, model.origin()
        contents = sorted(_file_digest(path, files) for path in origin.files)
        self._identity = _hash(*contents, origin.formats.encode())
        self._needs_snapshot = model.new_cache(()).needs_snapshots

    def entries(self, cached: CachedTokens, salt: str | None) -> list[Entry]:
        """The files for a cache. Another thread may read their arrays while the cache goes on."""
        text, own = cached.contents
        cache, keys = cast(PagedCache, own).fork(), self._page_keys(text, salt)
        entries: list[Entry] = []
        for page, key in enumerate(keys):
            entries.append((key, cache.page(page)))
            if self._needs_snapshot and (length := (page + 1) * PAGE_SLOTS) in cached.snapshots:
                entries.append((_snapshot_key(key), cache.snapshot(length)))
        return entries

    def shared_length(self, text: Tokens, salt: str | None) -> int:
        """How far `text` agrees with a stored one, even if the model cannot resume there."""
        return len(self._stored_keys(text, salt)) * PAGE_SLOTS

    def load(self, cached: CachedTokens, text: Tokens, salt: str | None, least: int) -> bool:
        """Give `cached` the longest stored prefix of `text`, if that has `least` tokens or more."""
        keys = self._stored_keys(text, salt)
        while keys and len(keys) * PAGE_SLOTS >= least:
            if self._needs_snapshot and _snapshot_key(keys[-1]) not in self._files:
                keys.pop()
                continue
            length, cache = len(keys) * PAGE_SLOTS, self._model.new_cache(())
            cache.allocate(length, len(self._model.tapped), self._model.width)
            # Every file is read even after a failure, so that all the damaged ones are replaced.
            sound = [self._files.read(key, cache.page(page)) for page, key in enumerate(keys)]
            if self._needs_snapshot:
                sound.append(
                    self._files.read(_snapshot_key(keys[-1]), cache.snapshot(length) or ())
                )
            if all(sound):
                cached.adopt(text.prefix(length), cache)
                return True
            log.warning("prefix store: dropped %d damaged or missing files", sound.count(False))
            del keys[min(sound.index(False), len(keys) - 1) :]
        return False

    def _stored_keys(self, text: Tokens, salt: str | None) -> list[bytes]:
        keys = self._page_keys(text, salt)
        return keys[: next((n for n, key in enumerate(keys) if key not in self._files), None)]

    def _page_keys(self, text: Tokens, salt: str | None) -> list[bytes]:
        ids, keys = text.array(), [_hash(self._identity, json.dumps(salt).encode())]
        for end in range(PAGE_SLOTS, len(ids) + 1, PAGE_SLOTS):
            keys.append(_hash(keys[-1], ids[end - PAGE_SLOTS : end].tobytes()))
        return keys[1:]


def _snapshot_key(page_key: bytes) -> bytes:
    return _hash(page_key, b"snapshot")


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()


def _file_digest(path: Path, files: StoredFiles) -> bytes:
    """Hashing gigabytes takes seconds, so the result is stored until the file is next written."""
    digest = np.zeros(32, np.uint8)
    try:
        status = path.stat()
        state = (
            path.resolve(),
            status.st_ino,
            status.st_size,
            status.st_mtime_ns,
            status.st_ctime_ns,
        )
        key = _hash(ascii(state).encode())
        if not files.read(key, [digest]):
            log.info("prefix store: reading %s once, to identify it", path.name)
            with path.open("rb") as file:
                digest[:] = [*hashlib.file_digest(file, "sha256").digest()]
        files.keep([(key, [digest])])
    except OSError as error:
        raise LeadoutError(
            f"cannot use {error.filename or path} for the prefix store: {error.strerror}; "
            "leave out --prefix-store"
        ) from None
    return digest.tobytes()

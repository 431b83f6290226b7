"""The prefix store's folder: checksummed files, named by their keys, within a size limit.

The file system is the only index, and every write is atomic, so several servers can share a folder
without a lock. A file's modification time is its last use.
"""

import errno
import os
import struct
import time
import zlib
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leadout.atomic import atomic_write, remove_abandoned
from leadout.errors import LeadoutError

VERSION = 1  # raise it when a file's layout changes, or that of a page or a recurrent state
MAGIC = b"leadoutP"
HEADER = struct.Struct("<8sI32sI")  # magic, version, key, and the CRC-32 of the arrays that follow
DISK_BLOCK = 4096  # files count toward the limit in whole blocks
# The folder is listed again after this share of the limit has been written, to count other servers'
# files. So a file costs about 16 `stat` calls, however many the folder holds.
RESCAN_SHARE = 1 / 16

Arrays = Sequence[NDArray[Any]]
Payload = NDArray[np.uint8]  # a file's arrays, one after another
# A key, and a function that gives the file's arrays, or None if they are no longer held.
Entry = tuple[bytes, Callable[[], Arrays | None]]


class StoredFiles:
    """Any thread may read. Only one may call `keep` and `trim`."""

    def __init__(self, parent: Path, limit: int) -> None:
        """Only a folder of our own is made private and trimmed: `parent` may hold anything."""
        self.folder, self._limit = parent / f"prefixes-v{VERSION}", limit
        self._used = self._written = 0  # bytes in the folder, and those added since the last scan
        self._by_age: list[tuple[int, int, str]] = []  # time, bytes and path; the oldest last
        try:
            self._make_folder()
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                return  # every write tries again, and the first one warns
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise LeadoutError(
                f"cannot keep prefixes in {parent}: {cause}; choose another --prefix-store"
            ) from None

    def __contains__(self, key: bytes) -> bool:
        return os.access(self._path(key), os.R_OK)

    def read(self, key: bytes) -> Payload | None:
        """None if the file is missing or damaged. A damaged one is deleted."""
        path = self._path(key)
        with suppress(OSError):
            with path.open("rb") as file:
                header, status = file.read(HEADER.size), os.fstat(file.fileno())
                payload = np.empty(max(status.st_size - HEADER.size, 0), np.uint8)
                whole = file.readinto(payload.data) == payload.nbytes
            if whole and status.st_uid == os.getuid() and header == _header(key, [payload]):
                return payload
            path.unlink()
        return None

    def keep(self, entries: Sequence[Entry]) -> None:
        """Mark the entries as used, and write those that are missing, as far as the limit allows.
        An entry may depend on earlier ones, so later ones get older times and are evicted first."""
        self._make_folder()  # an operator may have deleted it
        now, missing, spared = time.time_ns(), [], set()
        for place, (key, fetch) in enumerate(entries):
            path, times = self._path(key), (now, now - 1000 * place)
            spared.add(str(path))
            try:
                os.utime(path, ns=times)
            except FileNotFoundError:
                missing.append((key, fetch, times))
        for key, fetch, times in missing:
            if (arrays := fetch()) is None:
                continue
            size = _on_disk(HEADER.size + sum(array.nbytes for array in arrays))
            if not self._make_room(size, spared):
                break
            self._write(key, arrays)
            self._used, self._written = self._used + size, self._written + size
            with suppress(FileNotFoundError):  # another server has evicted it already
                os.utime(self._path(key), ns=times)

    def trim(self) -> None:
        """Count what earlier runs left, and delete what is over the limit."""
        self._scan()
        self._evict(0, ())

    def _make_folder(self) -> None:
        self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.folder.mkdir(0o700, exist_ok=True)
        if self.folder.stat().st_uid != os.getuid():
            raise PermissionError(0, f"{self.folder.name} belongs to another user")
        self.folder.chmod(0o700)

    def _write(self, key: bytes, arrays: Arrays) -> None:
        path = self._path(key)
        path.parent.mkdir(0o700, exist_ok=True)
        # A file that a power cut has torn fails its checksum, so none is synced.
        with atomic_write(path, sync=False, private=True, tidy=False) as file:
            file.write(_header(key, arrays))
            file.writelines(array.data for array in arrays)

    def _make_room(self, wanted: int, spared: Collection[str]) -> bool:
        if self._written <= RESCAN_SHARE * self._limit and self._evict(wanted, spared):
            return True
        self._scan()
        return self._evict(wanted, spared)

    def _evict(self, wanted: int, spared: Collection[str]) -> bool:
        """Delete the least recently used files until `wanted` more bytes fit, if they can."""
        while self._used + wanted > self._limit:
            if not self._by_age or wanted > self._limit:
                return False
            used_at, size, path = self._by_age.pop()
            with suppress(FileNotFoundError):
                if path in spared or Path(path).stat().st_mtime_ns != used_at:
                    continue  # it has been used since the scan
                Path(path).unlink()
            self._used -= size
        return True

    def _scan(self) -> None:
        files = []
        for shard in self.folder.glob("??"):
            remove_abandoned(shard)
            for path in shard.glob("*.prefix"):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime_ns, _on_disk(status.st_size), str(path)))
        self._by_age = sorted(files, reverse=True)
        self._used, self._written = sum(size for _, size, _ in files), 0

    def _path(self, key: bytes) -> Path:
        # Some file systems are slow with very many files in one folder.
        return self.folder / key[:1].hex() / f"{key.hex()}.prefix"


def _header(key: bytes, arrays: Arrays) -> bytes:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return HEADER.pack(MAGIC, VERSION, key, checksum)


def _on_disk(size: int) -> int:
    return -(-size // DISK_BLOCK) * DISK_BLOCK

"""The prefix store's folder: checksummed files, named by their keys, within a size limit.

The file system is the only index, so several servers can share a folder. A file's modification
time is its last use.
"""

import os
import stat
import struct
import time
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from numpy.typing import NDArray

from leadout.atomic import atomic_write, check_writable, remove_abandoned
from leadout.errors import LeadoutError

VERSION = 1  # raise it when a file's layout changes, or that of a page or a recurrent state
MAGIC = b"leadoutP"
HEADER = struct.Struct("<8sI32sI")  # magic, version, key, and the CRC-32 of the arrays that follow
DISK_BLOCK = 4096  # files count toward the limit in whole blocks

Arrays = Sequence[NDArray[Any]]


class StoredFiles:
    def __init__(self, parent: Path, limit: int) -> None:
        """Only a folder of our own is made private and trimmed: `parent` may hold anything."""
        self.folder, self._limit = parent / f"prefixes-v{VERSION}", limit
        self._lock = FileLock(self.folder / "lock", mode=0o600)
        try:
            parent.mkdir(0o700, parents=True, exist_ok=True)
            self.folder.mkdir(0o700, exist_ok=True)
            if self.folder.stat().st_uid != os.getuid():
                raise PermissionError(0, f"{self.folder.name} belongs to another user")
            self.folder.chmod(0o700)
            check_writable(self.folder / "lock")
            with self._lock:
                for shard in self.folder.glob("??"):
                    remove_abandoned(shard)
                self._make_room(0, ())
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise LeadoutError(
                f"cannot keep prefixes in {parent}: {cause}; choose another --prefix-store"
            ) from None

    def __contains__(self, key: bytes) -> bool:
        return os.access(self._path(key), os.R_OK)

    def read(self, key: bytes, arrays: Arrays) -> bool:
        """Fill the arrays from a file. A damaged one is dropped."""
        path = self._path(key)
        with suppress(OSError):
            with path.open("rb") as file:
                header = file.read(HEADER.size)
                whole = all(file.readinto(array.data) == array.nbytes for array in arrays)
                if whole and not file.read(1) and header == _header(key, arrays):
                    return True
            path.unlink()
        return False

    def keep(self, entries: Sequence[tuple[bytes, Arrays | None]]) -> None:
        """Write those that are missing, as far as the limit allows, and mark them all as used. An
        entry may depend on earlier ones, so later ones are evicted first. One without arrays is
        only marked."""
        with self._lock:
            fitting, room, new = dict[Path, bytes | None](), self._limit, 0
            for key, arrays in entries:
                path, size = self._path(key), HEADER.size + sum(a.nbytes for a in arrays or ())
                if is_stored := key in self:
                    size = path.stat().st_size
                elif arrays is None:
                    continue
                if (room := room - _on_disk(size)) < 0:
                    break
                fitting[path] = None if is_stored else key
                new += 0 if is_stored else _on_disk(size)
            if new:
                self._make_room(new, fitting)
            now, contents = time.time_ns(), dict(entries)
            for place, (path, missing) in enumerate(fitting.items()):
                if missing:
                    self._write(missing, contents[missing] or ())
                os.utime(path, ns=(now, now - 1000 * place))

    def _write(self, key: bytes, arrays: Arrays) -> None:
        path = self._path(key)
        path.parent.mkdir(0o700, exist_ok=True)
        with atomic_write(path, sync=False) as file:  # a torn file fails its checksum
            os.fchmod(file.fileno(), stat.S_IRUSR | stat.S_IWUSR)
            file.write(_header(key, arrays))
            file.writelines(array.data for array in arrays)

    def _make_room(self, wanted: int, spared: Collection[Path]) -> None:
        files = {}
        for path in self.folder.glob("??/*.prefix"):
            with suppress(FileNotFoundError):  # a reader has just dropped it
                files[path] = path.stat()
        excess = wanted + sum(_on_disk(status.st_size) for status in files.values()) - self._limit
        for path in sorted(files, key=lambda path: files[path].st_mtime_ns):
            if excess > 0 and path not in spared:
                path.unlink(missing_ok=True)
                excess -= _on_disk(files[path].st_size)

    def _path(self, key: bytes) -> Path:
        # Subfolders keep each listing short, and every atomic write lists its folder.
        return self.folder / key[:1].hex() / f"{key.hex()}.prefix"


def _header(key: bytes, arrays: Arrays) -> bytes:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array.data, checksum)
    return HEADER.pack(MAGIC, VERSION, key, checksum)


def _on_disk(size: int) -> int:
    return -(-size // DISK_BLOCK) * DISK_BLOCK

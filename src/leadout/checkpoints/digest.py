"""A model's digest: a hash of the contents of its files, the same for any copy on any machine.

Receipts store it, so its definition never changes:

- A file's hash is the SHA-256 of the SHA-256s of its 4 MiB pieces, in order. Pieces can be hashed
  on several threads, and one thread is slower than an SSD.
- The digest is the SHA-256 of a line "ROLE HASH\\n" for each file, in the checkpoint's order.
"""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from leadout.atomic import atomic_write
from leadout.checkpoints.files import reading
from leadout.errors import LeadoutError
from leadout.machine import cache_folder, default_threads, format_bytes

PIECE_BYTES = 4 << 20
MIN_REMEMBERED_BYTES = 4 << 20  # a smaller file is hashed in a few milliseconds
_MAX_THREADS = 8
_ANNOUNCED_BYTES = 2 << 30
# Two writes within one tick of a file system's clock get the same change time. Most tick every few
# milliseconds; those that store whole seconds may tick every two.
_TICK_NS, _COARSE_TICK_NS = 20_000_000, 2_000_000_000

log = logging.getLogger("leadout")


class ModelFile:
    """One of a model's files, as it was when this object was made."""

    def __init__(self, role: str, path: Path) -> None:
        self.role, self.path = role, path.absolute()
        self._status = _status(self.path)
        self._hash: str | None = None

    def hash(self, afresh: bool = False) -> str:
        """With `afresh`, the file is read even if its hash is remembered."""
        if afresh or self._hash is None:
            self._hash = self._hashed("pieces", _hash_in_pieces, afresh)
        return self._hash

    def require_unchanged(self) -> None:
        if _state(_status(self.path)) != _state(self._status):
            raise LeadoutError(f"{self.path} has changed since it was opened; load the model again")

    def _hashed(self, kind: str, compute: Callable[[Path], str], afresh: bool = False) -> str:
        if self._status is None:
            with reading(self.path):  # raises the error that names the cause
                pass
        size = self._status.st_size if self._status else 0
        record = _record_path(self.path, kind) if size >= MIN_REMEMBERED_BYTES else None
        if record and not afresh:
            with suppress(OSError, ValueError):
                state, _, remembered = record.read_text().rpartition(" ")
                if state == _state(self._status) and len(bytes.fromhex(remembered)) == 32:
                    return remembered
        if size >= _ANNOUNCED_BYTES:
            log.info("reading %s (%s) to identify it", self.path.name, format_bytes(size))
        began = time.time_ns()
        self.require_unchanged()
        result = compute(self.path)
        self.require_unchanged()
        if record and self._status and _is_settled(self._status, began):
            with suppress(OSError, LeadoutError):  # the record only saves time
                record.parent.mkdir(parents=True, exist_ok=True)
                with atomic_write(record, sync=False) as file:
                    file.write(f"{_state(self._status)} {result}".encode())
        return result


def digest_of(files: Sequence[ModelFile], afresh: bool = False, extra: str = "") -> str:
    """`extra` holds more lines, for what is in no file."""
    # A GGUF file is listed twice, for its weights and its tokenizer, and is read once.
    hashes = {file: file.hash(afresh) for file in dict.fromkeys(files)}
    lines = "".join(f"{file.role} {hashes[file]}\n" for file in files) + extra
    return hashlib.sha256(os.fsencode(lines)).hexdigest()


def file_sha256(path: Path) -> bytes:
    """A file's plain SHA-256, remembered until the file is next written."""
    return bytes.fromhex(ModelFile("", path)._hashed("sha256", _hash_whole))


def _hash_whole(path: Path) -> str:
    with reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_in_pieces(path: Path) -> str:
    with reading(path) as file:

        def piece(start: int) -> bytes:
            return hashlib.sha256(os.pread(file.fileno(), PIECE_BYTES, start)).digest()

        starts = range(0, file.seek(0, os.SEEK_END), PIECE_BYTES)
        if len(starts) <= 1:
            return hashlib.sha256(b"".join(map(piece, starts))).hexdigest()
        from concurrent.futures import ThreadPoolExecutor  # most starts hash no large file

        with ThreadPoolExecutor(min(default_threads(), _MAX_THREADS)) as pool:
            return hashlib.sha256(b"".join(pool.map(piece, starts))).hexdigest()


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None


def _state(status: os.stat_result | None) -> str:
    """`cp -p` can keep a file's inode, size and modification time, but not its change time."""
    if status is None:
        return "missing"
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _is_settled(status: os.stat_result, now_ns: int) -> bool:
    """Whether a write from `now_ns` on is sure to give the file another change time."""
    tick = _TICK_NS if status.st_ctime_ns % 10**9 else _COARSE_TICK_NS
    return abs(now_ns - status.st_ctime_ns) > tick


def _record_path(path: Path, kind: str) -> Path | None:
    folder = cache_folder("digests")
    name = hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]
    return folder and folder / f"{name}.{kind}"

"""Keeps quantized weights on disk, so that a second start need not quantize them again."""

import hashlib
import logging
import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from leadout.atomic import atomic_write
from leadout.checkpoints import Checkpoint
from leadout.errors import LeadoutError
from leadout.kernels import Arena, Format, Matrix, _native
from leadout.machine import cache_folder

MIN_STORED_BYTES = 100 << 20  # a smaller model is quantized in under a second
UNUSED_SECONDS = 30 * 24 * 3600
# A file starts with its model's name. Then comes a record for each matrix, in the order of loading:
# this header, then the matrix's bytes.
OWNER = struct.Struct("<8s4088s")  # MAGIC, and the name padded with zeros
MAGIC = b"leadoutW"
HEADER = struct.Struct("<32s4sQ")  # hash of what the matrix was made from, its format, checksum

log = logging.getLogger("leadout")


def store_folder() -> Path | None:
    return cache_folder("packed")


def store_path(checkpoint: Checkpoint, weights: str | None) -> Path | None:
    if weights is None or checkpoint.stored_bytes < MIN_STORED_BYTES:
        return None
    name = hashlib.sha256(_owner(checkpoint)).hexdigest()[:24]
    folder = store_folder()
    return folder and folder / f"{name}.{weights}.packed"


def owner_of(path: Path) -> str | None:
    """The name of the model whose weights a file holds."""
    with suppress(OSError, struct.error), path.open("rb") as file:
        magic, name = OWNER.unpack(file.read(OWNER.size))
        return os.fsdecode(name.rstrip(b"\0")) if magic == MAGIC else None
    return None


def _owner(checkpoint: Checkpoint) -> bytes:
    """A name that holds from any working directory."""
    is_path = checkpoint.is_local and not checkpoint.name.startswith("ollama:")
    return os.fsencode(Path(checkpoint.name).expanduser().resolve() if is_path else checkpoint.name)


class PackedStore:
    """Restores matrices until a record is missing, stale or damaged; `save` then rewrites all."""

    def __init__(self, path: Path, checkpoint: Checkpoint) -> None:
        self._path, self._owner = path, _owner(checkpoint)
        kernels = Path(_native.__file__).stat()  # another build may pack another way
        self._origin = f"{checkpoint.digest} {kernels.st_size} {kernels.st_mtime_ns}"
        self._offset: int | None = OWNER.size  # None after the first record that could not be used
        self._records: list[tuple[bytes, Format, Matrix]] = []

    def restore(
        self, key: str, arena: Arena, held: Format, rows: int, inputs: int
    ) -> Matrix | None:
        if self._offset is None:
            return None
        offset, self._offset = self._offset, None
        with suppress(OSError, struct.error), self._path.open("rb") as file:
            file.seek(offset)
            origin, name, checksum = HEADER.unpack(file.read(HEADER.size))
            if origin == self._hash(key) and name == held.name.encode():
                matrix = Matrix(arena, held, rows, inputs)
                file.readinto(matrix.view().data)
                if checksum == _checksum(held, matrix):
                    self._offset = file.tell()
                    return matrix
        return None

    def add(self, key: str, held: Format, matrix: Matrix) -> None:
        self._records.append((self._hash(key), held, matrix))

    def save(self) -> None:
        """The store only saves time, so failing to write it is no error."""
        if not self._records:
            return
        try:
            if self._offset is not None:
                self._path.touch()
                return
            self._path.parent.mkdir(parents=True, exist_ok=True)
            for entry in self._path.parent.iterdir():
                is_ours = entry.suffix == ".packed" or entry.name.startswith(".leadout-")
                if is_ours and time.time() - entry.stat().st_mtime > UNUSED_SECONDS:
                    entry.unlink()
            with atomic_write(self._path, sync=False) as file:  # a torn file fails its checksums
                self._write(file)
        except (OSError, LeadoutError) as error:
            log.info("the quantized weights are not kept for the next start: %s", error)

    def _write(self, file: BinaryIO) -> None:
        file.write(OWNER.pack(MAGIC, self._owner))
        for origin, held, matrix in self._records:
            file.write(HEADER.pack(origin, held.name.encode(), _checksum(held, matrix)))
            file.write(matrix.view().data)

    def _hash(self, key: str) -> bytes:
        return hashlib.sha256(f"{self._origin} {key}".encode()).digest()


def _checksum(held: Format, matrix: Matrix) -> int:
    """Sums, because a CRC would take as long as quantizing again."""
    words = matrix.view().view(np.uint64)
    sums = np.add.reduceat(words, np.arange(0, len(words), 512))
    return int.from_bytes(hashlib.sha256(held.name.encode() + sums.tobytes()).digest()[:8])

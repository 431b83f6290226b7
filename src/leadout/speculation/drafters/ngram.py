"""A table of n-gram counts as the drafter, and the file that holds it."""

import os
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from leadout.atomic import atomic_write
from leadout.errors import LeadoutError
from leadout.kernels import Floats
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query
from leadout.text import Tokenizer

MAGIC = b"leadout n-gram\n\0"
VERSION = 1
MAX_ORDER = 8
TOKEN_BITS = 32
# Magic, version, order, the tokenizer's fingerprint and each level's size.
_HEADER = struct.Struct(f"<16sII32s{MAX_ORDER}Q")
_KEY, _COUNT, _CHECKSUM = np.dtype("<i8"), np.dtype("<u4"), struct.Struct("<I")


@dataclass(frozen=True)
class Level:
    """The distinct n-grams of one length. A key is the index of the n-gram's prefix in the level
    before, then its last token. Keys are sorted, so the tokens that follow a prefix are
    adjacent."""

    keys: NDArray[np.int64]
    counts: NDArray[np.uint32]


class NgramDrafter(DeclaredDrafter):
    def __init__(self, levels: Sequence[Level], vocab_size: int) -> None:
        self._levels, self._vocab_size = levels, vocab_size
        self.order = len(levels)
        self.nbytes = sum(level.keys.nbytes + level.counts.nbytes for level in levels)
        self._unigram = self._logits(levels[0], slice(None))

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        return [query.guess(self.log_counts(query.tokens)) for query in queries]

    def log_counts(self, tokens: Sequence[int]) -> Floats:
        """The log-counts of the tokens that follow the longest known suffix of `tokens`."""
        for length in range(min(self.order - 1, len(tokens)), 0, -1):
            if found := self._followers(tokens[-length:]):
                return self._logits(self._levels[length], found)
        return self._unigram

    def _followers(self, context: Sequence[int]) -> slice | None:
        index = 0
        for level, token in zip(self._levels, context, strict=False):
            key = index << TOKEN_BITS | token
            index = int(level.keys.searchsorted(key))
            if index == len(level.keys) or level.keys[index] != key:
                return None
        bounds = index << TOKEN_BITS, (index + 1) << TOKEN_BITS
        start, end = self._levels[len(context)].keys.searchsorted(bounds)
        return slice(start, end) if start < end else None

    def _logits(self, level: Level, entries: slice) -> Floats:
        logits = np.full(self._vocab_size, -np.inf, np.float32)
        logits[_last_tokens(level.keys[entries])] = np.log(level.counts[entries])
        return logits


def save_table(path: Path, levels: Sequence[Level], tokenizer: Tokenizer) -> int:
    """Returns the file's size."""
    sizes = [len(level.keys) for level in levels] + [0] * (MAX_ORDER - len(levels))
    parts: list[bytes | memoryview] = [
        _HEADER.pack(MAGIC, VERSION, len(levels), bytes.fromhex(tokenizer.fingerprint), *sizes),
        *(np.asarray(level.keys, _KEY).data for level in levels),
        *(np.asarray(level.counts, _COUNT).data for level in levels),
    ]
    size = checksum = 0
    with atomic_write(path) as file:
        for part in parts:
            size += file.write(part)
            checksum = zlib.crc32(part, checksum)
        return size + file.write(_CHECKSUM.pack(checksum))


def is_table(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except (OSError, ValueError):
        return False


def load_table(path: Path, tokenizer: Tokenizer) -> NgramDrafter:
    def refusal(cause: str, advice: str = "make it again with `leadout train ngram`") -> Exception:
        return LeadoutError(f"the n-gram table {str(path)!r} {cause}; {advice}")

    damaged = refusal("is damaged or cut short")
    try:
        with path.open("rb") as file:
            header = file.read(_HEADER.size)
            # A later version may have another header, so nothing else is read before this.
            if (version := int.from_bytes(header[len(MAGIC) :][:4], "little")) > VERSION:
                raise refusal(f"has format version {version}", "upgrade leadout, or make it again")
            if len(header) < _HEADER.size:
                raise damaged
            magic, _, order, fingerprint, *sizes = _HEADER.unpack(header)
            entries = sum(sizes[:order])
            body_size = entries * (_KEY.itemsize + _COUNT.itemsize)
            if os.fstat(file.fileno()).st_size != _HEADER.size + body_size + _CHECKSUM.size:
                raise damaged
            body, checksum = file.read(body_size), file.read(_CHECKSUM.size)
    except OSError as error:
        raise refusal(f"cannot be read: {error.strerror}", "check the path") from None
    except MemoryError:
        raise refusal("does not fit in memory", "make one of a lower order") from None
    intact = checksum == _CHECKSUM.pack(zlib.crc32(body, zlib.crc32(header)))
    if not (intact and (magic, version) == (MAGIC, VERSION) and 1 <= order <= MAX_ORDER):
        raise damaged
    if fingerprint.hex() != tokenizer.fingerprint:
        raise refusal("was made with another tokenizer", "make it again for this model")
    keys = np.frombuffer(body, _KEY, entries)
    counts = np.frombuffer(body, _COUNT, entries, keys.nbytes)
    if not (sizes[0] and counts.all() and _last_tokens(keys).max() < tokenizer.size):
        raise damaged
    edges = np.cumsum(sizes[: order - 1], dtype=np.int64)
    levels = list(map(Level, np.split(keys, edges), np.split(counts, edges)))
    return NgramDrafter(levels, tokenizer.size)


def _last_tokens(keys: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.asarray(keys & (2**TOKEN_BITS - 1))

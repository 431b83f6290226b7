"""Remembers the tokens of a conversation's messages, so that each turn tokenizes only the new ones.

A tokenizer finds its added tokens first, and tokenizes the texts between them independently. So
a prompt that is cut just before added tokens gives the same ids in segments as it does whole.
"""

import re
import threading
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import product

from leadout.text.vocabulary import TokenizerParts

MAX_BYTES = 2**25  # for texts and ids together: about 200 prompts of 20,000 tokens
ENTRY_BYTES = 256  # that Python adds to each segment
MIN_CHARS = 256  # of a segment; shorter ones would cost more to look up than to tokenize

_MARKER = re.compile(r"<[^<>\s]{1,60}>|\[[A-Z_/]{1,60}\]")


class SegmentCache:
    """A thread-safe LRU cache of the token ids of prompt segments."""

    def __init__(self, parts: TokenizerParts) -> None:
        self._parts, self._thread = parts, threading.local()
        tokens = parts.vocabulary.tokens
        self._added = {tokens[token]: token for token in parts.vocabulary.added}
        self._starts_segment = cache(self._is_independent)
        self._entries: dict[tuple[str | None, str], array[int]] = {}
        self._lock, self._bytes = threading.Lock(), 0

    @contextmanager
    def reusing(self, salt: str | None) -> Iterator[None]:
        """Turns the cache on for this thread. Only texts with the same `salt` share segments, or
        one user could tell from the time of a request what another has sent."""
        self._thread.salt = salt
        try:
            yield
        finally:
            del self._thread.salt

    def encode(self, text: str, encode_new: Callable[[str, int], list[int]]) -> list[int] | None:
        """The ids of `text`, or None if the cache is off or cannot give them exactly.

        `encode_new` takes a segment that is not cached, and the number of tokens before it.
        """
        if len(text) < MIN_CHARS or "salt" not in vars(self._thread):
            return None
        ids = array("i")
        for segment, marker in self._cut(text):
            key = self._thread.salt, segment
            if (found := self._entries.get(key)) is None:
                found = array("i", encode_new(segment, len(ids)))
            self._put(key, found)
            if marker is not None and found[:1] != array("i", [marker]):
                return None  # what follows the marker has changed it, as a combining mark can
            ids += found
        return ids.tolist()

    def _cut(self, text: str) -> Iterator[tuple[str, int | None]]:
        """Each segment, with the added token that it starts with unless it is the first."""
        start, marker = 0, None
        for match in _MARKER.finditer(text):
            is_far = match.start() - start >= MIN_CHARS
            if is_far and match[0] in self._added and self._starts_segment(match[0]):
                yield text[start : match.start()], marker
                start, marker = match.start(), self._added[match[0]]
        yield text[start:], marker

    def _is_independent(self, marker: str) -> bool:
        """Whether the text before this added token is tokenized as if it ended there. It is not
        if another token can overlap this one, or if this one strips the space before it."""
        for other in (other for other in self._added if marker[0] in other[1:]):
            ends = (other[at:] for at in range(1, len(other)) if other[at] == marker[0])
            if any(end.startswith(marker) or marker.startswith(end) for end in ends):
                return False
        encode = self._parts.encode
        return all(
            encode(before + marker + after, False)
            == encode(before, False) + encode(marker + after, False)
            for before, after in product(("a", "a ", "a\n", f"{marker} "), ("b", " b", "\n"))
        )

    def _put(self, key: tuple[str | None, str], ids: "array[int]") -> None:
        with self._lock:
            if self._entries.pop(key, None) is None:
                self._bytes += _size(key, ids)
            self._entries[key] = ids
            while self._bytes > MAX_BYTES:
                oldest = next(iter(self._entries))
                self._bytes -= _size(oldest, self._entries.pop(oldest))


def _size(key: tuple[str | None, str], ids: "array[int]") -> int:
    salt, text = key
    return ENTRY_BYTES + len(salt or "") + len(text) + ids.itemsize * len(ids)

"""Bytes to text, in whichever encoding an editor or a spreadsheet saved them."""

import logging
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from leadout.errors import LeadoutError

_SIGNATURES = (
    (b"PK\x03\x04", "a zip archive or an Office file (xlsx, docx): unpack it or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an old Office file (xls, doc): save it as CSV or plain text"),
    (b"\x1f\x8b", "compressed with gzip: unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: unpack it first"),
    (b"\xfd7zXZ", "compressed with xz: unpack it first"),
    (b"PAR1\x15", "a Parquet file: export it as JSON Lines"),
    (b"%PDF-", "a PDF: save it as plain text"),
    (b"{\\rtf", "rich text (RTF): save it as plain text"),
    (b"version https://git-lfs", "a Git LFS pointer: fetch the real file with `git lfs pull`"),
)
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")
# Bell, backspace, form feed and escape are left out: they occur in logs and source code.
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
# What other code pages look like when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    r"""[À-ÿ]{4} | [^\x00-\x7f]{6}                 # whole words: Cyrillic, Greek, CJK
      | [a-z][À-Þ] | [ŠšŽžŸƒˆ˜‡]                   # Mac and DOS accents, Czech
      | [A-Za-z][¡-¬¯-³¶¸-¿‚„†‰][a-z]              # a symbol inside a word: Polish, DOS
    """,
    re.VERBOSE,
)


def read_text(path: Path | None, *, limit: int) -> str:
    """The text of a file of at most `limit` bytes, with "\\n" line ends. None or "-" is stdin."""
    name = display_name(path)
    try:
        if path is not None and str(path) != "-":
            with path.open("rb") as stream:
                too_large = os.fstat(stream.fileno()).st_size > limit
                data = None if too_large else _read_up_to(stream, limit)
        elif sys.stdin is None:
            raise LeadoutError("standard input is closed: name a file instead")
        else:
            data = _read_up_to(sys.stdin.buffer, limit)
    except IsADirectoryError:
        raise LeadoutError(f"{name} is a folder: name a file in it") from None
    except OSError as error:
        raise LeadoutError(f"cannot read {name}: {error.strerror}; check the path") from None
    if data is None:
        raise LeadoutError(f"{name} is over the limit of {limit:,} bytes: shorten or split it")
    text = _decode(data, name).replace("\r\n", "\n").replace("\r", "\n")
    # Joined files carry a mark at each seam, and DOS tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if "\0" in text or _CONTROL.subn("", text)[1] > len(text) / 10:
        raise _binary(name)
    return text


def display_name(path: Path | None) -> str:
    """The file's name for a message: one line, without terminal controls."""
    if path is None or str(path) == "-":
        return "standard input"
    return str(path) if str(path).isprintable() else repr(str(path))


def _read_up_to(stream: BinaryIO, limit: int) -> bytes | None:
    """The stream's bytes, or None as soon as there are too many: a pipe has no size to check."""
    data = bytearray()
    while len(data) <= limit:
        wanted = min(2**20, limit + 1 - len(data))
        chunk = stream.read(wanted)
        data += chunk
        if len(chunk) < wanted:
            return bytes(data)
    return None


def _decode(data: bytes, name: str) -> str:
    for signature, description in _SIGNATURES:
        if data.startswith(signature):
            raise LeadoutError(f"{name} is {description}")
    for encoding in (*_WIDE_ENCODINGS, "utf-8"):
        if data.startswith("\ufeff".encode(encoding)):
            try:
                return data.decode(encoding)
            except UnicodeDecodeError as error:
                raise LeadoutError(
                    f"{name} is marked as {encoding.upper()} but is damaged or cut short at byte "
                    f"{error.start:,}: save it again as UTF-8"
                ) from None
    if b"\0" in data:
        return _decode_unmarked_wide(data, name)
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        return _decode_western(data, name, line=data.count(b"\n", 0, error.start) + 1)


def _decode_unmarked_wide(data: bytes, name: str) -> str:
    for encoding in _WIDE_ENCODINGS:
        with suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            # Alphabets lie below U+2000. The wrong byte order, or 8-bit text, lands above it.
            sample = text[:4096]
            if sum(character < "\u2000" for character in sample) > 0.6 * len(sample):
                return text
    raise _binary(name)


def _decode_western(data: bytes, name: str, *, line: int) -> str:
    """Windows-1252 has no mark, so take it only where it looks right, and say so."""
    holds_some_utf8 = not data.decode(errors="ignore").isascii()
    with suppress(UnicodeDecodeError):
        text = data.decode("cp1252")
        if not holds_some_utf8 and not _NOT_WESTERN.search(text):
            logging.getLogger(__name__).warning(
                "%s is not UTF-8 (line %d), so it is read as Windows-1252", name, line
            )
            return text
    raise LeadoutError(
        f"{name}, line {line}: not UTF-8, and the encoding cannot be told: save it as UTF-8 text"
    )


def _binary(name: str) -> LeadoutError:
    return LeadoutError(
        f"{name} holds NUL or control bytes, so it is binary or in an unknown encoding: "
        "save it as UTF-8 text"
    )

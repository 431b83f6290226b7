"""Bytes to text, in whichever encoding an editor or a spreadsheet saved them."""

import logging
import math
import re
import sys
from pathlib import Path

from leadout.errors import LeadoutError

_IMAGE = "an image, and leadout reads only text: describe it in words"
_SIGNATURES = (
    (b"PK\x03\x04", "a zip archive or an Office file (xlsx, docx): unpack it or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an old Office file (xls, doc): save it as CSV or plain text"),
    (b"\x1f\x8b", "compressed with gzip: unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: unpack it first"),
    (b"\xfd7zXZ", "compressed with xz: unpack it first"),
    (b"PAR1\x15", "a Parquet file: export it as JSON Lines"),
    ((b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a"), _IMAGE),
    (b"%PDF-", "a PDF: save it as plain text"),
    (b"{\\rtf", "rich text (RTF): save it as plain text"),
    (b"version https://git-lfs", "a Git LFS pointer: fetch the real file with `git lfs pull`"),
)
# In order of preference. "utf_32" and "utf_16" match only after a byte-order mark.
_PREFERRED = ["utf_8", "utf_32", "utf_16", "cp1252"]
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# Bell, backspace, form feed and escape are left out: they occur in logs and source code.
_CONTROL = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")


def read_text(path: Path | None, *, limit: int) -> str:
    """The text of a file of at most `limit` bytes, with "\\n" line ends. None or "-" is stdin."""
    name = display_name(path)
    try:
        if path is not None and str(path) != "-":
            with path.open("rb") as stream:
                data = stream.read(limit + 1)
        elif sys.stdin is None:
            raise LeadoutError("standard input is closed: name a file instead")
        else:
            data = sys.stdin.buffer.read(limit + 1)
    except IsADirectoryError:
        raise LeadoutError(f"{name} is a folder: name a file in it") from None
    except OSError as error:
        raise LeadoutError(f"cannot read {name}: {error.strerror}; check the path") from None
    if len(data) > limit:
        raise LeadoutError(f"{name} is over the limit of {limit:,} bytes: shorten or split it")
    text = _decode(data, name).replace("\r\n", "\n").replace("\r", "\n")
    # Concatenated files keep each part's byte-order mark, and DOS tools end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    if "\0" in text or _CONTROL.subn("", text)[1] > len(text) / 10:
        raise _not_text(name)
    return text


def display_name(path: Path | None) -> str:
    """The file's name for a message: one line, without terminal controls."""
    if path is None or str(path) == "-":
        return "standard input"
    return str(path) if str(path).isprintable() else repr(str(path))


def _decode(data: bytes, name: str) -> str:
    from charset_normalizer import from_bytes  # slow to import, and most commands read no file

    for signature, description in _SIGNATURES:
        if data.startswith(signature):
            raise LeadoutError(f"{name} is {description}")
    # The library's own ranking reads some valid UTF-8, such as Markdown tables, as Windows-1252.
    # So no match is dropped for looking untidy, and the ranking only settles the unmarked ones.
    matches = from_bytes(
        data, cp_isolation=_PREFERRED + _UNMARKED, threshold=math.inf, preemptive_behaviour=False
    )
    ranked = [encoding for match in matches for encoding in match.could_be_from_charset]
    if not ranked:
        raise _not_text(name)
    preferred = (item for item in _PREFERRED if item in ranked and "\0" not in data.decode(item))
    text = data.decode(encoding := next(preferred, ranked[0]))
    if encoding in ("cp1252", *_UNMARKED) and "\0" not in text:
        logging.getLogger(__name__).warning(
            "%s is not UTF-8, so it is read as %s; if that garbles it, save it as UTF-8",
            name,
            encoding.replace("cp", "Windows-").replace("_", "-").replace("utf", "UTF"),
        )
    return text


def _not_text(name: str) -> LeadoutError:
    return LeadoutError(
        f"{name} is binary, damaged or in an unknown encoding: save it as UTF-8 text"
    )

"""Bytes to text, in whichever encoding an editor or a spreadsheet saved them."""

import io
import logging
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
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    # The code pages that Excel and Notepad save in. Rarer candidates would only add wrong guesses.
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256"),
    *("gb18030", "big5hkscs", "cp932", "cp949"),
)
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


def unfenced(text: str) -> str:
    """Remove the Markdown fence around a file pasted from a chat, keeping the line numbers."""
    opening = re.match(r"```\w*(?=\n)", text)
    if opening and text.rstrip().endswith("\n```"):
        return text.rstrip()[opening.end() : -3]
    return text


def display_name(path: Path | None) -> str:
    """The file's name for a message: one line, without terminal controls."""
    if path is None or str(path) == "-":
        return "standard input"
    return str(path) if str(path).isprintable() else repr(str(path))


def _decode(data: bytes, name: str) -> str:
    import chardet  # most commands read no file

    for signature, description in _SIGNATURES:
        if data.startswith(signature):
            raise LeadoutError(f"{name} is {description}")
    # ASCII-only lines are left out, or many English rows would hide the encoding of a few others.
    sample = b"".join(line for line in io.BytesIO(data) if b"\0" in line or not line.isascii())
    found = chardet.detect(
        sample, include_encodings=_ENCODINGS, no_match_encoding=None, max_bytes=len(sample) + 1
    )
    encoding = found["encoding"] or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeError:
        raise _not_text(name) from None
    if not encoding.lower().startswith("utf"):
        logging.getLogger(__name__).warning(
            "%s is read as %s, as in %r; if that is wrong, save it as UTF-8",
            name,
            encoding,
            sample.partition(b"\n")[0].decode(encoding, "replace").strip()[:60],
        )
    return text


def _not_text(name: str) -> LeadoutError:
    return LeadoutError(
        f"{name} is binary, damaged or in an unknown encoding: save it as UTF-8 text"
    )

"""The output of `leadout batch`: one JSON line per prompt, and its own record of progress."""

import json
import os
import re
import stat
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

from leadout.errors import LeadoutError
from leadout.files.text_files import display_name

FORMAT_VERSION = 2

_OPENING = re.compile(rb'\{"format_version": (\d+)(?:, "index": \d+, "job": "(\w+)")?')


@dataclass(frozen=True)
class JobId:
    """Identifies all that determines the results. Every line carries it."""

    hash: str
    format_version: int = FORMAT_VERSION


def job_of(path: Path) -> JobId | None:
    """The job whose results the file begins with, if it is such a file."""
    with suppress(OSError):  # `BatchResults` reports whatever is wrong with the path
        if path.is_file():
            with path.open("rb") as stream:
                if (opening := _OPENING.match(stream.readline(256))) and opening[2]:
                    return JobId(opening[2].decode(), int(opening[1]))
    return None


def json_line(value: Mapping[str, Any]) -> str:
    """One line of JSON in printable ASCII. An infinite log-probability becomes null."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None))


def result_line(index: int, job: JobId, row: Mapping[str, Any]) -> str:
    """Row `index` (from 0), without a line end."""
    head = {"format_version": job.format_version, "index": index, "job": job.hash}
    return json_line({**head, **row, **head})  # the head comes first, and a row cannot override it


class BatchResults:
    """A results file, locked while it is open, that resumes where an earlier run stopped.

    `done` counts the whole rows in the file.
    """

    def __init__(self, path: Path, job: JobId) -> None:
        self.done = 0
        self._path = path
        self._name = display_name(path)
        self._job = job
        self._descriptor = -1
        self._end = 0  # the offset after the last whole row

    def __enter__(self) -> Self:
        try:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                self._resume()
            except BaseException:
                self.__exit__()
                raise
        except OSError as error:
            raise LeadoutError(
                f"cannot write {self._name}: {error.strerror}; choose another --out"
            ) from None
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)
        self._descriptor = -1

    def append(self, row: Mapping[str, Any]) -> None:
        """Write the next row. It is on the disk when this returns."""
        line = (result_line(self.done, self._job, row) + "\n").encode()
        try:
            written = 0
            while written < len(line):
                written += os.pwrite(self._descriptor, line[written:], self._end + written)
            os.fsync(self._descriptor)
        except OSError as error:
            with suppress(OSError):  # if this fails, the next run drops the partial line
                os.ftruncate(self._descriptor, self._end)
            raise LeadoutError(
                f"cannot write {self._name}: {error.strerror}; its {self.done} rows are safe, "
                "so make room and run the same command to resume"
            ) from None
        self._end += len(line)
        self.done += 1

    def rows(self) -> Iterator[dict[str, Any]]:
        """The whole rows in the file, those of earlier runs included."""
        with os.fdopen(self._descriptor, "rb", closefd=False) as stream:
            stream.seek(0)
            yield from map(json.loads, islice(stream, self.done))

    def _resume(self) -> None:
        from filelock import lock_descriptor  # slow to import

        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise self._refusal("is not a regular file", "leave out --out to write to stdout")
        if not lock_descriptor(self._descriptor, blocking=False):
            raise self._refusal("is being written by another run", "wait for it")
        self.done = self._end = 0
        with os.fdopen(self._descriptor, "rb", closefd=False) as stream:
            # A line's start is checked first, so that a huge line of another file is never read.
            while line := stream.readline(256):
                self._check_opening(line)
                if not line.endswith(b"\n"):
                    line += stream.readline()
                if not line.endswith(b"\n"):
                    os.ftruncate(self._descriptor, self._end)  # a kill left a partial line
                    break
                try:
                    json.loads(line)
                except (ValueError, RecursionError):
                    raise self._damaged() from None
                self._end += len(line)
                self.done += 1

    def _check_opening(self, line: bytes) -> None:
        expected = result_line(self.done, self._job, {}).removesuffix("}").encode()
        # A power cut can leave zeros in place of the last row.
        found = line.rstrip(b"\0") if self.done else line
        if found.startswith(expected) or expected.startswith(found):
            return
        opening = _OPENING.match(line)
        if opening and int(opening[1]) > FORMAT_VERSION:
            raise self._refusal(f"has the newer format {int(opening[1])}", "upgrade leadout")
        if opening and opening[2] and opening[2] not in expected:
            raise self._refusal(
                "holds results for another model, other settings or other prompts",
                "repeat the first command exactly, delete the file",
            )
        if self.done or opening:
            raise self._damaged()
        raise self._refusal("exists and is not a batch result", "move it away")

    def _damaged(self) -> LeadoutError:
        return self._refusal(
            f"is damaged or out of order at line {self.done + 1}", "delete the lines from there on"
        )

    def _refusal(self, cause: str, way_out: str) -> LeadoutError:
        return LeadoutError(f"{self._name} {cause}: {way_out}, or choose another --out")

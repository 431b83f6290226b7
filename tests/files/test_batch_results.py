import errno
import json
import math
import os
import subprocess
import sys

import pytest

from leadout.errors import LeadoutError
from leadout.files import BatchResults, JobId, job_of, result_line

JOB = JobId("0123456789abcdef")
WRITER = f"""
import pathlib, sys
from leadout.files import BatchResults, JobId
with BatchResults(pathlib.Path(sys.argv[1]), {JOB}) as results:
    while True:
        results.append({{"text": f"row {{results.done}}"}})
        print(results.done, flush=True)
"""


def lines(count, job=JOB):
    return "".join(result_line(i, job, {"text": f"row {i}"}) + "\n" for i in range(count))


def finish(path, count):
    """Write the rows that are missing, and return how many were there."""
    with BatchResults(path, JOB) as results:
        found = results.done
        for index in range(found, count):
            results.append({"text": f"row {index}"})
    return found


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.jsonl"


def test_a_line_is_printable_json_with_its_own_head():
    text = "é\x1b[2J\x7f\x9b\n\u2028"
    line = result_line(3, JOB, {"text": text, "logprob": -math.inf, "index": 9})
    assert line.isascii()
    assert line.isprintable()
    head = {"format_version": 2, "index": 3, "job": JOB.hash}
    assert json.loads(line) == {**head, "text": text, "logprob": None}


def test_a_file_cut_at_any_byte_resumes_to_the_same_file(path):
    whole = lines(2)
    for cut in range(len(whole) + 1):
        path.write_text(whole[:cut])
        assert finish(path, 2) == whole[:cut].count("\n")
        assert path.read_text() == whole


@pytest.mark.parametrize(
    "tail", ["\0" * 999, result_line(1, JOB, {"text": "x" * 999})[:-2]], ids=len
)
def test_a_long_torn_row_leaves_nothing_behind(path, tail):
    path.write_text(lines(1) + tail)
    finish(path, 2)
    assert path.read_text() == lines(2)


def test_a_running_writer_keeps_others_out_and_loses_nothing_when_killed(path):
    with subprocess.Popen([sys.executable, "-c", WRITER, path], stdout=subprocess.PIPE) as writer:
        try:
            reported = [writer.stdout.readline() for _ in range(5)]
            with pytest.raises(LeadoutError, match="another run"):
                finish(path, 0)
        finally:
            writer.kill()
        reported += writer.stdout.readlines()
    total = len(reported) + 3
    assert finish(path, total) - len(reported) in (0, 1)
    assert path.read_text() == lines(total)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lines(2, JobId("fedcba9876543210")), "other settings"),
        (lines(1).replace('_version": 2', '_version": 3'), "upgrade"),
        ('{"prompt": "the input itself"}\n', "not a batch result"),
        ("notes without a line end", "not a batch result"),
        ("\0" * 300 + "a disk image", "not a batch result"),
        (lines(1) + lines(1), "line 2"),
        (lines(1) + "a note", "line 2"),
        (lines(3).replace('row 1"', "row 1"), "line 2"),
    ],
)
def test_a_foreign_file_is_refused_untouched(path, content, cause):
    path.write_text(content)
    with pytest.raises(LeadoutError, match=f"{cause}.*--out"):
        finish(path, 5)
    assert path.read_text() == content


def test_a_place_that_cannot_hold_results_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, cause in [(".", "directory"), ("no/out", "No such file"), ("pipe", "regular file")]:
        assert job_of(tmp_path / name) is None
        with pytest.raises(LeadoutError, match=cause):
            finish(tmp_path / name, 1)


def test_a_full_disk_keeps_every_whole_row(path, monkeypatch):
    room, pwrite = len(lines(2)) + 10, os.pwrite

    def write_until_full(descriptor, data, offset):
        if offset >= room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return pwrite(descriptor, data[: room - offset], offset)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", write_until_full)
        with pytest.raises(LeadoutError, match=r"No space left.*2 rows are safe"):
            finish(path, 4)
    assert path.read_text() == lines(2)
    finish(path, 4)
    assert path.read_text() == lines(4)

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from leadout.atomic import atomic_write, check_writable
from leadout.errors import LeadoutError


def write(path, failure=None):
    with atomic_write(path) as file:
        file.write(b"new")
        if failure:
            raise failure


def test_a_new_file_gets_normal_permissions_and_an_old_one_keeps_its_own(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    old.touch()
    write(new)
    assert new.stat().st_mode == old.stat().st_mode
    old.chmod(0o600)
    write(old)
    assert (old.read_bytes(), old.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "full"), LeadoutError)],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised):
    path = tmp_path / "out"
    path.write_bytes(b"old")
    with pytest.raises(raised):
        write(path, failure)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


STALLED_WRITER = """
import pathlib, sys
from leadout.atomic import atomic_write
with atomic_write(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_temporary_file_is_removed_once_its_writer_is_dead(tmp_path):
    line = [sys.executable, "-c", STALLED_WRITER, tmp_path / "other"]
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        write(tmp_path / "out")
        while_alive = len([*tmp_path.iterdir()])
        writer.kill()
    assert while_alive == len([*tmp_path.iterdir()]) == 2
    write(tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_symbolic_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_bytes() == b"new"


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    check_writable(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe)
        assert reader.read() == b"new"
    assert pipe.is_fifo()


def test_a_file_that_output_is_redirected_to_keeps_its_contents(tmp_path):
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"old ")
        (tmp_path / "stdout").symlink_to(Path(f"/dev/fd/{log.fileno()}"))
        write(tmp_path / "stdout")
    assert (tmp_path / "log").read_bytes() == b"old new"


@pytest.mark.parametrize("attempt", [write, check_writable])
@pytest.mark.parametrize(
    ("name", "cause"), [("absent/out", "create its folder"), ("", "a folder"), ("loop", "links")]
)
def test_a_path_that_cannot_be_written_is_refused(tmp_path, attempt, name, cause):
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(LeadoutError, match=cause):
        attempt(tmp_path / name)


def test_checking_leaves_no_trace(tmp_path):
    check_writable(tmp_path / "out")
    assert not list(tmp_path.iterdir())

"""Write a file whole or not at all."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from leadout.errors import LeadoutError


@contextmanager
def atomic_write(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block ends without an error."""
    with _reporting(path):
        if _is_stream(path):
            # Appending keeps what is already in a file that stdout was redirected to.
            with path.open("ab") as stream:
                yield stream
            return
        with _temporary_for(path) as (temporary, target):
            with temporary.open("xb") as file:
                if target.exists():
                    temporary.chmod(stat.S_IMODE(target.stat().st_mode))
                yield file
                file.flush()
                if sync:
                    os.fsync(file.fileno())
            temporary.replace(target)


def check_writable(path: Path) -> None:
    """Raise now what `atomic_write` would raise at the end of a long job."""
    with _reporting(path):
        if not _is_stream(path):
            with _temporary_for(path) as (temporary, _):
                temporary.touch(exist_ok=False)
        elif not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def _is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor, which a rename would destroy."""
    try:
        mode = path.stat().st_mode
    except FileNotFoundError:
        return False
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, "it is a folder")
    descriptors = Path("/dev/fd").resolve()
    while path.parent.resolve() != descriptors:
        if not path.is_symlink():
            return not stat.S_ISREG(mode)
        path = path.parent / path.readlink()
    return True


@contextmanager
def _temporary_for(path: Path) -> Iterator[tuple[Path, Path]]:
    target = path.resolve()  # write through a symbolic link, not over it
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    temporary = target.with_name(f".leadout-{os.urandom(6).hex()}.tmp")
    try:
        yield temporary, target
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader has had enough, as in `| head`: not the user's mistake
    except OSError as error:
        if error.errno == errno.ENOENT:
            advice = "create its folder first"
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "free some space or choose another disk"
        else:
            advice = "choose another path"
        raise LeadoutError(f"cannot write {path}: {error.strerror or error}; {advice}") from error

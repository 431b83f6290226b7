"""Write a file whole or not at all."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from leadout.errors import LeadoutError

_TEMPORARY = ".leadout-{}.tmp"


@contextmanager
def atomic_write(
    path: Path, sync: bool = True, private: bool = False, tidy: bool = True
) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` once the block ends without an error.

    Only its owner may read a `private` file. Any other keeps the mode of the one it replaces.
    Without `tidy`, the folder is not searched for the temporary files of killed writers.
    """
    with _reporting(path):
        if _is_stream(path):
            # Appending keeps what is already in a file that stdout was redirected to.
            with path.open("ab") as stream:
                yield stream
            return
        with _temporary_for(path, 0o600 if private else 0o666, tidy) as (file, target):
            if target.exists() and not private:
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
            Path(file.name).replace(target)


def check_writable(path: Path) -> None:
    """Raise now what `atomic_write` would raise at the end of a long job."""
    with _reporting(path):
        if not _is_stream(path):
            with _temporary_for(path):
                pass
        elif not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))


def remove_abandoned(folder: Path) -> None:
    """Delete the temporary files of killed writers. A living writer holds a lock on its own."""
    for path in folder.glob(_TEMPORARY.format("*")):
        with suppress(OSError), path.open("r+b") as file:
            if _lock(file, blocking=False):
                path.unlink()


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
def _temporary_for(
    path: Path, mode: int = 0o666, tidy: bool = True
) -> Iterator[tuple[BinaryIO, Path]]:
    target = path.resolve()  # write through a symbolic link, not over it
    if target.exists() and not os.access(target, os.W_OK):
        raise OSError(errno.EACCES, os.strerror(errno.EACCES))
    if tidy:
        remove_abandoned(target.parent)
    while True:
        temporary = target.with_name(_TEMPORARY.format(os.urandom(6).hex()))
        try:
            with open(temporary, "xb", opener=partial(os.open, mode=mode)) as file:
                with suppress(OSError):  # some network file systems have no locks
                    _lock(file, blocking=True)
                if temporary.exists():  # another writer may have removed it before it was locked
                    yield file, target
                    return
        finally:
            temporary.unlink(missing_ok=True)


def _lock(file: BinaryIO, blocking: bool) -> bool:
    from filelock import lock_descriptor  # slow to import, and most commands write no file

    return lock_descriptor(file.fileno(), blocking=blocking)


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise  # the reader closed the pipe, as `| head` does, which is no error to report
    except OSError as error:
        if error.errno == errno.ENOENT:
            advice = "create its folder first"
        elif error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "free some space or choose another disk"
        else:
            advice = "choose another path"
        raise LeadoutError(f"cannot write {path}: {error.strerror or error}; {advice}") from error

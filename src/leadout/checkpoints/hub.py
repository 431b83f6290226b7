"""A model repository on the Hugging Face hub, and its copy in the hub's cache."""

import errno
import re
import shutil
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from leadout.atomic import atomic_write
from leadout.checkpoints.files import quoted
from leadout.errors import LeadoutError
from leadout.machine import format_bytes

CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 30
PROBE_SECONDS = 1.5
_WEIGHT_SUFFIXES = (".safetensors", ".gguf", ".bin")


class NotCachedError(LeadoutError):
    """A file is not in the cache, and downloads are off."""


class HubRepo:
    """Fetches files one by one, since some mirrors cannot list a repository.

    A download never moves the cache's `main` away from a snapshot that holds weights. Files of a
    newer commit go in a snapshot of their own.
    """

    def __init__(self, repo_id: str, *, download: bool) -> None:
        # The rest of huggingface_hub is slow to import, and a cached model needs none of it.
        from huggingface_hub import constants

        self.repo_id = repo_id
        self._online = download and not constants.HF_HUB_OFFLINE
        self._cache = Path(constants.HF_HUB_CACHE).absolute()
        self._home = self._cache / f"models--{repo_id.replace('/', '--')}"
        self._commit: str | None = None  # set by the first request, so that all files match
        self._sizes: dict[str, int | None] = {}

    def snapshots(self) -> list[Path]:
        """The cached states of the main branch: the current one, then the rest, newest first."""
        try:
            refs = self._home / "refs"
            main = self._home / "snapshots" / (refs / "main").read_text().strip()
            named = {ref.read_text().strip() for ref in refs.rglob("*") if ref.is_file()}
            others = [path for path in main.parent.glob("*") if path.name not in named]
            return [main, *sorted(others, key=lambda path: -path.stat().st_mtime_ns)]
        except (OSError, ValueError):
            return []

    def cached_files(self) -> dict[str, Path]:
        """Each cached file's name, and the preferred snapshot that holds it."""
        return {
            str(path.relative_to(folder)): folder
            for folder in reversed(self.snapshots())
            for path in folder.rglob("*")
            if path.is_file()
        }

    def stay_at(self, snapshot: Path) -> None:
        """Pin later downloads to this snapshot's commit."""
        self._commit = snapshot.name

    def answers(self) -> bool:
        """Whether the hub responds promptly. Offline, its client would retry for minutes."""
        if not self._online:
            return False
        from huggingface_hub import get_session, hf_hub_url

        answered, session = threading.Event(), get_session()

        def ask() -> None:
            with suppress(Exception):  # the client's transports share no narrower base class
                url = hf_hub_url(self.repo_id, "config.json")
                reply = session.head(url, follow_redirects=False, timeout=PROBE_SECONDS)
                if reply.status_code < 500 and reply.status_code != 429:
                    answered.set()

        # This needs a thread, because DNS look-ups ignore timeouts.
        (thread := threading.Thread(target=ask, daemon=True)).start()
        thread.join(PROBE_SECONDS)
        return answered.is_set()

    def fetch(self, file: str) -> Path | None:
        """Download a file, or return None if the repository has none of that name."""
        if self._commit is None and not self.has(file):
            return None
        with self._asking(file):
            from huggingface_hub import hf_hub_download

            try:
                path = Path(
                    hf_hub_download(
                        self.repo_id, file, revision=self._commit, cache_dir=self._cache
                    )
                )
            except Exception as error:
                if _is_missing_file(error):
                    return None
                raise
        self._commit = path.parents[len(Path(file).parts) - 1].name
        self._adopt_as_main(self._commit)
        return path

    def fetch_large(self, files: Sequence[str]) -> Path:
        """Download those of `files` that are not cached, and return the folder that holds them."""
        self._check_disk(sum(self.size(file) for file in files if not self._cached(file)))
        for file in files:
            if not self._cached(file) and self.fetch(file) is None:
                raise self._lacks(file)
        return self._home / "snapshots" / str(self._commit)

    def stream(self, file: str, most: int) -> Generator[bytes, None, None]:
        """Stream at most the first `most` bytes of a file."""
        with self._asking(file):
            from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status, utils

            url = hf_hub_url(self.repo_id, file, revision=self._commit)
            headers = utils.build_hf_headers()  # type: ignore[attr-defined]
            headers["Range"] = f"bytes=0-{most - 1}"
            with get_session().stream(
                "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
            ) as response:
                hf_raise_for_status(response)
                yield from response.iter_bytes(CHUNK_BYTES)

    def has(self, file: str) -> bool:
        return self._size(file) is not None

    def size(self, file: str) -> int:
        if (size := self._size(file)) is None:
            raise self._lacks(file)
        return size

    def list_files(self) -> list[str]:
        """The repository's files, or none where they cannot be listed."""
        with suppress(LeadoutError), self._asking("the list of files"):
            from huggingface_hub import list_repo_files

            return list_repo_files(self.repo_id, revision=self._commit)
        return []

    def _cached(self, file: str) -> Path | None:
        path = self._home / "snapshots" / str(self._commit) / file
        return path if self._commit and path.exists() else None

    def _adopt_as_main(self, commit: str) -> None:
        for main in self.snapshots()[:1]:
            if main.name == commit or any(p.suffix in _WEIGHT_SUFFIXES for p in main.rglob("*")):
                return
        with suppress(OSError):  # writing the file then names the cause
            (self._home / "refs").mkdir(exist_ok=True)
        with atomic_write(self._home / "refs/main", sync=False) as file:
            file.write(commit.encode())

    def _size(self, file: str) -> int | None:
        if cached := self._cached(file):
            return cached.stat().st_size
        if file not in self._sizes:
            with self._asking(file):
                from huggingface_hub import get_hf_file_metadata, hf_hub_url

                url = hf_hub_url(self.repo_id, file, revision=self._commit)
                try:
                    found = get_hf_file_metadata(url)
                    self._sizes[file] = found.size or 0
                    self._commit = self._commit or found.commit_hash
                except Exception as error:
                    if not _is_missing_file(error):
                        raise
                    self._sizes[file] = None
        return self._sizes[file]

    def _check_disk(self, needed: int) -> None:
        disk = next(folder for folder in (self._cache, *self._cache.parents) if folder.exists())
        if needed > (free := shutil.disk_usage(disk).free):
            raise LeadoutError(
                f"{self.repo_id} needs {format_bytes(needed)} of disk, but {self._cache} has "
                f"{format_bytes(free)} free; free some space or set HF_HOME to another disk"
            )

    def _lacks(self, file: str) -> LeadoutError:
        return LeadoutError(f"{self.repo_id} lacks {quoted(file)}; use a complete copy of it")

    @contextmanager
    def _asking(self, file: str) -> Iterator[None]:
        if not self._online:
            raise NotCachedError(
                f"{self.repo_id} is not a local path or fully in the cache at {self._cache}, "
                "and downloads are off; run once with them on"
            )
        try:
            yield
        except Exception as error:  # the client's transports share no narrower base class
            raise LeadoutError(self._explain(error, file)) from error

    def _explain(self, error: BaseException, file: str) -> str:
        from huggingface_hub import errors

        error = _root_cause(error)
        status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.repo_id} is gated; accept its terms on its hub page, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            return (
                f"{self.repo_id} is neither a local path nor a model that the hub will serve; "
                "check the spelling, or set HF_TOKEN if it is private"
            )
        cause = quoted(str(error).strip().partition("\n")[0] or type(error).__name__)
        failure = f"cannot download {file} of {self.repo_id} ({cause})"
        code = getattr(error, "errno", None)
        if code in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
            return f"{failure}; free some space in {self._cache} or set HF_HOME to another disk"
        if code in (errno.EACCES, errno.EROFS, errno.ENOTDIR):
            return f"{failure}; set HF_HOME to a folder that you can write to"
        return f"{failure}; check the network connection, or give a local folder or file"


def repo_id_of(name: str) -> str:
    """The repository in a hub model's name, which may be an address and end in a quantization."""
    return re.sub(r"^(https://)?(hf|huggingface)\.co/", "", name).partition(":")[0]


def _root_cause(error: BaseException) -> BaseException:
    """The client reports most failed requests as a miss in its cache; find the request's error."""
    from huggingface_hub import errors

    return (
        (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    )


def _is_missing_file(error: BaseException) -> bool:
    from huggingface_hub import errors

    error = _root_cause(error)
    # Mirrors send a bare 404, without the header from which the client picks an exception class.
    return (
        isinstance(error, errors.HfHubHTTPError)
        and not isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        and error.response.status_code == 404
    )

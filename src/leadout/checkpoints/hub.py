"""A model repository on the Hugging Face hub, and its copy in the hub's cache."""

import errno
import shutil
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from leadout.checkpoints.files import quoted
from leadout.errors import LeadoutError
from leadout.machine import format_bytes

CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 30


class HubRepo:
    """Fetches files one by one, since some mirrors cannot list a repository."""

    def __init__(self, repo_id: str, *, download: bool) -> None:
        # The rest of huggingface_hub is slow to import, and a cached model needs none of it.
        from huggingface_hub import constants

        self.repo_id = repo_id
        self._online = download and not constants.HF_HUB_OFFLINE
        self._cache = Path(constants.HF_HUB_CACHE).absolute()
        self._commit: str | None = None  # set by the first download, so that files match
        self._sizes: dict[str, int | None] = {}
        self.snapshot: Path | None = None
        home = self._cache / f"models--{repo_id.replace('/', '--')}"
        with suppress(OSError, ValueError):
            self.snapshot = home / "snapshots" / (home / "refs/main").read_text().strip()

    def fetch(self, file: str) -> Path | None:
        """Download a file, or return None if the repository has none of that name."""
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
        self.snapshot = path.parents[len(Path(file).parts) - 1]
        self._commit = self.snapshot.name
        return path

    def fetch_large(self, files: Sequence[str]) -> Path:
        """Download those of `files` that are not cached, and return the folder that holds them."""
        self._check_disk(sum(self.size(file) for file in files if not self._cached(file)))
        # The first download can move the snapshot to a newer commit, which lacks the files that
        # were cached before it. The second round fetches those.
        for file in (*files, *files):
            if not self._cached(file) and self.fetch(file) is None:
                raise self._lacks(file)
        assert self.snapshot is not None
        return self.snapshot

    def stream(self, file: str, most: int) -> Generator[bytes, None, None]:
        """Up to `most` of the file's first bytes, which arrive only as they are asked for."""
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

            return list_repo_files(self.repo_id)
        return []

    def _cached(self, file: str) -> Path | None:
        return self.snapshot / file if self.snapshot and (self.snapshot / file).exists() else None

    def _size(self, file: str) -> int | None:
        if cached := self._cached(file):
            return cached.stat().st_size
        if file not in self._sizes:
            with self._asking(file):
                from huggingface_hub import get_hf_file_metadata, hf_hub_url

                url = hf_hub_url(self.repo_id, file, revision=self._commit)
                try:
                    self._sizes[file] = get_hf_file_metadata(url).size or 0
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
            raise LeadoutError(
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


def _root_cause(error: BaseException) -> BaseException:
    """The client reports most failed requests as a miss in its cache; find the request's error."""
    from huggingface_hub import errors

    return (
        (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
    )


def _is_missing_file(error: BaseException) -> bool:
    from huggingface_hub import errors

    error = _root_cause(error)
    # Mirrors answer with a bare 404, without the header that gives the error its class.
    return (
        isinstance(error, errors.HfHubHTTPError)
        and not isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
        and error.response.status_code == 404
    )

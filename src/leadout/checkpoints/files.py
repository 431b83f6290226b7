"""Open a checkpoint's files, saying in one line what is wrong with them."""

import json
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError

# Configs, shard indexes and headers: the largest models' run to about 15 MB.
MAX_JSON_BYTES = 32_000_000
_LFS_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: Path) -> Iterator[BufferedReader]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise LeadoutError(f"{path} is not a regular file; give a model's folder or file")
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise LeadoutError(
                    f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there"
                )
            file.seek(0)
            yield file
    except FileNotFoundError as error:
        raise LeadoutError(f"{path} is missing; download or copy the whole model") from error
    except OSError as error:
        raise LeadoutError(f"cannot read {path}: {error.strerror or error}") from error


def damaged(path: Path, cause: str) -> LeadoutError:
    return LeadoutError(f"{path} is damaged: {cause}; delete it and download it again")


def adapter_refusal(name: object) -> LeadoutError:
    return LeadoutError(
        f"{name} is a LoRA adapter, and adapters are not supported; merge it into its base model "
        "(with PEFT's merge_and_unload, or llama-export-lora for GGUF), and give the result"
    )


def read_json(path: Path) -> dict[str, Any]:
    with reading(path) as file:
        size = path.stat().st_size
        if size > MAX_JSON_BYTES:
            raise damaged(path, f"{size} bytes is too large for a JSON file of its kind")
        return parse_json(file.read(), path)


def parse_json(text: bytes, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"invalid JSON ({error})") from error
    if not isinstance(value, dict):
        raise damaged(path, "its JSON is not an object")
    return value


def quoted(value: object) -> str:
    """A value from a file, made short and safe for a one-line message."""
    text = repr(value)
    return text if len(text) <= 100 else text[:97] + "..."

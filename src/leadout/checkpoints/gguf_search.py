"""Find a model's GGUF files by their names, in a folder or a hub repository."""

import re
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from leadout.checkpoints.files import quoted
from leadout.checkpoints.gguf_header import MAX_HEADER_BYTES, GgufHeader, read_streamed_header
from leadout.checkpoints.hub import CHUNK_BYTES, HubRepo
from leadout.errors import LeadoutError
from leadout.machine import available_memory, format_bytes

_PART = r"-\d{5}-of-(\d{5})(?=\.gguf$)"
_QUANTIZATION = re.compile(r"(?i)(?:^|[-._/])(?:ud-)?((?:[it]?q\d|b?f\d\d|mxfp4)\w*)(?=$|[-./])")
# llama.cpp's names for head files beside a model, with the model's own MTP head first.
HEAD_PREFIXES = ("mtp-", "dspark-", "dflash-", "eagle3-")


def part_names(name: str) -> list[str]:
    """All the parts of a split file, given any one; otherwise just `name`."""
    found = re.search(_PART, name)
    if found is None or not int(found[1]):
        return [name]
    stem, count = name[: found.start()], int(found[1])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def only_model_in(folder: Path) -> Path | None:
    models = first_parts(path.name for path in folder.glob("*.gguf"))
    models = [name for name in models if not is_side_file(name)] or models
    if len(models) > 1:
        raise LeadoutError(f"{folder} holds several GGUF models, {quoted(models)}; give one file")
    return folder / models[0] if models else None


def fetch_quantization(
    repo: HubRepo, quantization: str, check: Callable[[Path, GgufHeader], None]
) -> Path:
    """The path of the repository's file of that quantization or name, downloaded if need be.

    `check` may refuse the file from its header, which is fetched first.
    """
    cached = cached_ggufs(repo)
    if name := pick_quantization([*cached], quantization):
        # A cached side file must not stand in for a model of the same quantization.
        is_doubtful = is_side_file(name) and not is_side_file(quantization) and repo.answers()
        others = first_parts(repo.list_files()) if is_doubtful else []
        if pick_quantization(others, quantization) in (name, None):
            return cached[name]

    listed = first_parts(repo.list_files())
    if listed:
        name = pick_quantization(listed, quantization)
    else:
        name = next(filter(repo.has, _usual_names(repo.repo_id, quantization)), None)
    if name is None:
        offered = sorted({quantization_of(model) or model for model in listed})
        advice = (
            f"it offers {quoted(offered)}" if offered else "download the file and give its path"
        )
        raise LeadoutError(f"found no {quantization} GGUF file in {repo.repo_id}; {advice}")

    parts = part_names(name)
    if repo.size(parts[0]) > CHUNK_BYTES:  # a smaller file is simply downloaded whole
        shown = Path(repo.repo_id, parts[0])
        with closing(repo.stream(parts[0], MAX_HEADER_BYTES)) as chunks:
            check(shown, read_streamed_header(shown, chunks))
    # Opening a GGUF file downloads it, so memory is checked here and not on loading.
    needed, available = sum(map(repo.size, parts)), available_memory()
    if needed > available:
        raise LeadoutError(
            f"{repo.repo_id}:{quantization} needs {format_bytes(needed)} of memory, but only "
            f"{format_bytes(available)} is available; choose a smaller quantization or model"
        )
    return repo.fetch_large(parts) / name


def cached_ggufs(repo: HubRepo) -> dict[str, Path]:
    """The name and path of each GGUF model or head that is in the cache with all its parts."""
    found = {}
    for folder in reversed(repo.snapshots()):
        for name in first_parts(str(path.relative_to(folder)) for path in folder.rglob("*.gguf")):
            if all((folder / part).exists() for part in part_names(name)):
                found[name] = folder / name
    return found


def first_parts(files: Iterable[str]) -> list[str]:
    """One name per model: first parts only, and no image projectors."""
    firsts = {re.sub(_PART, r"-00001-of-\1", file) for file in files if file.endswith(".gguf")}
    return sorted(file for file in firsts if "mmproj" not in file.lower())


def is_side_file(name: str) -> bool:
    return name.rpartition("/")[2].lower().startswith(HEAD_PREFIXES)


def stem_of(name: str) -> str:
    return re.sub(_PART, "", name).removesuffix(".gguf")


def pick_quantization(models: list[str], quantization: str) -> str | None:
    """A name that ends in `quantization` comes before one that has it in the middle."""
    word = re.compile(rf"(?i).*(?:^|[-._/]){re.escape(stem_of(quantization))}($|[-.].*)")
    ranks = {
        name: (is_side_file(name), bool(found[1]), len(name), name)
        for name in models
        if (found := word.fullmatch(stem_of(name)))
        and (not found[1] or quantization_of(name).lower() == quantization.lower())
    }
    return min(ranks, key=ranks.__getitem__, default=None)


def quantization_of(name: str) -> str:
    """Such as Q4_K_M, wherever it stands in a file's name, or "" if it has none."""
    return "".join(_QUANTIZATION.findall(stem_of(name))[-1:])


def without_quantization(name: str) -> str:
    return _QUANTIZATION.sub("", stem_of(name))


def _usual_names(repo_id: str, quantization: str) -> list[str]:
    """How the main publishers name their files, for mirrors that cannot list a repository."""
    if quantization.endswith(".gguf"):
        return [quantization]
    base = re.sub(r"(?i)[-_.]gguf$", "", repo_id.rpartition("/")[2])
    upper, lower = quantization.upper(), quantization.lower()
    stems = (
        f"{base}-{upper}",
        f"{base}.{upper}",
        f"{base.lower()}-{lower}",
        f"{base.lower()}.{upper}",
        f"{base}-{lower}",
        re.sub(r"-it-qat-\w+$", lambda _: f"_{lower}-it", base),  # Google's
    )
    return [f"{stem}.gguf" for stem in stems]

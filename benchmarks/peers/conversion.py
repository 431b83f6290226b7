"""The same weights in each peer's file format, converted once and kept in a work folder."""

import ctypes
import shutil
from collections.abc import Callable
from pathlib import Path

import platformdirs

DEFAULT_WORK = platformdirs.user_cache_path("leadout-benchmarks")
GGUF_TYPES = ("BF16", "Q8_0", "Q4_0")
_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
)


def model_folder(model: str) -> Path:
    """A folder as given, or the download of a hub model that has one weights file."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    if Path(model).is_dir():
        return Path(model)
    for name in _FILES:
        cached = try_to_load_from_cache(model, name)
        path = cached if isinstance(cached, str) else hf_hub_download(model, name)
    return Path(path).parent


def gguf_file(model: str, tensor_type: str, work: Path) -> Path:
    """Quantized types come from llama.cpp's own quantizer, with its default choices."""

    def write(out: Path) -> None:
        if tensor_type == "BF16":
            from tests.support.gguf_files import write_gguf

            write_gguf(model_folder(model), out, "BF16")
            return
        import llama_cpp

        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{tensor_type}")
        source = gguf_file(model, "BF16", work)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantize {source}")

    return kept(work / f"{Path(model).name}-{tensor_type}.gguf", write)


def ctranslate2_folder(model: str, work: Path) -> Path:
    def write(out: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(str(model_folder(model))).convert(str(out))

    return kept(work / f"{Path(model).name}-ctranslate2", write)


def kept(path: Path, write: Callable[[Path], None]) -> Path:
    if not path.exists():
        partial = path.with_name(path.name + ".partial")
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(partial, ignore_errors=True)
        write(partial)
        partial.rename(path)
    return path

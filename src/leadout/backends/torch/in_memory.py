"""Models and tokenizers that the caller has loaded with transformers."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from leadout.backends.torch.opening import open_device
from leadout.checkpoints.provenance import signature
from leadout.errors import LeadoutError
from leadout.text import Tokenizer


def name_of(module: Any) -> str:
    return str(module.name_or_path or type(module).__name__)


def require_as_asked(module: Any, device: str | None, float32: bool) -> None:
    if device is not None and open_device(device) != module.device:
        raise LeadoutError(
            f"device is {device}, but the model is on {module.device}; "
            "move it with its to(), or leave device out"
        )
    if float32 and module.dtype != torch.float32:
        raise LeadoutError(
            f"cache=f32 needs a model in float32, not {module.dtype}; "
            "convert it with its float(), or leave cache out"
        )


def own_tokenizer(module: Any) -> Tokenizer | None:
    """The tokenizer in the folder or repository that the model was loaded from, if any."""
    if not (name := module.name_or_path):
        return None
    try:
        if not transformers.utils.hub.cached_file(name, "tokenizer.json"):
            return None
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        return None
    return convert_tokenizer(tokenizer)


def convert_tokenizer(tokenizer: Any) -> Tokenizer:
    name = type(tokenizer).__name__
    if not getattr(tokenizer, "is_fast", False):
        raise LeadoutError(f"tokenizer is a {name}, which has no tokenizer.json; pass one that has")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        try:
            return Tokenizer.from_folder(Path(folder))
        except LeadoutError as error:
            raise LeadoutError(str(error).replace(folder, name)) from None


def signature_of(module: Any) -> str:
    vectors = {name: weight for name, weight in module.named_parameters() if weight.ndim == 1}
    return signature(vectors, lambda name: vectors[name].detach().float().cpu().numpy())

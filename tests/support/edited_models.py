"""Changes to a tiny model's folder, made in place."""

import json

from safetensors.numpy import load_file, save_file

from leadout.text import Tokenizer
from tests.support.tiny_tokenizer import write_tokenizer


def edit_tensor(folder, name, value):
    tensors = load_file(folder / "model.safetensors")
    tensors[name].flat[3] = value
    save_file(tensors, folder / "model.safetensors")


def edit_config(folder, **values):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | values))


def renumbered(folder):
    """The same model with its tokens in another order."""
    old = {text: n for n, text in Tokenizer.from_folder(folder).vocabulary.tokens.items()}
    write_tokenizer(folder, shuffle_seed=1)
    order = [
        old[text] for _, text in sorted(Tokenizer.from_folder(folder).vocabulary.tokens.items())
    ]
    tensors = load_file(folder / "model.safetensors")
    tensors = {name: x[order] if len(x) == len(order) else x for name, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder

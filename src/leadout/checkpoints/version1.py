"""How version 1 of batch results and of training runs identified a model.

Only their migrations use this. Everything else goes by the model's digest. When a change makes a
checkpoint report another config or template, undo it here, since batches hashed both as text.
"""

import hashlib
from typing import TYPE_CHECKING, Any

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import reading
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint
from leadout.text.gguf_repairs import completed_metadata

if TYPE_CHECKING:
    from leadout.text import Tokenizer


def fingerprint(checkpoint: Checkpoint) -> str:
    """A hash of the weight files' paths, sizes and modification times."""
    states = []
    for path in checkpoint.weight_files:
        with reading(path):
            status = path.stat()
        states.append((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(states).encode()).hexdigest()[:32]


def batch_model(checkpoint: Checkpoint, tokenizer: "Tokenizer") -> dict[str, Any]:
    """The entries for the model and its tokenizer in a batch's description."""
    config, generation = checkpoint.config, checkpoint.generation_config
    template = tokenizer.chat_template
    if isinstance(checkpoint, GgufCheckpoint):
        # Version 1 read no other token rules from such a file, and no template from a Modelfile.
        generation = {key: generation[key] for key in ("bos_token_id", "eos_token_id")}
        template = completed_metadata(checkpoint.metadata).get("tokenizer.chat_template")
        if checkpoint.metadata["general.architecture"] == "llama":  # nor knew Mistral's window
            config = {key: value for key, value in config.items() if key != "sliding_window"}
            config["model_type"] = "llama"
    return {
        "model": [fingerprint(checkpoint), ascii((config, generation))],
        "tokenizer": [tokenizer.fingerprint, template],
    }

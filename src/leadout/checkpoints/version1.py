"""How version 1 of batch results and of training runs identified a model.

Only their migrations use this. Everything else goes by the model's digest.
"""

import hashlib
from typing import TYPE_CHECKING, Any

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.files import reading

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
    configs = checkpoint.config, checkpoint.generation_config
    return {
        "model": [fingerprint(checkpoint), ascii(configs)],
        "tokenizer": [tokenizer.fingerprint, tokenizer.chat_template],
    }

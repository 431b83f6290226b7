"""Find a model's files and read its config and tensors, from safetensors or GGUF."""

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.locate import open_checkpoint
from leadout.checkpoints.tensors import StoredTensor

__all__ = ["Checkpoint", "StoredTensor", "open_checkpoint"]

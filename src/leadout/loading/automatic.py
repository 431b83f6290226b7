"""The drafters that draft="auto" tries for a model, best first."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from leadout.checkpoints import Checkpoint
from leadout.checkpoints.heads import has_mtp_head, heads_beside
from leadout.checkpoints.hub import HubRepo
from leadout.loading.families import assistant_for

OWN_HEAD = "its own head"
# A repository is listed only for these, or every start of a cached model would use the network.
_WITH_SIDE_FILES = ("gemma4_text", "qwen3_5_text", "qwen3_5_moe_text")
# How checkpoints of any architecture show that they ship layers for predicting several tokens.
_OWN_HEAD_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_OWN_HEAD_TENSORS = re.compile(r"(^|\.)(mtp|mtp_layers|nextn|medusa_head)\.")


def heads_for(checkpoint: Checkpoint, download: bool) -> Iterator[str]:
    """OWN_HEAD, or names that `open_checkpoint` takes. Each is looked for only if needed."""
    if has_mtp_head(checkpoint):
        yield OWN_HEAD
    assistant = assistant_for(checkpoint.text_config)
    if checkpoint.weights_on_disk():
        is_likely = checkpoint.text_config.get("model_type") in _WITH_SIDE_FILES
        is_cached = bool(assistant and HubRepo(assistant, download=False).snapshots())
        yield from heads_beside(checkpoint, lambda: download and is_likely and not is_cached)
    if assistant:
        yield assistant


def ships_head(config: Mapping[str, Any], checkpoint: Checkpoint | None) -> bool:
    """Whether a loaded model came with a multi-token head, even one that leadout cannot run."""
    if checkpoint:
        return any(map(_OWN_HEAD_TENSORS.search, checkpoint.tensor_names))
    return any(map(config.get, _OWN_HEAD_KEYS))

"""The drafters that draft="auto" tries for a model, best first."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from leadout.checkpoints import Checkpoint
from leadout.checkpoints.heads import has_mtp_head, heads_beside
from leadout.checkpoints.hub import HubRepo
from leadout.loading.families import assistant_for, general_draft_for, sibling_for

OWN_HEAD = "its own head"
# Only these models' GGUF repositories are known to hold heads, so only theirs are listed.
_WITH_SIDE_FILES = ("gemma4_text", "qwen3_5_text", "qwen3_5_moe_text")
# How checkpoints of any architecture show that they ship layers for predicting several tokens.
_OWN_HEAD_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
_OWN_HEAD_TENSORS = re.compile(r"(^|\.)(mtp|mtp_layers|nextn|medusa_head)\.")


@dataclass(frozen=True)
class Candidate:
    name: str  # OWN_HEAD, or what `open_checkpoint` takes
    is_general: bool = False  # it has other tokens than the target, and may not pay at all


def candidates(
    config: Mapping[str, Any],
    parameters: int,
    weight_bytes: int,
    native: Checkpoint | None,
    may_download: Callable[[], bool],
) -> Iterator[Candidate]:
    """Each is looked for only when it is needed. `native` is the target's checkpoint if it runs on
    the native backend, which heads and the general draft need."""
    if native:
        yield from map(Candidate, _heads(native, may_download))
    if sibling := sibling_for(config, parameters, weight_bytes):
        yield Candidate(sibling)
    if native and (general := general_draft_for(config, parameters)):
        yield Candidate(general, is_general=True)


def _heads(checkpoint: Checkpoint, may_download: Callable[[], bool]) -> Iterator[str]:
    if has_mtp_head(checkpoint):
        yield OWN_HEAD
    assistant = assistant_for(checkpoint.text_config)

    def should_list() -> bool:
        is_likely = checkpoint.text_config.get("model_type") in _WITH_SIDE_FILES
        is_cached = assistant and HubRepo(assistant, download=False).snapshots()
        return is_likely and not is_cached and may_download()

    if checkpoint.weights_on_disk():
        yield from heads_beside(checkpoint, should_list)
    if assistant:
        yield assistant


def ships_head(config: Mapping[str, Any], checkpoint: Checkpoint | None) -> bool:
    """Whether a loaded model came with a multi-token head, even one that leadout cannot run."""
    if checkpoint:
        return any(map(_OWN_HEAD_TENSORS.search, checkpoint.tensor_names))
    return any(map(config.get, _OWN_HEAD_KEYS))

"""Puts a head on a loaded target."""

from dataclasses import dataclass
from typing import cast

from leadout.backends.native.heads import HEADS
from leadout.backends.native.heads.base import HeadTarget
from leadout.backends.native.heads.eagle3 import Eagle3Head, HeadShape
from leadout.backends.native.model import NativeModel
from leadout.backends.native.shortlist import Trimming
from leadout.backends.native.weights import Weights
from leadout.cache.hidden_states import Tappable
from leadout.checkpoints import Checkpoint
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint
from leadout.checkpoints.heads import MtpPart, head_kind
from leadout.engine.inputs import Target
from leadout.errors import LeadoutError
from leadout.loading.memory import require_memory
from leadout.model import abilities
from leadout.speculation.drafters.head import HeadDrafter
from leadout.speculation.drafters.protocol import DeclaredDrafter


@dataclass(frozen=True)
class AttachedHead:
    drafter: DeclaredDrafter
    label: str
    weight_format: str
    weight_bytes: int
    is_models_own: bool = False


def tappable(target: Target) -> Tappable:
    model = target.model
    if not abilities(model).layers:
        raise LeadoutError(
            f"{target.name} cannot take a head, which needs a decoder-only model that can verify "
            "drafts; use a smaller model as the draft, which `leadout train distill` can tune"
        )
    return cast(Tappable, model)


def attach_head(checkpoint: Checkpoint, target: Target, trimming: Trimming) -> AttachedHead:
    kind = head_kind(checkpoint)
    assert kind is not None
    if not isinstance(target.model, NativeModel):
        if kind != "eagle3" or isinstance(checkpoint, GgufCheckpoint):
            raise LeadoutError(
                f"{checkpoint.name} is a head that needs the native backend, and {target.name} "
                "runs on torch; leave out backend, or choose another draft"
            )
        return _on_torch(checkpoint, target)
    tappable(target)
    head = HEADS[kind](checkpoint, HeadTarget(target.name, target.model, trimming))
    # A side file repeats the model's embeddings and output layer, which are not loaded again.
    stored = MtpPart(checkpoint) if kind == "mtp" else checkpoint
    device = target.model.kernels
    require_memory(
        stored, trimming.weights, "draft_weights", None if device.name == "cpu" else device
    )
    weights = Weights(stored, device, trimming.weights, keep_quantized=True)
    drafter = head.load(weights)
    weights.finish()
    size = weights.nbytes + head.output.nbytes
    return AttachedHead(drafter, head.label, weights.main_format, size, head.is_models_own)


def _on_torch(checkpoint: Checkpoint, target: Target) -> AttachedHead:
    from leadout.backends.torch.eagle3 import TorchHead
    from leadout.backends.torch.model import TorchModel

    model = tappable(target)
    assert isinstance(model, TorchModel)
    shape = HeadShape.of(checkpoint, model.layers)
    shape.require_fit(checkpoint, target.name, model.width)
    head = TorchHead(checkpoint, shape, model)
    drafter = HeadDrafter(head, shape.reads, model.tap(shape.reads))
    return AttachedHead(drafter, Eagle3Head.label, head.weight_format, head.weight_bytes)

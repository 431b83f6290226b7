"""Puts a head on a loaded target."""

from leadout.backends.base import describe
from leadout.backends.native.eagle3 import EMBEDDING, HeadShape, NativeHead
from leadout.backends.native.model import NativeModel
from leadout.cache.hidden_states import Tappable
from leadout.checkpoints import Checkpoint
from leadout.engine.inputs import Target
from leadout.errors import LeadoutError
from leadout.loading.memory import require_memory
from leadout.speculation.drafters.head import Head, HeadDrafter


def tappable(target: Target) -> Tappable:
    """A recorded graph gives no hidden states, so on a GPU the target does without from here on."""
    target.model = model = describe(target.model).for_heads() or target.model
    if not (isinstance(model, Tappable) and model.layers):
        raise LeadoutError(
            f"{target.name} cannot take a head, which needs a decoder-only model that can verify "
            "drafts; use a smaller model as the draft, which `leadout train distill` can tune"
        )
    return model


def attach_head(checkpoint: Checkpoint, target: Target, weights: str | None) -> HeadDrafter:
    model = tappable(target)
    shape = HeadShape(checkpoint.config, checkpoint.name, model.layers)
    embeds = shape.width == model.width or EMBEDDING in checkpoint
    if shape.target_width != model.width or not embeds:
        raise LeadoutError(
            f"{checkpoint.name} is a head for a model {shape.target_width} wide, and {target.name} "
            f"is {model.width} wide; use its own target, or run `leadout train head`"
        )
    head: Head
    if isinstance(model, NativeModel):
        require_memory(checkpoint, weights, "draft_weights")
        head = NativeHead(checkpoint, shape, model.embedding, model.cpu, weights)
    else:
        from leadout.backends.torch.eagle3 import TorchHead
        from leadout.backends.torch.model import TorchModel

        assert isinstance(model, TorchModel)
        head = TorchHead(checkpoint, shape, model)
    return HeadDrafter(head, shape.reads, model.tap(shape.reads))

"""Turns `draft=` into drafters."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from leadout.api.families import sibling_for
from leadout.api.memory import require_memory
from leadout.checkpoints import Checkpoint, open_checkpoint
from leadout.drafters.lookup import LookupDrafter
from leadout.drafters.model import ModelDrafter
from leadout.drafters.ngram import is_table, load_table
from leadout.drafters.protocol import Drafter
from leadout.errors import LeadoutError
from leadout.kernels import Cpu
from leadout.models.native import NativeModel, read_architecture
from leadout.models.protocol import Model
from leadout.models.weights import estimate_bytes
from leadout.settings import LoadSettings
from leadout.text import Tokenizer

DraftChoice = str | os.PathLike[str] | Drafter | Model | None

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class Drafts:
    drafters: Sequence[Drafter]  # cheapest first
    description: str
    weight_bytes: int = 0


@dataclass(frozen=True)
class DraftLoader:
    """Loads drafts for one target."""

    target: Checkpoint | None  # None for a user's own model
    tokenizer: Tokenizer
    settings: LoadSettings
    cpu: Cpu

    def load(self, draft: DraftChoice) -> Drafts:
        if draft is None:
            return Drafts((), "none")
        if isinstance(draft, type):
            raise LeadoutError(f"draft is the class {draft.__name__}; pass an instance of it")
        if isinstance(draft, Drafter):
            return Drafts([draft], type(draft).__name__)
        if isinstance(draft, Model):
            return _with_lookup(draft, type(draft).__name__)
        if not isinstance(draft, str | os.PathLike):
            raise LeadoutError(
                f"draft cannot be a {type(draft).__name__}; pass auto, lookup, None, a model's id "
                "or path, an n-gram table's path, or an object with a propose() method"
            )
        if draft == "auto":
            return self._automatic()
        if draft == "lookup":
            return Drafts([LookupDrafter()], "lookup")
        path = Path(os.path.expanduser(draft))  # noqa: PTH111 - Path's raises for an unknown user
        if is_table(path):
            table = load_table(path, self.tokenizer)
            return Drafts([table], f"{os.fspath(draft)} ({table.order}-gram table)", table.nbytes)
        return self._model(open_checkpoint(draft))

    def _automatic(self) -> Drafts:
        target = self.target
        if target is None:
            return self.load("lookup")
        held = estimate_bytes(target, self.settings.weights)
        if not (sibling := sibling_for(target.config, target.parameter_count, held)):
            return self.load("lookup")
        try:
            checkpoint = open_checkpoint(sibling, download=not target.is_local)
        except LeadoutError as error:
            if target.is_local:
                log.warning("drafting by lookup; --draft %s would fetch a better draft", sibling)
            else:
                log.warning("drafting by lookup, as %s cannot be had: %s", sibling, error)
            return self.load("lookup")
        try:
            return self._model(checkpoint)
        except LeadoutError as error:
            log.warning("drafting by lookup, as %s cannot be used: %s", sibling, error)
            return self.load("lookup")

    def _model(self, checkpoint: Checkpoint) -> Drafts:
        has_encoder = self.target is not None and read_architecture(self.target).has_encoder
        if read_architecture(checkpoint).has_encoder != has_encoder:
            raise LeadoutError(
                f"{checkpoint.name} cannot draft for this model, as only one of the two is an "
                "encoder-decoder; choose a draft of the same family, or lookup"
            )
        if not self.tokenizer.same_tokens(checkpoint.tokenizer()):
            raise LeadoutError(
                f"{checkpoint.name} cannot draft for this model, as its tokenizer has other "
                "tokens; choose a draft of the same family, or lookup"
            )
        weights = None if self.settings.draft_weights == "stored" else self.settings.draft_weights
        require_memory(checkpoint, weights, "draft_weights")
        model = NativeModel(
            checkpoint, self.cpu, weights=weights, keep_quantized=True, cache=self.settings.cache
        )
        name = f"{checkpoint.name} ({model.weight_format})"
        return _with_lookup(model, name, model.weight_bytes)


def _with_lookup(model: Model, name: str, weight_bytes: int = 0) -> Drafts:
    return Drafts([LookupDrafter(), ModelDrafter(model)], f"{name} and lookup", weight_bytes)

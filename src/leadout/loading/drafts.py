"""Turns `draft=` into drafters."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from leadout.backends.native.heads.base import MAX_PADDING
from leadout.backends.native.model import NativeModel, read_architecture
from leadout.backends.native.shortlist import ShortlistedModel, Trimming
from leadout.checkpoints import Checkpoint, open_checkpoint
from leadout.checkpoints.gguf_checkpoint import GgufCheckpoint
from leadout.checkpoints.heads import MtpPart, has_mtp_head, is_head
from leadout.checkpoints.hub import HubRepo, NotCachedError, repo_id_of
from leadout.checkpoints.provenance import check_stamp
from leadout.engine.inputs import Target
from leadout.errors import LeadoutError
from leadout.kernels import CpuDevice
from leadout.loading import backends, devices
from leadout.loading.automatic import OWN_HEAD, Candidate, candidates, ships_head
from leadout.loading.heads import attach_head
from leadout.model import Model, abilities, describe
from leadout.sampling.token_rules import TokenRules
from leadout.settings import LoadSettings
from leadout.speculation.drafters.lookup import LookupDrafter
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.ngram import NgramDrafter, is_table, load_table
from leadout.speculation.drafters.protocol import DeclaredDrafter, Drafter, Drafts, UserDrafter
from leadout.speculation.drafters.recycling import RecyclingDrafter
from leadout.text import Tokenizer

DraftChoice = str | os.PathLike[str] | Drafter | Model | Any | None  # Any: a transformers model
COARSE_FORMATS = ("Q2", "Q3", "Q4", "IQ4", "MXFP4")  # of four bits or fewer

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class TargetFacts:
    """What the choice of a draft depends on."""

    config: Mapping[str, Any]
    parameters: int
    weight_bytes: int
    is_local: bool
    has_encoder: bool
    rolls_back: bool
    device: str
    signature: Callable[[], str]  # what a trained draft knows its target by
    loaded: Target
    checkpoint: Checkpoint | None = None  # None for a model that was in memory


@dataclass(frozen=True)
class DraftLoader:
    """Loads drafts for one target."""

    target: TargetFacts | None  # None for a user's own model
    tokenizer: Tokenizer
    settings: LoadSettings
    cpu: CpuDevice

    def load(self, draft: DraftChoice) -> Drafts:
        drafts = self._load(draft)
        has_table = any(isinstance(drafter, NgramDrafter) for drafter in drafts.drafters)
        if self.settings.draft_weights and (has_table or not drafts.weight_bytes):
            log.warning("draft_weights has nothing to act on in the draft %s", drafts.description)
        return drafts

    def _load(self, draft: DraftChoice) -> Drafts:
        if draft is None:
            return Drafts((), "none")
        if self.target and not self.target.rolls_back:
            if draft != "auto":
                log.warning("the draft is not loaded, as this model cannot verify drafts")
            return self._load(None)
        if isinstance(draft, type):
            raise LeadoutError(f"draft is the class {draft.__name__}; pass an instance of it")
        if isinstance(draft, Drafter):
            declared = draft if isinstance(draft, DeclaredDrafter) else UserDrafter(draft)
            return Drafts([declared], type(draft).__name__)
        if backends.is_transformers(draft, "PreTrainedModel"):
            return self._from_module(draft)
        if isinstance(draft, Model):
            return self._from_model(draft, type(draft).__name__)
        if not isinstance(draft, str | os.PathLike):
            raise LeadoutError(
                f"draft cannot be a {type(draft).__name__}; pass auto, lookup, None, a model or "
                "its id or path, an n-gram table's path, or an object with a propose() method"
            )
        if draft == "auto":
            return self._automatic()
        if draft == "lookup":
            return Drafts([LookupDrafter()], "lookup")
        path = Path(os.path.expanduser(draft))  # noqa: PTH111 - Path's raises for an unknown user
        if is_table(path):
            table = load_table(path, self.tokenizer)
            return Drafts([table], f"{os.fspath(draft)} ({table.order}-gram table)", table.nbytes)
        checkpoint = open_checkpoint(draft)
        check_stamp(checkpoint, self.target.signature if self.target else None)
        if is_head(checkpoint):
            return self._from_head(checkpoint)
        return self._from_checkpoint(checkpoint, checkpoint.tokenizer())

    def _automatic(self) -> Drafts:
        """The first candidate that loads. Each one that does not gets a note."""
        if (target := self.target) is None:
            return self._load("lookup")
        native = target.checkpoint if self._is_native else None
        if not (native and has_mtp_head(native)) and ships_head(target.config, target.checkpoint):
            log.warning(
                "%s ships its own multi-token head, which goes unused: only Qwen3.5's runs, on "
                "the native backend",
                target.loaded.name,
            )

        @cache
        def may_download() -> bool:
            """A cached model must start at once, even if the hub does not answer."""
            name = target.loaded.name
            return not target.is_local and HubRepo(repo_id_of(name), download=True).answers()

        sizes = target.parameters, target.weight_bytes
        for candidate in candidates(target.config, *sizes, native, may_download):
            if candidate.is_general and self._is_all_on_gpu:
                continue  # on a GPU, recycling's wide trees cost far less than this draft's passes
            try:
                return self._from_candidate(candidate, target, may_download)
            except LeadoutError as error:
                if target.is_local and isinstance(error, NotCachedError):
                    log.warning(
                        "--draft %s would fetch a better draft for this model", candidate.name
                    )
                else:
                    log.warning(
                        "drafting without %s, which cannot be used: %s", candidate.name, error
                    )
        if native is None:  # on torch, copying every row's logits for recycling would not pay
            return self._load("lookup")
        return Drafts([RecyclingDrafter(), LookupDrafter()], "token recycling and lookup")

    def _from_candidate(
        self, candidate: Candidate, target: TargetFacts, may_download: Callable[[], bool]
    ) -> Drafts:
        if candidate.name == OWN_HEAD and target.checkpoint:
            return self._from_head(MtpPart(target.checkpoint), "its own MTP head")
        try:
            checkpoint = open_checkpoint(candidate.name, download=False)
        except NotCachedError:
            if not may_download():
                raise NotCachedError("it is not cached, and the hub is out of reach") from None
            checkpoint = open_checkpoint(candidate.name)
        if is_head(checkpoint):
            return self._from_head(checkpoint)
        tokenizer = checkpoint.tokenizer()
        if not (candidate.is_general or self.tokenizer.same_tokens(tokenizer)):
            raise LeadoutError("its tokenizer has other tokens")
        drafts = self._from_checkpoint(checkpoint, tokenizer)
        if candidate.is_general:
            drafts.drafters[-1].optional = True
        return drafts

    def _from_checkpoint(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> Drafts:
        """A draft runs beside its target. Beside torch on the CPU, the kernels are fastest."""
        settings, device = self.settings, self.target.device if self.target else "cpu"
        target = self.target and self.target.loaded.model
        kernels = target.kernels if isinstance(target, NativeModel) else None
        beside_torch = not kernels and devices.names_gpu(device)
        model: Model
        if (not beside_torch or isinstance(checkpoint, GgufCheckpoint)) and backends.is_native(
            checkpoint, settings
        ):
            self._require_kind(checkpoint.name, read_architecture(checkpoint).has_encoder)
            model = devices.load_draft(
                checkpoint, kernels or self.cpu, self.cpu, self._weights, settings
            )
        else:
            backends.require_torch(f"{checkpoint.name}, whose architecture is not native,")
            from leadout.backends.torch.opening import model_class

            self._require_kind(checkpoint.name, model_class(checkpoint)[1].is_encoder_decoder)
            self._refuse_int4(checkpoint.name)
            backends.set_torch_threads(settings.threads)
            model = backends.adapt(
                backends.open_on_torch(checkpoint, device if beside_torch else settings.device)
            )
        config = {**checkpoint.config, **checkpoint.generation_config}
        return self._loaded(model, checkpoint.name, tokenizer, config)

    def _from_head(self, checkpoint: Checkpoint, name: str | None = None) -> Drafts:
        if self.target is None:
            raise LeadoutError(
                f"{checkpoint.name} is a head, and cannot read a model of your own; "
                "choose another draft"
            )
        if not self._is_native:
            self._refuse_int4(checkpoint.name)
        head = attach_head(checkpoint, self.target.loaded, self._trimming)
        described = name or f"the {head.label} head {checkpoint.name}"
        description = f"{described} ({head.weight_format}) and lookup"
        drafters = self._with_lookup(head.drafter)
        return Drafts(drafters, description, head.weight_bytes, head.is_models_own)

    def _from_module(self, module: Any) -> Drafts:
        from leadout.backends.torch.in_memory import name_of, own_tokenizer

        self._require_kind(name := name_of(module), module.config.is_encoder_decoder)
        self._refuse_int4(name)
        model, tokenizer = backends.adapt(module), own_tokenizer(module)
        if tokenizer is None and abs(model.vocab_size - self.tokenizer.size) > MAX_PADDING:
            raise LeadoutError(
                f"{name} has other tokens than this model, and its tokenizer was not found; "
                "pass the draft's id or folder instead"
            )
        return self._loaded(model, name, tokenizer, module.generation_config.to_dict())

    def _loaded(
        self, model: Any, name: str, tokenizer: Tokenizer | None, config: Mapping[str, Any]
    ) -> Drafts:
        if tokenizer is None or self.tokenizer.same_tokens(tokenizer):
            trimmed = self._trimmed(model)
            size = model.weight_bytes + (trimmed.output.nbytes if trimmed else 0)
            return self._from_model(model, f"{name} ({model.weight_format})", size, trimmed)
        from leadout.speculation.drafters.bridge import BridgeDrafter

        _require_rollback(model, name)
        rules = TokenRules.from_config(config, model.vocab_size, self._has_encoder, name)
        bridge = BridgeDrafter(model, tokenizer, self.tokenizer, decoder_start=rules.decoder_start)
        description = f"{name} ({model.weight_format}, through text) and lookup"
        return Drafts(self._with_lookup(bridge), description, model.weight_bytes)

    def _from_model(
        self, model: Model, name: str, size: int = 0, trimmed: ShortlistedModel | None = None
    ) -> Drafts:
        _require_rollback(model, name)
        drafter = ModelDrafter(model, trimmed, whole_text=describe(model).backend != "native")
        return Drafts(self._with_lookup(drafter), f"{name} and lookup", size)

    def _with_lookup(self, drafter: DeclaredDrafter) -> list[DeclaredDrafter]:
        """Where rows are cheap, recycling fills those that the other two leave."""
        recycling = [RecyclingDrafter(needs_cheap_rows=True)] if self._is_native else []
        return [*recycling, LookupDrafter(), drafter]

    @property
    def _is_native(self) -> bool:
        return self.target is not None and describe(self.target.loaded.model).backend == "native"

    def _trimmed(self, model: Model) -> ShortlistedModel | None:
        if not (self.target and isinstance(model, NativeModel)):
            return None
        if not (self._trimming.applies_to(model.output_layer) and (headless := model.headless())):
            return None
        return ShortlistedModel(
            headless, self._trimming.output_layer(model.kernels, model.output_layer)
        )

    @property
    def _is_all_on_gpu(self) -> bool:
        model = self.target and self.target.loaded.model
        return isinstance(model, NativeModel) and model.device != "cpu" and not model.is_split

    @property
    def _trimming(self) -> Trimming:
        assert self.target is not None
        size = self.target.loaded.model.vocab_size
        return Trimming(self.tokenizer.vocabulary, size, self._weights)

    @property
    def _weights(self) -> str | None:
        """A draft's errors cost only speed. Beside a 4-bit target, its time costs more."""
        if asked := self.settings.draft_weights:
            return None if asked == "stored" else asked
        held = self.target and describe(self.target.loaded.model).weight_format
        return "int4" if held and held.startswith(COARSE_FORMATS) else "int8"

    @property
    def _has_encoder(self) -> bool:
        return self.target is not None and self.target.has_encoder

    def _require_kind(self, name: str, has_encoder: bool) -> None:
        if has_encoder != self._has_encoder:
            raise LeadoutError(
                f"{name} cannot draft for this model, as only one of the two is an "
                "encoder-decoder; choose a draft of the same family, or lookup"
            )

    def _refuse_int4(self, name: str) -> None:
        if self.settings.draft_weights == "int4":
            raise LeadoutError(
                f"draft_weights=int4 needs the native backend, and {name} runs on torch; "
                "leave it out"
            )


def _require_rollback(model: Model, name: str) -> None:
    if not abilities(model).rolls_back:
        raise LeadoutError(
            f"{name} cannot draft, as its state cannot roll back; choose another draft, or lookup"
        )

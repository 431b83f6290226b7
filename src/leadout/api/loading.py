"""From a model's name to an LLM."""

import logging
import os
from typing import Any

from leadout.api.drafts import DraftChoice, DraftLoader
from leadout.api.llm import LLM, Target
from leadout.api.memory import require_memory
from leadout.checkpoints import open_checkpoint
from leadout.errors import LeadoutError
from leadout.kernels import open_cpu
from leadout.models.native import NativeModel, read_architecture
from leadout.models.protocol import Model
from leadout.sampling.token_rules import TokenRules
from leadout.settings import LoadSettings, from_keywords

log = logging.getLogger("leadout")


def load(
    model: str | os.PathLike[str] | Model,
    draft: DraftChoice = "auto",
    *,
    tokenizer: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> LLM:
    """Load a model from a hub id, a folder, a GGUF file, `repo:Q4_K_M` or `ollama:name:tag`.

    `draft` is "auto", "lookup", None, a model, an n-gram table, or your own Drafter.
    A Model of your own needs `tokenizer`: the id or folder of a model that has its tokens.
    The settings are weights, draft_weights, cache, backend, threads and context.
    """
    checked = from_keywords(LoadSettings, settings)
    target, loader = load_target(model, checked, tokenizer)
    drafts = loader.load(draft)
    log.info("draft: %s", drafts.description)
    if checked.draft_weights != LoadSettings.draft_weights and not drafts.weight_bytes:
        log.warning("draft_weights has nothing to act on, as no draft model is loaded")
    return LLM(target, drafts)


def load_target(
    model: str | os.PathLike[str] | Model,
    settings: LoadSettings,
    tokenizer: str | os.PathLike[str] | None = None,
) -> tuple[Target, DraftLoader]:
    """The target alone, and the means to load any number of drafts for it."""
    if not isinstance(tokenizer, str | os.PathLike | None):
        raise LeadoutError(
            f"tokenizer cannot be a {type(tokenizer).__name__}; pass a model's id or folder"
        )
    cpu = open_cpu(settings.threads)
    if isinstance(model, Model):
        if tokenizer is None:
            raise LeadoutError("a model of your own needs tokenizer=, a model's id or folder")
        if settings.weights or settings.context or settings.cache != "f16":
            raise LeadoutError(
                "weights, cache and context are up to your own model; leave them out"
            )
        text = open_checkpoint(tokenizer).tokenizer()
        ids = {"eos_token_id": text.eos_id, "bos_token_id": text.bos_id}
        rules = TokenRules.from_config(ids, model.vocab_size, False, type(model).__name__)
        return Target(type(model).__name__, model, text, rules), DraftLoader(
            None, text, settings, cpu
        )
    if not isinstance(model, str | os.PathLike):
        raise LeadoutError(
            f"model cannot be a {type(model).__name__}; pass a hub id, a path or a leadout.Model"
        )

    checkpoint = open_checkpoint(model)
    plan = read_architecture(checkpoint)
    text = (checkpoint if tokenizer is None else open_checkpoint(tokenizer)).tokenizer()
    # As in transformers, a generation config replaces what the model's config says of tokens.
    ids = {"eos_token_id": text.eos_id, "bos_token_id": text.bos_id}
    for config in (checkpoint.config, checkpoint.generation_config):
        ids |= {key: value for key, value in config.items() if value is not None}
    rules = TokenRules.from_config(ids, plan.vocab_size, plan.has_encoder, checkpoint.name)
    require_memory(checkpoint, settings.weights, "weights")
    native = NativeModel(
        checkpoint, cpu, weights=settings.weights, cache=settings.cache, context=settings.context
    )
    return Target(checkpoint.name, native, text, rules), DraftLoader(
        checkpoint, text, settings, cpu
    )

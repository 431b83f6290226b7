"""From a model's name to an LLM."""

import hashlib
import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from leadout.backends.native.model import read_architecture
from leadout.backends.native.weights import estimate_bytes
from leadout.checkpoints import Checkpoint, open_checkpoint
from leadout.checkpoints.digest import ModelFile, digest_of
from leadout.checkpoints.heads import is_head
from leadout.checkpoints.provenance import signature_of
from leadout.engine.inputs import Target
from leadout.engine.receipt import Formats
from leadout.errors import LeadoutError
from leadout.kernels import CpuDevice, open_cpu
from leadout.llm import LLM
from leadout.loading import backends, devices
from leadout.loading.drafts import DraftChoice, DraftLoader, TargetFacts
from leadout.model import Model, abilities
from leadout.sampling.token_rules import TokenRules
from leadout.settings import LoadSettings, from_keywords
from leadout.text import Tokenizer

# Any stands for transformers' models and tokenizers, as it may not be installed.
ModelChoice = str | os.PathLike[str] | Model | Any
TokenizerChoice = str | os.PathLike[str] | Any | None

log = logging.getLogger("leadout")


@dataclass(frozen=True)
class _ChosenTokenizer:
    """A tokenizer, and what stands for it in the model's digest."""

    tokenizer: Tokenizer
    files: Sequence[ModelFile] = ()
    digest_line: str = ""  # for a tokenizer that has no files


def load(
    model: ModelChoice,
    draft: DraftChoice = "auto",
    *,
    tokenizer: TokenizerChoice = None,
    **settings: Any,
) -> LLM:
    """Load a model from a hub id, a folder, a GGUF file, `repo:Q4_K_M` or `ollama:name:tag`, or
    take a transformers model that is in memory.

    `draft` is "auto", "lookup", None, a model, a head, an n-gram table, or your own Drafter.
    `tokenizer` is a transformers tokenizer, or the id or folder of a model that has the same
    tokens. A Model of your own needs it.
    The settings are weights, draft_weights, cache, backend, device, gpu_memory, threads and
    context.
    """
    checked = from_keywords(LoadSettings, settings)
    target, loader = load_target(model, checked, tokenizer, draft)
    drafts = loader.load(draft)
    log.info("draft: %s", drafts.description)
    return LLM(target, drafts)


def load_target(
    model: ModelChoice,
    settings: LoadSettings,
    tokenizer: TokenizerChoice = None,
    draft: DraftChoice = "auto",
) -> tuple[Target, DraftLoader]:
    """The target alone, and the means to load any number of drafts for it. On a GPU, it leaves
    room for `draft`."""
    given, cpu = _given_tokenizer(tokenizer), open_cpu(settings.threads)
    text = given.tokenizer if given else None
    facts: TargetFacts | None = None
    if isinstance(model, str | os.PathLike):
        target, facts = _from_checkpoint(model, given, settings, cpu, draft)
    elif backends.is_transformers(model, "PreTrainedModel"):
        target, facts = _from_module(model, text, settings)
    elif isinstance(model, Model):
        target = _from_own(model, text, settings)
    else:
        raise LeadoutError(
            f"model cannot be a {type(model).__name__}; "
            "pass a hub id, a path, a transformers model or a leadout.Model"
        )
    if settings.gpu_memory and not (abilities(target.model).native and devices.tries_gpu(settings)):
        log.warning("gpu_memory has nothing to act on, as leadout's kernels use no GPU here")
    if not abilities(target.model).rolls_back:
        log.warning("%s keeps a state that cannot roll back, so it decodes plainly", target.name)
    return target, DraftLoader(facts, target.tokenizer, settings, cpu)


def _from_checkpoint(
    name: str | os.PathLike[str],
    given: _ChosenTokenizer | None,
    settings: LoadSettings,
    cpu: CpuDevice,
    draft: DraftChoice,
) -> tuple[Target, TargetFacts]:
    checkpoint = open_checkpoint(name, with_tokenizer=given is None)
    if is_head(checkpoint):
        raise LeadoutError(f"{checkpoint.name} is a head; pass it as the draft of its target")
    backend = backends.choose_backend(checkpoint, settings)
    chosen = given or _tokenizer_of(checkpoint)
    text = chosen.tokenizer
    configs = checkpoint.text_config, checkpoint.config, checkpoint.generation_config
    model: Model
    if backend == "native":
        plan = read_architecture(checkpoint)
        has_encoder = plan.has_encoder
        rules = _rules(checkpoint.name, text, plan.vocab_size, has_encoder, *configs)
        native = devices.load_target(checkpoint, settings, cpu, draft)
        model, device = native, native.device
    else:
        backends.set_torch_threads(settings.threads)
        module = backends.open_on_torch(checkpoint, settings.device, settings.cache == "f32")
        model, device = backends.adapt(module, settings.context), str(module.device)
        has_encoder = module.config.is_encoder_decoder
        rules = _rules(checkpoint.name, text, model.vocab_size, has_encoder, *configs)
        if settings.backend == "auto":
            _mention_rounding(checkpoint.name, device)
    digest = partial(_digest, checkpoint, chosen)
    formats = Formats(settings.weights, settings.cache) if backend == "native" else None
    facts = TargetFacts(
        config=checkpoint.config,
        parameters=checkpoint.parameter_count,
        weight_bytes=estimate_bytes(checkpoint, settings.weights),
        is_local=checkpoint.is_local,
        has_encoder=has_encoder,
        rolls_back=abilities(model).rolls_back,
        device=device,
        signature=partial(signature_of, checkpoint),
        loaded=Target(checkpoint.name, model, text, rules, digest, formats),
        checkpoint=checkpoint,
    )
    return facts.loaded, facts


def _from_module(
    module: Any, text: Tokenizer | None, settings: LoadSettings
) -> tuple[Target, TargetFacts]:
    """The caller's model is used as it is: never moved, cast or changed."""
    from leadout.backends.torch import in_memory

    if settings.backend == "native":
        raise LeadoutError(
            "backend=native cannot run a transformers model; pass its id or folder instead"
        )
    backends.refuse_quantizing(settings)
    in_memory.require_as_asked(module, settings.device, float32=settings.cache == "f32")
    name, device = in_memory.name_of(module), str(module.device)
    if (text := text or in_memory.own_tokenizer(module)) is None:
        raise LeadoutError(f"no tokenizer was found for {name}; pass its own as tokenizer=")
    if settings.threads:
        backends.set_torch_threads(settings.threads)
    model = backends.adapt(module, settings.context)
    config, has_encoder = module.config.to_dict(), module.config.is_encoder_decoder
    generation = module.generation_config.to_dict()
    rules = _rules(name, text, model.vocab_size, has_encoder, config, generation)
    if settings.backend == "auto":
        _mention_rounding(name, device)
    facts = TargetFacts(
        config=config,
        parameters=module.num_parameters(),
        weight_bytes=module.get_memory_footprint(),
        is_local=True,
        has_encoder=has_encoder,
        rolls_back=abilities(model).rolls_back,
        device=device,
        signature=partial(in_memory.signature_of, module),
        loaded=Target(name, model, text, rules),
    )
    return facts.loaded, facts


def _from_own(model: Model, text: Tokenizer | None, settings: LoadSettings) -> Target:
    if text is None:
        raise LeadoutError("a model of your own needs tokenizer=, a model's id or folder")
    for option in ("weights", "cache", "context", "backend", "device", "gpu_memory"):
        if getattr(settings, option) != getattr(LoadSettings, option):
            raise LeadoutError(f"{option} is up to your own model; leave it out")
    name = type(model).__name__
    return Target(name, model, text, _rules(name, text, model.vocab_size, False))


def _given_tokenizer(tokenizer: TokenizerChoice) -> _ChosenTokenizer | None:
    if tokenizer is None:
        return None
    if isinstance(tokenizer, str | os.PathLike):
        return _tokenizer_of(open_checkpoint(tokenizer))
    if backends.is_transformers(tokenizer, "PreTrainedTokenizerBase"):
        from leadout.backends.torch.in_memory import convert_tokenizer

        return _in_memory(convert_tokenizer(tokenizer), tokenizer)
    raise LeadoutError(
        f"tokenizer cannot be a {type(tokenizer).__name__}; "
        "pass a model's id or folder, or a transformers tokenizer"
    )


def _tokenizer_of(checkpoint: Checkpoint) -> _ChosenTokenizer:
    return _ChosenTokenizer(checkpoint.tokenizer(), checkpoint.tokenizer_files)


def _in_memory(converted: Tokenizer, original: Any) -> _ChosenTokenizer:
    parts = original.backend_tokenizer.to_str(), original.special_tokens_map, original.chat_template
    hashed = hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()
    return _ChosenTokenizer(converted, digest_line=f"transformers {hashed}\n")


def _digest(checkpoint: Checkpoint, chosen: _ChosenTokenizer, afresh: bool) -> str:
    return digest_of([*checkpoint.model_files(), *chosen.files], afresh, chosen.digest_line)


def _rules(
    name: str, text: Tokenizer, vocab_size: int, has_encoder: bool, *configs: Mapping[str, Any]
) -> TokenRules:
    """As in transformers, a generation config replaces what the model's config says of tokens."""
    ids = {"eos_token_id": text.eos_id, "bos_token_id": text.bos_id}
    for config in configs:
        ids |= {key: value for key, value in config.items() if value is not None}
    rules = TokenRules.from_config(ids, vocab_size, has_encoder, name)
    # Many fine-tunes name the token that ends their turn only in the tokenizer's config.
    if rules.end and text.eos_id is not None and text.eos_id < vocab_size:
        return replace(rules, end=rules.end | {text.eos_id})
    return rules


def _mention_rounding(name: str, device: str) -> None:
    log.warning("%s runs on torch (%s), where the text may vary by rounding", name, device)

"""Reads what transformers' `generate` has prepared, and refuses what cannot be honoured."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from transformers.modeling_outputs import BaseModelOutput

from leadout.backends.native.heads.base import MAX_PADDING
from leadout.backends.torch.model import TorchModel, steady_context
from leadout.backends.torch.passes import CACHE_NAMES
from leadout.backends.torch.traits import Traits
from leadout.engine.llm_engine import LLMEngine
from leadout.errors import LeadoutError
from leadout.integrations.lookahead import logits_engine
from leadout.speculation.drafters.lookup import LookupDrafter
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import DeclaredDrafter

Encoded = Mapping[tuple[int, ...], Any]

# Options that change the search, the logits or the output in a way that the engine does not
# support.
REFUSED_SETTINGS = (
    "constraints",
    "force_words_ids",
    "dola_layers",
    "penalty_alpha",
    "use_mtp",
    "assistant_early_exit",
    "assistant_ensemble_weight",
    "output_attentions",
    "output_hidden_states",
)
READ_INPUTS = frozenset(
    {"attention_mask", "decoder_attention_mask", "position_ids", "encoder_outputs"}
)
HARMLESS_INPUTS = frozenset({"use_cache", "logits_to_keep"})

log = logging.getLogger("leadout")

# Finding what a model can do takes four trial passes, so the result is kept between calls.
_TRAITS: WeakKeyDictionary[Any, dict[object, Traits]] = WeakKeyDictionary()


def refuse_options(config: Any, inputs: Mapping[str, Any]) -> None:
    refused = [name for name in REFUSED_SETTINGS if getattr(config, name, None)]
    if (config.num_beams or 1) > 1:
        raise _refusal("num_beams above 1", "set num_beams=1")
    if config.cache_implementation == "quantized" or "offloaded" in str(
        config.cache_implementation
    ):
        refused.append(f"cache_implementation={config.cache_implementation}")
    for name, value in inputs.items():
        if name in CACHE_NAMES and not getattr(value, "_is_user_defined", isinstance(value, list)):
            continue  # the empty cache that `generate` made
        is_empty = value is None or (isinstance(value, Mapping) and not value)
        if not is_empty and name not in READ_INPUTS | HARMLESS_INPUTS:
            refused.append(name)
    if refused:
        raise _refusal(refused[0])


def checked_prompts(module: Any, ids: torch.Tensor, inputs: Mapping[str, Any]) -> list[list[int]]:
    """The decoder's tokens for each row, without their padding."""
    has_encoder = module.config.is_encoder_decoder
    mask = inputs.get("decoder_attention_mask" if has_encoder else "attention_mask")
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()
    if has_encoder and not real.all():
        raise _refusal("padding in decoder_attention_mask", "give decoder prompts of one length")
    if real.shape != ids.shape or not real[:, -1].all() or (real[:, :-1] > real[:, 1:]).any():
        raise _refusal("an attention_mask with zeros after a token", "pad on the left")
    positions = inputs.get("position_ids")
    if positions is not None and ((positions.to(ids.device) != real.cumsum(-1) - 1) & real).any():
        raise _refusal("position_ids")
    return [row[kept].tolist() for row, kept in zip(ids, real, strict=True)]


def sources_of(
    module: Any, ids: torch.Tensor, rows: int, inputs: Mapping[str, Any]
) -> tuple[Sequence[tuple[int, ...]], Encoded]:
    """The encoder's tokens for each row, and its output for each, as `generate` has run it."""
    if not module.config.is_encoder_decoder:
        return [()] * rows, {}
    if ids.is_floating_point() or (ids < 0).any():
        raise _refusal("an encoder's input other than input_ids", "pass input_ids")
    ids = ids.repeat_interleave(rows // len(ids), dim=0)
    mask, states = inputs.get("attention_mask"), inputs["encoder_outputs"][0]
    real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device).bool()
    sources = [tuple(row[kept].tolist()) for row, kept in zip(ids, real, strict=True)]
    return sources, {
        source: BaseModelOutput(last_hidden_state=state[kept.to(state.device)][None])
        for source, state, kept in zip(sources, states, real, strict=True)
    }


def engine_for(module: Any, assistant: Any, encoded: Encoded, longest: int) -> LLMEngine:
    steady = steady_context(module.config.get_text_config(decoder=True))
    if steady and longest > steady:
        raise _refusal(f"a length past {steady} on this model", "lower max_new_tokens")
    target = _adapted(module)
    target.encoded = encoded
    drafters: list[DeclaredDrafter] = [LookupDrafter()]
    if assistant is not None:
        draft = _adapted(assistant)
        if draft.has_encoder != target.has_encoder or not draft.rolls_back:
            raise _refusal(f"a {draft.name} as assistant_model for a {target.name}")
        if abs(draft.vocab_size - target.vocab_size) > MAX_PADDING:
            raise _refusal("an assistant_model with another tokenizer", "use leadout.load")
        drafters.append(ModelDrafter(draft))
    return logits_engine(target, drafters)


def _adapted(module: Any) -> TorchModel:
    known, config = _TRAITS.setdefault(module, {}), module.config
    state = module.training, module.dtype, module.device, config._attn_implementation
    key = *state, config.get_text_config(decoder=True).vocab_size
    model = TorchModel(module, traits=known.get(key))
    if key not in known and not model.rolls_back:
        log.warning("%s keeps a state that cannot roll back, so it decodes plainly", model.name)
    known[key] = model.traits
    return model


def _refusal(what: str, advice: str = "leave it out") -> LeadoutError:
    return LeadoutError(
        f"leadout.custom_generate cannot take {what}; {advice}, or leave out custom_generate"
    )

"""The drop-in's loop: the engine supplies logits, and each token is chosen as transformers does.

Logits processors, stopping criteria, the streamer and the random numbers see the whole batch, one
position at a time, and never a draft. So they may keep state, and behave as they do in `generate`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from leadout.engine.llm_engine import LLMEngine
from leadout.integrations.generate_call import (
    checked_prompts,
    engine_for,
    refuse_options,
    sources_of,
)
from leadout.integrations.lookahead import Row, look_ahead
from leadout.kernels import Floats, distribution
from leadout.sampling.sampler import Sampler
from leadout.sampling.token_rules import TokenRules
from leadout.settings import Settings


def generate(
    module: Any,
    assistant: Any,
    ids: torch.Tensor,
    encoder_ids: torch.Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    streamer: Any,
    draft_length: int | None,
    inputs: Mapping[str, Any],
) -> Any:
    refuse_options(config, inputs)
    prompts = checked_prompts(module, ids, inputs)
    sources, encoded = sources_of(module, encoder_ids, len(ids), inputs)
    room = (criteria.max_length or 2**30) - ids.shape[1]
    engine = engine_for(module, assistant, encoded, max(map(len, prompts)) + room)
    draws = Draws(config, (len(ids), engine.target.model.vocab_size), ids.device)
    rows = [
        Row(engine, prompt, source, _forecast(engine, config, draws, n, prompt, room, draft_length))
        for n, (prompt, source) in enumerate(zip(prompts, sources, strict=True))
    ]

    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw: Any = () if config.return_dict_in_generate and config.output_logits else None
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    # What follows the end of a row is padding, whose logits matter only if they are returned.
    skips_ended = pads and scores is None and raw is None
    latest = np.zeros((len(ids), engine.target.model.vocab_size), np.float32)
    ended = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    while not all(over := ended.tolist()):
        live = {n: row for n, row in enumerate(rows) if not (skips_ended and over[n])}
        look_ahead(engine, list(live.values()))
        for n, row in live.items():
            latest[n] = row.ahead[0]
        logits = torch.from_numpy(latest).to(ids.device, copy=True)
        processed = processors(ids, logits)
        scores = None if scores is None else (*scores, processed)
        raw = None if raw is None else (*raw, logits)
        tokens = draws.choose(processed)
        if pads:
            tokens = torch.where(ended, config._pad_token_tensor.to(ids.device), tokens)
        ids = torch.cat([ids, tokens[:, None]], dim=-1)
        ended |= criteria(ids, scores)
        if streamer is not None:
            streamer.put(tokens.cpu())
        chosen = tokens.tolist()
        for n, row in live.items():
            row.choose(chosen[n])

    if not config.return_dict_in_generate:
        return ids
    has_encoder = module.config.is_encoder_decoder
    output: Any = GenerateEncoderDecoderOutput if has_encoder else GenerateDecoderOnlyOutput
    return output(sequences=ids, scores=scores, logits=raw)


class Draws:
    """Chooses tokens as `generate` does, and predicts its random choices.

    torch samples by dividing probabilities by exponential noise. A copy of its generator gives
    that noise in advance, so drafts can be drawn with it, as under the coupled rule.
    """

    def __init__(self, config: Any, shape: tuple[int, int], device: torch.device) -> None:
        self._config, self._shape, self._device = config, shape, device
        self._noise: list[Floats] = []  # from the next token on
        self._written = 0
        if config.do_sample:
            self._generator = torch.Generator(device)
            self._generator.set_state(
                torch.get_rng_state()
                if device.type == "cpu"
                else torch.get_device_module(device).get_rng_state(device)
            )

    def choose(self, scores: torch.Tensor) -> torch.Tensor:
        if not self._config.do_sample:
            return scores.argmax(dim=-1)
        self._written += 1
        del self._noise[:1]
        return torch.multinomial(scores.softmax(dim=-1), num_samples=1).squeeze(1)

    def perturbed(self, row: int, written: int, logits: Floats) -> Floats:
        """The logits plus the noise that `generate` will use here, so the argmax is its sample."""
        while len(self._noise) <= written - self._written:
            noise = torch.empty(self._shape, dtype=torch.float32, device=self._device)
            self._noise.append(noise.exponential_(generator=self._generator).cpu().numpy())
        cuts, own = self._config, self._noise[written - self._written][row]
        temperature = cuts.temperature or 1.0
        probs = distribution(logits, temperature, cuts.top_k or 0, cuts.top_p or 1, cuts.min_p or 0)
        with np.errstate(divide="ignore"):
            perturbed: Floats = np.log(probs / own.clip(1e-30)) * np.float32(temperature)
        return perturbed


def _forecast(
    engine: LLMEngine,
    config: Any,
    draws: Draws,
    row: int,
    prompt: Sequence[int],
    room: int,
    draft_length: int | None,
) -> Sampler:
    """A sampler that predicts which token `generate` will choose, from the common settings."""

    def sampled(tokens: Sequence[int], logits: Floats) -> Floats:
        try:
            return draws.perturbed(row, len(tokens) - len(prompt), logits)
        except ValueError:  # nothing is left to sample, which the sampler deals with
            return logits

    settings = Settings(
        min_tokens=max(config.min_new_tokens or 0, 0),
        repetition_penalty=config.repetition_penalty or 1,
        logits_processors=[sampled] if config.do_sample else [],
        draft_length=draft_length,
    )
    ends = config._eos_token_tensor
    values = {
        "eos_token_id": None if ends is None else ends.tolist(),
        "suppress_tokens": [int(token) for token in config.suppress_tokens or ()],
    }
    size = engine.target.model.vocab_size
    room = max(min(room, engine.target.model.context_length - len(prompt)), 1)
    return Sampler(
        settings, TokenRules.from_config(values, size, False, ""), size, len(prompt), room
    )

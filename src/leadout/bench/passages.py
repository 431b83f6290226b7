"""A prompt with the target's own answer, to be read again one position at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from numpy.typing import ArrayLike

from leadout.bench.runs import Run, messages, raw_text
from leadout.cache.cached_tokens import PREFILL_ROWS, hidden_states_of
from leadout.cache.hidden_states import Tappable
from leadout.engine.inputs import Target
from leadout.files import Prompt
from leadout.kernels import Floats
from leadout.model import Cache, Model, Span
from leadout.sampling.noise import Noise
from leadout.sampling.sampler import Sampler
from leadout.settings import Settings, from_keywords
from leadout.speculation.drafters.protocol import Draft, Query
from leadout.speculation.drafts import drawn_draft, ranked_draft


@dataclass(frozen=True)
class Passage:
    prompt: Sequence[int]  # for an encoder-decoder, the decoder's start token
    source: Sequence[int]  # an encoder-decoder's prompt
    answer: Sequence[int]
    sampler: Sampler
    seed: int
    states: Floats | None = None  # the target's, if a head is to read them
    model: Model | None = None  # the target, if a head may read its keys and values

    def before(self, position: int) -> list[int]:
        return [*self.prompt, *self.answer[:position]]

    def query(self, position: int, state: dict[str, Any], drafted: int = 0) -> Query:
        """What the engine would ask a drafter for this position of the answer."""
        tokens = self.before(position)
        guess = self._guesser(tokens, Noise(self.seed, position))
        needs_probs = self.sampler.settings.acceptance_rule.needs_draft_probs
        prompt = len(self.prompt)
        return Query(tokens, drafted, prompt, 1, self.source, state, guess, self, needs_probs)

    def hidden(self, text: Sequence[int], start: int) -> Floats | None:
        return None if self.states is None else self.states[start : len(text)]

    def settled(self, text: Sequence[int]) -> Cache | None:
        return self._cache

    @cached_property
    def _cache(self) -> Cache | None:
        """The whole passage. Nothing is committed, so no window frees its pages."""
        if self.model is None:
            return None
        cache, tokens = self.model.new_cache(self.source), self.before(len(self.answer))
        for start in range(0, len(tokens), PREFILL_ROWS):
            chunk = tokens[start : start + PREFILL_ROWS]
            end = start + len(chunk)
            # Such a head reads the states of scored rows.
            scored = min(max(end + 2 - len(self.prompt), 0), len(chunk))
            self.model.forward([Span(cache, chunk, range(start - 1, end - 1), scored)])
        return cache

    def _guesser(self, tokens: Sequence[int], noise: Noise) -> Callable[[ArrayLike], Draft]:
        def guess(logits: ArrayLike) -> Draft:
            drawn = drawn_draft(self.sampler, noise, tokens, logits)
            if self.sampler.settings.acceptance_rule.needs_draft_probs or drawn.probs is None:
                return drawn
            # The coupled rule has no use for q, but α has.
            coupled = ranked_draft(self.sampler, noise, tokens, 0, 1, logits)
            return replace(coupled, probs=drawn.probs)

        return guess


def passage(
    target: Target, prompt: Prompt, run: Run, *, raw: bool = False, **settings: Any
) -> Passage:
    """`run` answered `prompt` under `exact_settings(settings)` or `plain_settings(settings)`."""
    checked, rules, model = from_keywords(Settings, settings), target.rules, target.model
    tokens, source = prompt_tokens(target, prompt, raw) or [rules.start or 0], list[int]()
    if rules.decoder_start is not None:
        tokens, source = [rules.decoder_start], tokens
    room = model.context_length - len(tokens)
    sampler = Sampler(
        checked, rules, model.vocab_size, len(tokens), min(room, checked.max_tokens or room)
    )
    is_tapped = isinstance(model, Tappable) and model.tapped
    states = hidden_states_of(model, [*tokens, *run.token_ids]) if is_tapped else None
    return Passage(tokens, source, run.token_ids, sampler, run.seed, states, model)


def prompt_tokens(target: Target, prompt: Prompt, raw: bool) -> list[int]:
    tokenizer, limit = target.tokenizer, target.model.context_length
    if raw:
        return tokenizer.encode(raw_text(prompt), limit=limit)
    has_encoder = target.rules.decoder_start is not None
    text = tokenizer.render_chat(messages(prompt))
    return tokenizer.encode(text, special_tokens=has_encoder, limit=limit)

"""A prompt with the target's own answer, replayed to a drafter one position at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

from numpy.typing import ArrayLike

from leadout.bench.runs import Run, messages, raw_text
from leadout.cache.cached_tokens import PREFILL_ROWS, CachedTokens, hidden_states_of
from leadout.cache.hidden_states import Tappable
from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.tokens import Tokens
from leadout.engine.inputs import Target
from leadout.files import Prompt
from leadout.kernels import Floats
from leadout.model import Cache, Model, Span, abilities
from leadout.noise import Noise
from leadout.sampling.sampler import Sampler
from leadout.settings import Settings, from_keywords
from leadout.speculation.drafters.guesses import drawn_draft, keep_probs
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query
from leadout.speculation.speculator import Speculator
from leadout.speculation.strategies import Expansion
from leadout.speculation.tree import ROOT, Tree

Guess = tuple[int, Floats | None] | None  # a draft, and the distribution that it was drawn from


@dataclass(frozen=True)
class Passage:
    prompt: Sequence[int]  # for an encoder-decoder, the decoder's start token
    source: Sequence[int]  # an encoder-decoder's prompt
    answer: Sequence[int]
    sampler: Sampler
    seed: int
    states: Floats | None  # the target's, if a head is to read them
    model: Model  # the target

    def before(self, position: int) -> Tokens:
        return self._tokens.prefix(len(self.prompt) + position)

    @cached_property
    def _tokens(self) -> Tokens:
        return Tokens.of([*self.prompt, *self.answer])

    def hidden(self, text: Sequence[int], start: int) -> Floats | None:
        return None if self.states is None else self.states[start : len(text)]

    def settled(self, text: Sequence[int]) -> Cache | None:
        return self._cache

    @cached_property
    def _cache(self) -> Cache:
        """A cache of the whole passage. Nothing is committed, so sliding windows free no pages."""
        cache, tokens = self.model.new_cache(self.source), self.before(len(self.answer))
        for start in range(0, len(tokens), PREFILL_ROWS):
            chunk = tokens[start : start + PREFILL_ROWS]
            end = start + len(chunk)
            # Such a head reads the states of scored rows.
            scored = min(max(end + 2 - len(self.prompt), 0), len(chunk))
            self.model.forward([Span(cache, chunk, range(start - 1, end - 1), scored)])
        return cache


class Drafting:
    """One drafter on one passage. Its queries come from the engine's own proposer, so it reads
    what it would read in a step with a fixed draft length."""

    def __init__(self, drafter: DeclaredDrafter, text: Passage) -> None:
        self.drafter, self._text = drafter, text
        settings = replace(text.sampler.settings, draft_length=1)
        self._sampler = sampler = replace(text.sampler, settings=settings)
        speculator = Speculator(text.model, [drafter])
        self._proposer = speculator.proposer(sampler, speculator.verifier(sampler), 0)
        # The passage stands in for the target's cache, of which a head uses only a TargetState.
        self._caches = SequenceCaches(tuple(text.source), target=cast(CachedTokens, text))

    def queries(self, start: int, depths: range = range(1)) -> list[Query]:
        """For a step at this position of the answer, after each number of accepted drafts."""
        text, last = self._text, depths[-1]
        tree = Tree(text.before(start), Noise(text.seed, start), self._sampler)
        accepted = tree.attach(ROOT, 0, text.answer[start : start + last], None, None, last, True)
        nodes = [ROOT, *accepted][depths[0] :]
        return self._proposer.queries(tree, self._caches, Expansion(0, nodes, 1))

    def guesses(self, start: int, depths: range = range(1)) -> list[Guess]:
        queries = self.queries(start, depths)
        if self._sampler.settings.temperature and not self._sampler.rule.needs_draft_probs:
            queries = [replace(q, guess=partial(self._with_probs, start, q)) for q in queries]
        return [*map(self._first_of, self.drafter.propose(queries))]

    def _with_probs(self, start: int, query: Query, logits: ArrayLike) -> Draft:
        """Makes the query return q, which α needs and the coupled rule does not."""
        text = self._text.before(start + query.drafted)
        drawn = drawn_draft(self._sampler, Noise(0), text, logits)
        return replace(query.guess(logits), probs=drawn.probs)

    def _first_of(self, draft: Draft) -> Guess:
        tree = Tree(Tokens.of(()), Noise(0), self._sampler)
        nodes = tree.attach(ROOT, 0, draft.tokens, draft.confidence, draft.parents, 1, True)
        if draft.probs is not None:
            keep_probs(tree, draft, nodes, self._sampler.vocab_size)
        return next(((tree.token(n), tree.draft_probs.get(n)) for n in tree.chain(ROOT)), None)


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
    is_tapped = abilities(model).layers and cast(Tappable, model).tapped
    states = hidden_states_of(model, [*tokens, *run.token_ids]) if is_tapped else None
    return Passage(tokens, source, run.token_ids, sampler, run.seed, states, model)


def prompt_tokens(target: Target, prompt: Prompt, raw: bool) -> list[int]:
    tokenizer, limit = target.tokenizer, target.model.context_length
    if raw:
        return tokenizer.encode(raw_text(prompt), limit=limit)
    has_encoder = target.rules.decoder_start is not None
    text = tokenizer.render_chat(messages(prompt))
    return tokenizer.encode(text, special_tokens=has_encoder, limit=limit)

"""From a caller's prompt and settings to a request for the engine."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from leadout.constraints.compiler import ConstraintCompiler
from leadout.constraints.constraint import Constraint
from leadout.engine.constrained import ConstrainedBeamRequest, ConstrainedRequest
from leadout.engine.loop import Engine
from leadout.engine.request import Request, Session, Team
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.model import Model
from leadout.sampling.sampler import Sampler
from leadout.sampling.token_rules import TokenRules
from leadout.settings import Settings
from leadout.speculation.beam_search import BeamRequest
from leadout.speculation.drafters.forced import ForcedDrafter
from leadout.speculation.drafters.prediction import PredictionDrafter
from leadout.speculation.drafters.protocol import Drafter
from leadout.text import TextStream, Tokenizer

Prompt = str | Sequence[int]
Messages = Sequence[Mapping[str, Any]]

log = logging.getLogger("leadout")


@dataclass
class Target:
    name: str
    model: Model
    tokenizer: Tokenizer
    rules: TokenRules


class RequestMaker:
    """Any thread may use it. `choice` tells apart several answers with one seed."""

    def __init__(self, target: Target, engine: Engine) -> None:
        self._target, self._engine = target, engine
        self.context = target.model.context_length
        self._constraints = ConstraintCompiler(
            target.tokenizer, target.model.vocab_size, target.rules.end
        )

    def for_text(self, prompt: Prompt, settings: Settings, choice: int = 0) -> Request:
        if isinstance(prompt, str):
            prompt = self._target.tokenizer.encode(prompt, limit=self.context)
        return self._start(prompt, settings, choice, continues=True)

    def for_chat(
        self,
        messages: Messages,
        settings: Settings,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        choice: int = 0,
    ) -> Request:
        tokenizer = self._target.tokenizer
        text = tokenizer.render_chat(
            messages, tools=tools, chat_template=chat_template, template_kwargs=template_kwargs
        )
        has_encoder = self._target.rules.decoder_start is not None
        prompt = tokenizer.encode(text, special_tokens=has_encoder, limit=self.context)
        return self._start(prompt, settings, choice, continues=False)

    def _start(
        self, prompt: Sequence[int], settings: Settings, choice: int, continues: bool
    ) -> Request:
        target, rules = self._target, self._target.rules
        tokens, source = self.prompt_tokens(prompt), tuple[int, ...]()
        if rules.decoder_start is not None:
            tokens, source = [rules.decoder_start], tuple(tokens)
        self.token_ids(list(settings.logit_bias), "logit_bias")
        if settings.num_beams > 1 and not self._engine.abilities.trees:
            raise LeadoutError("this model or its draft cannot score beams; leave out num_beams")
        room = self.context - len(tokens)
        if settings.min_tokens > room:
            raise LeadoutError(
                f"min_tokens is {settings.min_tokens}, but the context leaves {room}; lower it"
            )
        max_tokens = min(room, settings.max_tokens or room)
        text = TextStream(target.tokenizer, tokens if continues else (), settings.stop)
        # The grammar starts after any opening tokens that the generation config forces.
        start = max(len(tokens), max(rules.forced, default=0) + 1)
        kind = BeamRequest if settings.num_beams > 1 else Request
        if constraint := self._constraints.compile(settings, start, text.drops_space):
            kind = ConstrainedBeamRequest if settings.num_beams > 1 else ConstrainedRequest
            rules = replace(rules, forced_last=())  # it would pass a cut text off as whole
        return kind(
            tokens,
            Sampler(settings, rules, target.model.vocab_size, len(tokens), max_tokens, constraint),
            secrets.randbits(31) if settings.seed is None else settings.seed,
            text,
            Session(source),
            self._team(settings, constraint, len(source) + len(tokens)),
            choice,
        )

    def _team(self, settings: Settings, constraint: Constraint | None, prompt_tokens: int) -> Team:
        own: list[Drafter] = []
        if settings.prediction:
            try:
                guess = self._target.tokenizer.encode(
                    settings.prediction, special_tokens=False, limit=self.context
                )
            except LeadoutError as error:
                raise LeadoutError(str(error).replace("the prompt", "the prediction")) from None
            own.append(PredictionDrafter(guess))
        # Beams take one drafter only, and a draft model's masked guesses hold the forced tokens.
        if constraint and (settings.num_beams == 1 or not self._engine.drafters):
            own.append(ForcedDrafter(constraint))
        # A processor with state would be shown drafts that never come to be.
        stateful = any(getattr(item, "stateful", False) for item in settings.logits_processors)
        kind = settings.temperature == 0, settings.rule == "coupled"
        team = self._engine.team(kind, prompt_tokens, settings.speculate and not stateful, own)
        if settings.speculate and not team.drafters:
            cause = "a logits processor is stateful" if stateful else "the model has no draft"
            if settings.lossy:
                raise LeadoutError(f"lenience acts only on drafts, but {cause}; leave it out")
            if settings.draft_length or settings.prediction:
                log.warning("nothing is drafted, as %s", cause)
        return team

    def prompt_tokens(self, prompt: Sequence[int]) -> list[int]:
        rules = self._target.rules
        if _is_list(prompt) and len(prompt) + (rules.decoder_start is None) > self.context:
            raise PromptTooLongError(
                f"the prompt has {len(prompt)} tokens, which leaves no room to answer in a context "
                f"of {self.context}; shorten it"
            )
        if tokens := self.token_ids(prompt, "the prompt"):
            return tokens
        if rules.start is None:
            raise LeadoutError(
                "the prompt is empty and this model has no start token; give some text"
            )
        return [rules.start]

    def token_ids(self, tokens: Sequence[int], where: str) -> list[int]:
        if not _is_list(tokens):
            raise LeadoutError(f"{where} cannot be {type(tokens).__name__}; pass a list of ids")
        size = self._target.model.vocab_size
        for token in tokens:
            if not isinstance(token, int | Integral) or not 0 <= token < size:
                raise LeadoutError(
                    f"{where} holds {repr(token)[:40]}, but token ids run from 0 to {size - 1}; "
                    "use ids of this model's tokenizer"
                )
        return [int(token) for token in tokens]


def _is_list(value: object) -> bool:
    if isinstance(value, str | bytes | bytearray):
        return False
    return isinstance(value, Sequence) or getattr(value, "ndim", None) == 1

"""From a caller's prompt and settings to a sequence for the engine."""

import copy
import logging
import secrets
from collections import abc
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.tokens import Tokens
from leadout.constraints.compiler import ConstraintCompiler
from leadout.constraints.constraint import Constraint
from leadout.constraints.syntax import constraint_name
from leadout.engine.output import Output
from leadout.engine.receipt import EncodedPrompt, Formats, describe_request
from leadout.engine.sequence import Sequence
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.model import Model, abilities
from leadout.noise import Noise
from leadout.sampling.sampler import Sampler
from leadout.sampling.token_rules import TokenRules
from leadout.settings import Settings
from leadout.speculation.drafters.forced import ForcedDrafter
from leadout.speculation.drafters.prediction import PredictionDrafter
from leadout.speculation.drafters.protocol import DeclaredDrafter
from leadout.speculation.speculator import Speculator
from leadout.text import TextStream, Tokenizer
from leadout.text.chat import ChatEncoder, ChatPrompt
from leadout.text.infill import InfillPrompt

Prompt = str | abc.Sequence[int]
Messages = abc.Sequence[Mapping[str, Any]]

log = logging.getLogger("leadout")


@dataclass
class Target:
    name: str
    model: Model
    tokenizer: Tokenizer
    rules: TokenRules
    # Hashes the model's files, trusting no remembered hash if its argument is true.
    compute_digest: Callable[[bool], str] | None = None
    formats: Formats | None = None  # None unless the model runs on the native backend

    @cached_property
    def digest(self) -> str | None:
        """Identifies the model and its tokenizer by content. None if it came from no files, or if
        they were replaced before they were hashed."""
        try:
            return self.compute_digest(False) if self.compute_digest else None
        except LeadoutError as error:
            log.warning("results will not name the model's digest: %s", error)
            return None

    def fresh_digest(self) -> str | None:
        """The same, from reading every byte now. Raises if the files changed after loading."""
        return self.compute_digest(True) if self.compute_digest else None


class InputProcessor:
    """Any thread may use it. `choice` numbers a request's answers, from `settings.choice` on."""

    def __init__(self, target: Target, speculator: Speculator) -> None:
        self._target, self._speculator, self.drafters = target, speculator, speculator.drafters
        self.context = target.model.context_length
        has_encoder = target.rules.decoder_start is not None
        self.chat = ChatEncoder(target.tokenizer, self.context, special_tokens=has_encoder)
        self._constraints = ConstraintCompiler(
            target.tokenizer, target.model.vocab_size, target.rules.end
        )
        # A model's own stop string that is one special token counts as an end token.
        vocabulary, stop = target.tokenizer.vocabulary, target.rules.stop
        named = {
            n: vocabulary.tokens[n] for n in vocabulary.special if vocabulary.tokens[n] in stop
        }
        self._ends = target.rules.end | {n for n in named if n < target.model.vocab_size}
        self._stop = tuple(text for text in stop if text not in named.values())

    def within(self, context: int) -> "InputProcessor":
        """A copy of this processor with a shorter context limit."""
        shorter, target = copy.copy(self), self._target
        has_encoder = target.rules.decoder_start is not None
        shorter.context = context
        shorter.chat = ChatEncoder(target.tokenizer, context, special_tokens=has_encoder)
        return shorter

    def for_text(self, prompt: Prompt, settings: Settings, choice: int = 0) -> Sequence:
        if isinstance(prompt, str):
            prompt = self._target.tokenizer.encode(prompt, limit=self.context)
        return self.start(prompt, settings, choice)

    def for_infill(self, prompt: InfillPrompt, settings: Settings, choice: int = 0) -> Sequence:
        return self.start(prompt, settings, choice)

    def for_chat(self, messages: Messages, settings: Settings, **template: Any) -> Sequence:
        """`template` holds the keywords of `ChatEncoder.encode`."""
        prompt = self.chat.encode(messages, **template)
        # A constraint applies from the first token, so the model cannot think first.
        if constraint_name(settings):
            prompt = replace(prompt, thinking=None, thought="unexpected")
        return self.for_chat_prompt(prompt, settings)

    def for_chat_prompt(self, prompt: ChatPrompt, settings: Settings, choice: int = 0) -> Sequence:
        return self.start(prompt, settings, choice)

    def start(
        self,
        prompt: EncodedPrompt,
        settings: Settings,
        choice: int = 0,
        drafter: DeclaredDrafter | None = None,
    ) -> Sequence:
        """`drafter` serves this sequence alone, and is queried before any other."""
        target, rules = self._target, self._target.rules
        ends = self._ends | prompt.end if isinstance(prompt, InfillPrompt) else self._ends
        rules = replace(rules, end=frozenset() if settings.ignore_eos else ends)
        given = prompt.tokens if isinstance(prompt, ChatPrompt | InfillPrompt) else prompt
        tokens, source = self.prompt_tokens(given), tuple[int, ...]()
        if rules.decoder_start is not None and settings.prompt_logprobs is not None:
            raise LeadoutError(
                "an encoder gives its prompt no probability; leave out prompt_logprobs"
            )
        if rules.decoder_start is not None:
            tokens, source = [rules.decoder_start], tuple(tokens)
        self.token_ids(list(settings.logit_bias), "logit_bias")
        if settings.num_beams > 1 and not self._speculator.takes_trees:
            raise LeadoutError("this model or its draft cannot score beams; leave out num_beams")
        room = self.context - len(tokens)
        if settings.min_tokens > room:
            raise LeadoutError(
                f"min_tokens is {settings.min_tokens}, but the context leaves {room}; lower it"
            )
        # With max_tokens=0, the output drops the one token that ends the prefill.
        max_tokens = room if settings.max_tokens is None else min(room, settings.max_tokens or 1)
        # The model's own stop strings would cut a constrained answer short, and beam search has
        # none.
        is_free = not (settings.ignore_eos or constraint_name(settings) or settings.num_beams > 1)
        text = self._text_stream(prompt, tokens, (*settings.stop, *(self._stop if is_free else ())))
        # The grammar starts after any opening tokens that the generation config forces.
        start = max(len(tokens), max(rules.forced, default=0) + 1)
        if constraint := self._constraints.compile(settings, start, text.drops_space):
            # A forced end token would make a truncated answer look complete.
            rules = replace(rules, forced_last=())
        size = target.model.vocab_size
        sampler = Sampler(settings, rules, size, len(tokens), max_tokens, constraint)
        seed = secrets.randbits(31) if settings.seed is None else settings.seed
        own = [drafter] if drafter else self._own_drafters(settings, constraint)
        request = None
        if settings.receipt:
            effective = replace(settings, max_tokens=0 if settings.max_tokens == 0 else max_tokens)
            read = (source or tokens) if prompt is given else prompt  # with any start token
            request = describe_request(target.digest, target.formats, read, effective)
        choice += settings.choice
        sequence = self.assemble(tokens, source, sampler, text, seed, choice, own, request)
        sequence.caches.follows_user = not isinstance(prompt, ChatPrompt) or prompt.follows_user
        return sequence

    def _text_stream(
        self, prompt: EncodedPrompt, tokens: abc.Sequence[int], stop: abc.Sequence[str]
    ) -> TextStream:
        if not isinstance(prompt, ChatPrompt):  # the answer continues the prompt's text
            return TextStream(self._target.tokenizer, tokens, stop)
        # If a stop string includes the thought's closing marker, it applies to the thought too.
        form = prompt.thinking
        thoughts = None if form and any(form.closing in s for s in stop) else prompt.splitter()
        shown = self.chat.shown_tokens(prompt)
        return TextStream(self._target.tokenizer, (), stop, shown, thoughts)

    def assemble(
        self,
        prompt: abc.Sequence[int],
        source: tuple[int, ...],
        sampler: Sampler,
        text: TextStream,
        seed: int = 0,
        choice: int = 0,
        own_drafters: abc.Sequence[DeclaredDrafter] = (),
        request: dict[str, Any] | None = None,
    ) -> Sequence:
        """A sequence from parts that are already checked. `request` is the start of its receipt."""
        settings, shared = sampler.settings, len(self.drafters)
        verifier, proposer = self._speculator.verifier(sampler), None
        if self._speculates(settings, bool(shared or own_drafters)):
            length = len(source) + len(prompt)
            proposer = self._speculator.proposer(sampler, verifier, length, own_drafters)
        output = Output(sampler, seed, text, len(source or prompt), choice, request)
        output.prediction_drafter = shared if settings.prediction and proposer else None
        return Sequence(
            Tokens.of(prompt),
            sampler,
            Noise(seed, 0, choice),
            SequenceCaches(source),
            proposer,
            verifier,
            output,
            unprefilled=len(prompt),
        )

    def _own_drafters(
        self, settings: Settings, constraint: Constraint | None
    ) -> list[DeclaredDrafter]:
        own: list[DeclaredDrafter] = []
        if settings.prediction:
            try:
                prediction = self._target.tokenizer.encode(
                    settings.prediction, special_tokens=False, limit=self.context
                )
            except LeadoutError as error:
                raise LeadoutError(str(error).replace("the prompt", "the prediction")) from None
            own.append(PredictionDrafter(prediction))
        # Beam search uses only one drafter. A draft model's logits are masked, so it drafts the
        # forced tokens anyway.
        if constraint and (settings.num_beams == 1 or not self.drafters):
            own.append(ForcedDrafter(constraint))
        return own

    def _speculates(self, settings: Settings, has_drafters: bool) -> bool:
        if not settings.speculate:
            return False
        # A stateful logits processor must not see drafts, since they may be rejected.
        stateful = any(getattr(item, "stateful", False) for item in settings.logits_processors)
        if has_drafters and not stateful and abilities(self._target.model).rolls_back:
            return True
        cause = "a logits processor is stateful" if stateful else "the model has no draft"
        if settings.lossy:
            raise LeadoutError(f"lenience acts only on drafts, but {cause}; leave it out")
        if settings.draft_length or settings.prediction:
            log.warning("nothing is drafted, as %s", cause)
        return False

    def prompt_tokens(self, prompt: abc.Sequence[int]) -> list[int]:
        rules = self._target.rules
        if _is_list(prompt) and len(prompt) + (rules.decoder_start is None) > self.context:
            raise PromptTooLongError(
                f"the prompt has {len(prompt)} tokens, which leaves no room to answer in a context "
                f"of {self.context}; shorten it",
                len(prompt),
            )
        if tokens := self.token_ids(prompt, "the prompt"):
            return tokens
        if rules.start is None:
            raise LeadoutError(
                "the prompt is empty and this model has no start token; give some text"
            )
        return [rules.start]

    def token_ids(self, tokens: abc.Sequence[int], where: str) -> list[int]:
        if not _is_list(tokens):
            raise LeadoutError(f"{where} cannot be {type(tokens).__name__}; pass a list of ids")
        size = self._target.model.vocab_size
        # The usual case, checked without a Python loop over a long prompt.
        if {*map(type, tokens)} == {int} and min(tokens) >= 0 and max(tokens) < size:
            return [*tokens]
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
    return isinstance(value, abc.Sequence) or getattr(value, "ndim", None) == 1

"""From logits to the distribution that a token is drawn from, for the target and drafts alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from leadout import kernels
from leadout.cache.tokens import Tokens
from leadout.errors import LeadoutError
from leadout.kernels import Floats
from leadout.logits import Truncation
from leadout.rules import AcceptanceRule
from leadout.sampling.token_rules import TokenRules
from leadout.settings import Settings


class NoTokenError(LeadoutError):
    """No token can be drawn. For a drafter this is not an error: it proposes nothing."""

    def __init__(self) -> None:
        super().__init__(
            "no token can be chosen, as the logits are all masked or not finite; "
            "check logit_bias, logits_processors, min_tokens and the model's weights"
        )


class Grammar(Protocol):
    def __call__(self, tokens: Sequence[int], logits: Floats) -> None:
        """Mask in place the logits of the tokens that may not come next."""

    def allows(self, tokens: Sequence[int]) -> bool: ...

    def bitmask(self, tokens: Sequence[int], size: int) -> bytes | None:
        """A bit for each of `size` tokens that may come next, or no bytes if all may. None if only
        a call can tell."""


@dataclass(frozen=True)
class Sampler:
    """Every method is a pure function of the tokens so far, prompt included, and the logits."""

    settings: Settings
    rules: TokenRules
    vocab_size: int
    prompt_length: int
    max_tokens: int
    constraint: Grammar | None = None

    @cached_property
    def rule(self) -> AcceptanceRule:
        return self.settings.acceptance_rule

    @cached_property
    def truncation(self) -> Truncation:
        cuts = self.settings
        return Truncation(cuts.temperature, cuts.top_k, cuts.top_p, cuts.min_p)

    @cached_property
    def end_tokens(self) -> tuple[int, ...]:
        return tuple(self.rules.end)

    def adjusts(self, length: int) -> bool:
        """Whether `adjusted` may change anything for a text of this many tokens or more."""
        return length < self._adjusted_below

    @cached_property
    def _adjusted_below(self) -> float:
        asked, rules = self.settings, self.rules
        penalties = asked.repetition_penalty - 1, asked.presence_penalty, asked.frequency_penalty
        if asked.logit_bias or any(penalties) or asked.logits_processors or self.constraint:
            return math.inf
        if rules.banned or rules.forced_last:
            return math.inf
        opening = max(asked.min_tokens, 2 if rules.suppressed_first else 0)
        return max(self.prompt_length + opening, max(rules.forced, default=-1) + 1)

    def distribution(self, tokens: Sequence[int], logits: Floats) -> Floats:
        return self.truncated(self.adjusted(tokens, logits))

    def likeliest(self, tokens: Sequence[int], logits: Floats) -> int:
        """The greedy token. A tie goes to the lower id."""
        logits = self.adjusted(tokens, logits) if self.adjusts(len(tokens)) else logits
        if not math.isfinite(logits[token := int(logits.argmax())]):  # argmax finds any NaN
            raise NoTokenError
        return token

    def truncated(self, logits: Floats) -> Floats:
        """Temperature, top-k, top-p and min-p, in that order."""
        try:
            return kernels.distribution(logits, *self.truncation)
        except ValueError:
            raise NoTokenError from None

    def adjusted(self, tokens: Sequence[int], logits: Floats) -> Floats:
        """Bias, penalties, the model's own token rules, the user's processors, the grammar."""
        logits = logits.copy()
        if bias := self.settings.logit_bias:
            logits[list(bias)] += np.array(list(bias.values()), np.float32)
        self._penalize(tokens, logits)
        self._restrict(tokens, logits)
        for processor in self.settings.logits_processors:
            result = processor(list(tokens), logits)
            if np.shape(result) != (self.vocab_size,) or np.asarray(result).dtype.kind not in "fi":
                raise LeadoutError(
                    f"a logits processor must return {self.vocab_size} logits in one row, "
                    f"not {type(result).__name__} of shape {np.shape(result)}"
                )
            logits = np.array(result, np.float32)
        if self.constraint:
            self.constraint(tokens, logits)
        return logits

    def _penalize(self, tokens: Sequence[int], logits: Floats) -> None:
        settings = self.settings
        if (penalty := settings.repetition_penalty) != 1:
            seen = Tokens.of(tokens).distinct()
            values = logits[seen]
            logits[seen] = np.where(values < 0, values * penalty, values / penalty)
        if settings.presence_penalty or settings.frequency_penalty:
            answer = np.array(tokens[self.prompt_length :], np.int64)
            used, counts = np.unique(answer, return_counts=True)
            taken = counts * settings.frequency_penalty + settings.presence_penalty
            logits[used] -= taken.astype(np.float32)

    def _restrict(self, tokens: Sequence[int], logits: Floats) -> None:
        rules, generated = self.rules, len(tokens) - self.prompt_length
        masked = [
            run[-1]
            for run in rules.banned
            if len(run) == 1 or tuple(tokens[1 - len(run) :]) == run[:-1]
        ]
        if generated < self.settings.min_tokens:
            masked += rules.end
        # A forced opening token is not the first that the model chooses.
        if generated == (self.prompt_length in rules.forced):
            masked += rules.suppressed_first
        if masked:
            logits[masked] = -math.inf
        forced = [rules.forced[len(tokens)]] if len(tokens) in rules.forced else []
        if rules.forced_last and generated == self.max_tokens - 1:
            forced = list(rules.forced_last)
        if forced:
            logits.fill(-math.inf)
            logits[forced] = 0


def log_probabilities(logits: Floats) -> Floats:
    try:
        return kernels.log_softmax(logits)
    except ValueError:
        raise NoTokenError from None

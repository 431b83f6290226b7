"""The target's log-probabilities, as they are reported."""

from dataclasses import dataclass

from leadout.kernels import Floats, top


@dataclass(frozen=True)
class TokenLogprob:
    """The target's own log-probabilities, before any sampling setting."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # (token id, log-probability), likeliest first


def token_logprob(token: int, logprobs: Floats, alternatives: int) -> TokenLogprob:
    likeliest = zip(*top(logprobs, min(alternatives, len(logprobs))), strict=True)
    return TokenLogprob(token, float(logprobs[token]), list(likeliest))

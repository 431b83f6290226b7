"""What a request gives back."""

from dataclasses import dataclass
from typing import Any, Literal

from leadout.logits import TokenLogprob

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Chunk:
    """What one pass of the target added. The text can lag the tokens, and be empty."""

    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    drafted: int = 0  # drafts that the pass verified
    accepted: int = 0  # how many of the leading tokens were drafts
    rejected_ids: tuple[int, ...] = ()  # the likeliest chain of drafts that the last token replaced


@dataclass
class Stats:
    prompt_tokens: int = 0
    cached_tokens: int = 0  # prompt tokens that were reused from an earlier request
    drafted: int = 0
    accepted: int = 0
    prediction_accepted: int = 0  # of the drafts, those that the caller's prediction named
    prediction_rejected: int = 0
    target_calls: int = 0  # passes after the prefill, which gives the first token
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0  # with all drafting, the draft's own prefill included


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # with the end token, or the token that completed a stop string
    logprobs: list[TokenLogprob] | None
    finish_reason: FinishReason
    seed: int
    lossy: bool  # whether `lenience` changed the distribution
    stats: Stats
    prompt_logprobs: list[TokenLogprob] | None = None  # from the prompt's second token on
    choice: int = 0  # tells apart the answers that share a seed
    receipt: dict[str, Any] | None = None  # plain JSON data, for `leadout.verify`

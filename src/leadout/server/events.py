"""The one stream of events that every protocol renders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

from leadout.engine.marks import Piece
from leadout.engine.results import Completion
from leadout.logits import TokenLogprob


@dataclass(frozen=True)
class Part:
    """A streamed piece of an answer. A "call" part holds a tool's name, and "arguments" parts
    follow it."""

    kind: Literal["thought", "text", "call", "arguments"]
    text: str


@dataclass(frozen=True)
class Echo:
    """The prompt, as the model read it."""

    token_ids: Sequence[int]
    logprobs: Sequence[TokenLogprob]  # from the second token on, if they were asked for
    ranks: Sequence[int]  # of the same tokens, where the likeliest has rank 1


@dataclass(frozen=True)
class Ending:
    reason: Literal["stop", "length", "tool_calls"]
    completion: Completion
    stop_string: str | None
    thought_tokens: int
    prompt: Echo


@dataclass(frozen=True)
class Delta:
    """What one pass of the target added to one answer."""

    index: int  # of the answer: n in a row for each prompt
    parts: list[Part]
    token_ids: list[int]  # with the end token
    logprobs: list[TokenLogprob]  # with the end token's only if the request asks for token ids
    trace: list[Piece]
    echo: Echo | None  # comes with the first
    ending: Ending | None  # comes with the last

    def text(self, kind: str = "text") -> str:
        return "".join(part.text for part in self.parts if part.kind == kind)


def joined(deltas: Sequence[Delta]) -> Delta:
    """Merge one answer's deltas into a single delta."""
    return replace(
        deltas[0],
        parts=[part for delta in deltas for part in delta.parts],
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        trace=[piece for delta in deltas for piece in delta.trace],
        ending=deltas[-1].ending,
    )


@dataclass(frozen=True)
class Usage:
    prompt: int  # the cached tokens included
    cached: int
    generated: int  # the thought's tokens included
    thought: int
    prediction_accepted: int
    prediction_rejected: int

    @classmethod
    def of(cls, endings: Sequence[Ending], n: int = 1) -> Self:
        """A prompt counts once for its `n` answers."""
        stats = [ending.completion.stats for ending in endings]
        return cls(
            prompt=sum(each.prompt_tokens for each in stats[::n]),
            cached=sum(each.cached_tokens for each in stats[::n]),
            generated=sum(len(ending.completion.token_ids) for ending in endings),
            thought=sum(ending.thought_tokens for ending in endings),
            prediction_accepted=sum(each.prediction_accepted for each in stats),
            prediction_rejected=sum(each.prediction_rejected for each in stats),
        )

"""What the server asks of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from leadout.logits import TokenLogprob
from leadout.server.events import Delta, Echo, Ending
from leadout.server.protocols.fields import Json
from leadout.server.refusals import Refusal
from leadout.server.requests import Request
from leadout.text import Tokenizer

Event = Json | str  # the data of a server-sent event

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True)
class Served:
    """The facts about the model that replies include."""

    name: str
    digest: str | None
    fingerprint: str
    tokenizer: Tokenizer

    @property
    def identity(self) -> Json:
        return {"system_fingerprint": self.fingerprint, "model_digest": self.digest}


class Reply(ABC):
    """Renders one request's answers, either whole or as the events of a stream."""

    request: Request
    streams: bool
    # Error codes that this protocol's clients expect as a stream event, and not as an HTTP status.
    codes_in_stream: tuple[str, ...] = ()

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Json: ...

    def opening(self, prompt_tokens: int) -> list[Event]:
        """Sent before the prefill."""
        return []

    @abstractmethod
    def events(self, delta: Delta) -> list[Event]: ...

    def keep_alive(self) -> list[Event]:
        """Sent while the stream is silent. With no events, a comment is sent."""
        return []

    def closing(self) -> list[Event]:
        return []

    @abstractmethod
    def failure(self, refusal: Refusal) -> list[Event]:
        """Ends a stream in place of `closing`."""


def result_fields(request: Request, served: Served, ending: Ending) -> Json:
    """Our additions to the finished reply of a protocol that gives one answer."""
    fields = served.identity | prompt_fields(request, ending.prompt, served.tokenizer)
    if request.returns_token_ids:
        fields["token_ids"] = ending.completion.token_ids
    if receipt := ending.completion.receipt:
        fields["receipt"] = receipt
    return fields


def prompt_fields(request: Request, prompt: Echo, tokenizer: Tokenizer) -> Json:
    """The prompt's tokens and log-probabilities in vLLM's form, as far as the request asks."""
    fields: Json = {"prompt_token_ids": [*prompt.token_ids]} if request.returns_token_ids else {}
    if (count := request.prompt_logprobs) is None:
        return fields

    def by_token(entry: TokenLogprob, own_rank: int) -> Json:
        ranked = [(own_rank, (entry.token_id, entry.logprob)), *enumerate(entry.top[:count], 1)]
        return {
            str(token): {
                "logprob": max(logprob, LEAST_LOGPROB),
                "rank": rank,
                "decoded_token": tokenizer.token_text(token),
            }
            for rank, (token, logprob) in ranked
        }

    # Nothing precedes the first token, so it has no probability.
    return fields | {"prompt_logprobs": [None, *map(by_token, prompt.logprobs, prompt.ranks)]}


def token_logprobs(entries: Sequence[TokenLogprob], tokenizer: Tokenizer) -> list[Json]:
    """As OpenAI's chat and Responses protocols give them."""

    def token(token_id: int, logprob: float) -> Json:
        spelling = tokenizer.vocabulary.spelling(token_id)
        text = spelling.decode(errors="replace")
        return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(spelling)}

    return [
        token(entry.token_id, entry.logprob) | {"top_logprobs": [token(*top) for top in entry.top]}
        for entry in entries
    ]

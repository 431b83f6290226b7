"""What the server asks of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from leadout.sampling.logprobs import TokenLogprob
from leadout.server.events import Delta
from leadout.server.protocols.fields import Json
from leadout.server.refusals import Refusal
from leadout.server.requests import Request
from leadout.text import Tokenizer

Event = Json | str  # the data of a server-sent event

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True)
class Served:
    """The model, as replies speak of it."""

    name: str
    fingerprint: str
    tokenizer: Tokenizer


class Reply(ABC):
    """Made from one body. It renders the answers either whole, or as the events of a stream."""

    request: Request
    streams: bool

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Json: ...

    def opening(self, prompt_tokens: int) -> list[Event]:
        """Sent before the prefill."""
        return []

    @abstractmethod
    def events(self, delta: Delta) -> list[Event]: ...

    def closing(self) -> list[Event]:
        return []

    @abstractmethod
    def failure(self, refusal: Refusal) -> list[Event]:
        """Ends a stream in place of `closing`."""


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

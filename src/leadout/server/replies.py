"""The replies, whole or chunk by chunk. A whole reply is one chunk that holds every pass."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import abc
from dataclasses import asdict, dataclass
from typing import Any

from leadout.engine.inputs import Target
from leadout.engine.marks import Marker
from leadout.engine.results import Chunk, Completion
from leadout.engine.sequence import Sequence
from leadout.sampling.logprobs import TokenLogprob
from leadout.server.async_engine import AnswerUpdate
from leadout.server.refusals import Refusal
from leadout.server.schema import Body

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Choice(ABC):
    """Words one answer."""

    def __init__(self, sequence: Sequence, target: Target, body: Body) -> None:
        self.sequence, self._target, self._body = sequence, target, body
        self._marker = Marker(target.tokenizer) if body.trace else None

    def part(self, chunks: abc.Sequence[Chunk], completion: Completion | None) -> Json:
        """What these chunks add. `completion` comes with the last."""
        part = {
            "finish_reason": completion and completion.finish_reason,
            **self._text("".join(chunk.text for chunk in chunks), completion),
            "logprobs": None,
        }
        if self.sequence.sampler.settings.logprobs is not None:
            entries = (entry for chunk in chunks for entry in chunk.logprobs or ())
            end = self._target.rules.end
            part["logprobs"] = self._logprobs([e for e in entries if e.token_id not in end])
        if self._marker:
            pieces = (piece for chunk in chunks for piece in self._marker.add(chunk))
            part["trace"] = [{"kind": kind, "text": text} for kind, text in pieces]
        if completion and self._body.stats:
            written = len(completion.token_ids)
            extra = {"completion_tokens": written, "seed": completion.seed}
            part["stats"] = asdict(completion.stats) | extra
        return part

    @abstractmethod
    def _text(self, text: str, completion: Completion | None) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: abc.Sequence[TokenLogprob]) -> Json: ...


@dataclass(frozen=True)
class Kind:
    id_prefix: str
    whole: str
    chunk: str


@dataclass(frozen=True)
class Identity:
    model: str
    system_fingerprint: str


class Reply:
    def __init__(
        self, kind: Kind, identity: Identity, body: Body, choices: abc.Sequence[Choice]
    ) -> None:
        """`choices` has `body.n` in a row for each prompt."""
        if body.stream_options and not body.stream:
            raise Refusal(
                "stream_options needs stream; set it, or leave them out", "stream_options"
            )
        self._kind, self._choices, self._n = kind, choices, body.n
        self.sequences = [choice.sequence for choice in choices]
        for sequence in self.sequences:
            sequence.caches.salt = body.cache_salt
        self.streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            **asdict(identity),
        }

    def whole(self, updates: abc.Sequence[AnswerUpdate]) -> Json:
        choices = []
        for index, choice in enumerate(self._choices):
            own = [update for update in updates if update.index == index]
            part = choice.part([update.chunk for update in own], own[-1].completion)
            choices.append({"index": index, **part})
        return self._head | {"object": self._kind.whole, "choices": choices, "usage": self._usage()}

    def chunk(self, update: AnswerUpdate) -> Json:
        part = self._choices[update.index].part([update.chunk], update.completion)
        chunk = {"object": self._kind.chunk, "choices": [{"index": update.index, **part}]}
        return self._head | chunk | ({"usage": None} if self.streams_usage else {})

    def usage_chunk(self) -> Json:
        return self._head | {"object": self._kind.chunk, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        stats = [sequence.output.stats for sequence in self.sequences]
        prompts = stats[:: self._n]
        read = sum(each.prompt_tokens for each in prompts)
        written = sum(sequence.generated for sequence in self.sequences)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
            "completion_tokens_details": {
                "accepted_prediction_tokens": sum(each.prediction_accepted for each in stats),
                "rejected_prediction_tokens": sum(each.prediction_rejected for each in stats),
            },
        }

"""What the replies of both routes share. A whole reply is rendered as one large chunk."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import asdict

from leadout.server.events import Delta, Ending, Usage, joined
from leadout.server.protocols.completions.bodies import Body
from leadout.server.protocols.fields import Json
from leadout.server.protocols.reply import Event, Reply, Served, prompt_fields
from leadout.server.refusals import Refusal


class ChoicesReply(Reply):
    id_prefix: str
    whole_object: str
    chunk_object: str
    prompt_in_choice: bool  # whether the prompt's fields go in each choice, or once at the top

    def __init__(self, body: Body, served: Served) -> None:
        self.streams, self._tokenizer = body.stream, served.tokenizer
        self._with_stats, self._endings = body.stats, dict[int, Ending]()
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._has_begun = False
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": served.name,
            **served.identity,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        answers = [
            joined([delta for delta in deltas if delta.index == index])
            for index in range(self.request.answers)
        ]
        return self._chunk(self.whole_object, answers) | {"usage": self._usage()}

    def events(self, delta: Delta) -> list[Event]:
        chunk = self._chunk(self.chunk_object, [delta])
        return [chunk | {"usage": None} if self._streams_usage else chunk]

    def closing(self) -> list[Event]:
        usage = {"object": self.chunk_object, "choices": [], "usage": self._usage()}
        return [self._head | usage, "[DONE]"] if self._streams_usage else ["[DONE]"]

    def failure(self, refusal: Refusal) -> list[Event]:
        return [refusal.body(), "[DONE]"]

    @abstractmethod
    def _content(self, delta: Delta) -> Json:
        """The fields of a choice that differ between the routes."""

    def _chunk(self, kind: str, deltas: Sequence[Delta]) -> Json:
        chunk = self._head | {"object": kind, "choices": [*map(self._choice, deltas)]}
        if not self.prompt_in_choice and not self._has_begun:
            chunk |= self._prompt_fields(deltas[0])
        self._has_begun = True
        return chunk

    def _prompt_fields(self, delta: Delta) -> Json:
        return prompt_fields(self.request, delta.echo, self._tokenizer) if delta.echo else {}

    def _choice(self, delta: Delta) -> Json:
        ending = delta.ending
        choice = {"index": delta.index, "finish_reason": ending and ending.reason, "logprobs": None}
        choice |= self._content(delta)
        extra = self._prompt_fields(delta) if self.prompt_in_choice else {}
        if self.request.returns_token_ids:
            extra["token_ids"] = delta.token_ids
        if self.request.trace:
            extra["trace"] = [{"kind": kind, "text": text} for kind, text in delta.trace]
        if ending:
            self._endings[delta.index], completion = ending, ending.completion
            counts = {
                "completion_tokens": len(completion.token_ids),
                "seed": completion.seed,
                "choice": completion.choice,
            }
            extra |= {"stats": asdict(completion.stats) | counts} if self._with_stats else {}
            extra |= {"receipt": completion.receipt} if completion.receipt else {}
        return choice | extra

    def _usage(self) -> Json:
        usage = Usage.of([self._endings[index] for index in sorted(self._endings)], self.request.n)
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {
                "accepted_prediction_tokens": usage.prediction_accepted,
                "rejected_prediction_tokens": usage.prediction_rejected,
                "reasoning_tokens": usage.thought,
            },
        }

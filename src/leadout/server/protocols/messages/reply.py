"""The message, which is built up by the events of its stream."""

import secrets
from collections.abc import Sequence

from leadout.server.events import Delta, Ending, Part, Usage, joined
from leadout.server.protocols.fields import Json
from leadout.server.protocols.messages.bodies import MessageBody, signature_of
from leadout.server.protocols.reply import Event, Reply, Served
from leadout.server.refusals import Refusal
from leadout.server.requests import arguments_object


class MessageReply(Reply):
    def __init__(self, body: MessageBody, served: Served) -> None:
        self.request, self.streams = body.request(), body.stream
        self._hides_thought = body.thinking is not None and body.thinking.display == "omitted"
        self._content: list[Json] = []  # the finished blocks
        self._block: Json | None = None  # the one that is being written, as it began
        self._pieces: list[str] = []  # its text
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": served.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        self.events(joined(deltas))
        return self._message

    def opening(self, prompt_tokens: int) -> list[Event]:
        """How much of the prompt is cached is not known yet. The last delta corrects the count."""
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self._message | {"usage": usage}}]

    def events(self, delta: Delta) -> list[Event]:
        events = [event for part in delta.parts for event in self._add(part)]
        return events + self._end_block() + self._finish(delta.ending) if delta.ending else events

    def closing(self) -> list[Event]:
        return [{"type": "message_stop"}]

    def failure(self, refusal: Refusal) -> list[Event]:
        return [refusal.anthropic_body()]

    def _add(self, part: Part) -> list[Event]:
        kind = {"thought": "thinking", "text": "text"}.get(part.kind, "tool_use")
        events = []
        if part.kind == "call" or not self._block or self._block["type"] != kind:
            events = self._end_block()
            self._block = _empty_block(kind, part)
            events.append(self._event("start", content_block=self._block))
        if part.kind == "call":
            return events
        self._pieces.append(part.text)
        if kind == "tool_use":
            events.append(self._delta("input_json", partial_json=part.text))
        elif not (kind == "thinking" and self._hides_thought):
            events.append(self._delta(kind, **{kind: part.text}))
        return events

    def _end_block(self) -> list[Event]:
        if (block := self._block) is None:
            return []
        text, events = "".join(self._pieces), []
        if block["type"] == "thinking":
            shown, hidden = ("", text) if self._hides_thought else (text, "")
            block = block | {"thinking": shown, "signature": signature_of(hidden)}
            events.append(self._delta("signature", signature=block["signature"]))
        elif block["type"] == "text":
            block = block | {"text": text}
        else:
            block = block | {"input": arguments_object(text)}
        events.append(self._event("stop"))
        self._content.append(block)
        self._block, self._pieces = None, []
        return events

    def _finish(self, ending: Ending) -> list[Event]:
        counts = Usage.of([ending])
        if ending.reason == "length":
            is_at_limit = counts.generated == self.request.settings.max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        elif ending.stop_string:
            reason = "stop_sequence"
        else:
            reason = "tool_use" if ending.reason == "tool_calls" else "end_turn"
        stop = {"stop_reason": reason, "stop_sequence": ending.stop_string}
        usage = {
            "input_tokens": counts.prompt - counts.cached,
            "cache_read_input_tokens": counts.cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": counts.generated,
            "output_tokens_details": {"thinking_tokens": counts.thought},
        }
        self._message = self._message | stop | {"content": self._content, "usage": usage}
        return [{"type": "message_delta", "delta": stop, "usage": usage}]

    def _delta(self, kind: str, /, **fields: str) -> Event:
        return self._event("delta", delta={"type": f"{kind}_delta", **fields})

    def _event(self, name: str, **fields: object) -> Event:
        return {"type": f"content_block_{name}", "index": len(self._content), **fields}


def _empty_block(kind: str, part: Part) -> Json:
    if kind == "tool_use":
        return {
            "type": kind,
            "id": f"toolu_{secrets.token_hex(12)}",
            "name": part.text,
            "input": {},
        }
    return {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})

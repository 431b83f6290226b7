"""The message, which is built up by the events of its stream."""

import secrets
from collections.abc import Sequence

from leadout.server.events import Delta, Ending, Usage, joined
from leadout.server.protocols.blocks import Block, Blocks
from leadout.server.protocols.fields import Json
from leadout.server.protocols.messages.bodies import MessageBody, signature_of
from leadout.server.protocols.reply import Event, Reply, Served, result_fields
from leadout.server.refusals import Refusal
from leadout.server.requests import arguments_object


class MessageReply(Reply):
    def __init__(self, body: MessageBody, served: Served) -> None:
        self.request, self.streams = body.request(), body.stream
        self._hides_thought = body.thinking is not None and body.thinking.display == "omitted"
        # Some models always think. A client that did not ask for thinking would take the thought
        # for the answer, so it is dropped. With tools it is kept, since the model needs it sent
        # back.
        self._drops_thought = not (body.asks_to_think or body.tools)
        self._served, self._blocks, self._is_cut = served, Blocks(), False
        self._content: list[Json] = []  # the finished blocks
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": served.name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            **served.identity,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        self.events(joined(deltas))
        return self._message

    def opening(self, prompt_tokens: int) -> list[Event]:
        """How much of the prompt is cached is not known yet. The last delta corrects the count."""
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return [{"type": "message_start", "message": self._message | {"usage": usage}}]

    def events(self, delta: Delta) -> list[Event]:
        parts = [p for p in delta.parts if not (p.kind == "thought" and self._drops_thought)]
        self._is_cut = delta.ending is not None and delta.ending.reason == "length"
        handlers = {"start": self._begin_block, "delta": self._add, "stop": self._end_block}
        steps = self._blocks.steps(parts, delta.ending is not None)
        events = [event for step, block in steps for event in handlers[step](block)]
        return events + self._finish(delta.ending) if delta.ending else events

    def keep_alive(self) -> list[Event]:
        return [{"type": "ping"}]

    def closing(self) -> list[Event]:
        return [{"type": "message_stop"}]

    def failure(self, refusal: Refusal) -> list[Event]:
        return [refusal.anthropic_body()]

    def _begin_block(self, block: Block) -> list[Event]:
        return [self._event("start", content_block=_empty(block))]

    def _add(self, block: Block) -> list[Event]:
        if block.kind == "call":
            return [self._delta("input_json", partial_json=block.pieces[-1])]
        if block.kind == "text":
            return [self._delta("text", text=block.pieces[-1])]
        return [] if self._hides_thought else [self._delta("thinking", thinking=block.pieces[-1])]

    def _end_block(self, block: Block) -> list[Event]:
        whole, events = _empty(block), []
        if block.kind == "thought":
            shown, hidden = ("", block.text) if self._hides_thought else (block.text, "")
            whole |= {"thinking": shown, "signature": signature_of(hidden)}
            events.append(self._delta("signature", signature=whole["signature"]))
        elif block.kind == "text":
            whole["text"] = block.text
        else:
            # Partial arguments are given only if the stop reason says that the answer was cut off.
            # Otherwise a client might write half of a file.
            whole["input"] = arguments_object(block.text, partial=self._is_cut)
        events.append(self._event("stop"))
        self._content.append(whole)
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
        result = {"usage": usage} | result_fields(self.request, self._served, ending)
        self._message = self._message | stop | {"content": self._content} | result
        return [{"type": "message_delta", "delta": stop, **result}]

    def _delta(self, kind: str, /, **fields: str) -> Event:
        return self._event("delta", delta={"type": f"{kind}_delta", **fields})

    def _event(self, name: str, **fields: object) -> Event:
        return {"type": f"content_block_{name}", "index": len(self._content), **fields}


def _empty(block: Block) -> Json:
    if block.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{block.key}", "name": block.name, "input": {}}
    if block.kind == "thought":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}

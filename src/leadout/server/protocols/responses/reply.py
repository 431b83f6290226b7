"""The response, which is built up by the events of its stream."""

import secrets
import time
from collections.abc import Sequence
from itertools import count
from types import MappingProxyType

from leadout.server.events import Delta, Ending, Part, Usage, joined
from leadout.server.protocols.fields import Json
from leadout.server.protocols.reply import Event, Reply, Served, token_logprobs
from leadout.server.protocols.responses.bodies import ResponseBody
from leadout.server.protocols.responses.store import ResponseStore
from leadout.server.refusals import Refusal

ECHOED_FIELDS = frozenset(
    {"instructions", "previous_response_id", "store", "max_output_tokens", "metadata"}
    | {"parallel_tool_calls", "temperature", "top_p", "top_logprobs", "truncation", "background"}
)
# By the type of an item: the name of the events that carry its text.
TEXT_EVENTS = MappingProxyType(
    {
        "reasoning": "reasoning_text",
        "message": "output_text",
        "function_call": "function_call_arguments",
    }
)


class ResponseReply(Reply):
    def __init__(self, body: ResponseBody, served: Served, store: ResponseStore) -> None:
        self._conversation = store.conversation(body)
        self.request, self.streams = body.request(self._conversation), body.stream
        self._store, self._tokenizer = store if body.store else None, served.tokenizer
        self._key, self._numbers = secrets.token_hex(16), count()
        self._output: list[Json] = []  # the finished items
        self._item: Json | None = None  # the one that is being written, as it began
        self._pieces: list[str] = []  # its text
        self._logprobs: list[Json] = []  # of all tokens since the last message ended
        self._unsent = 0  # the first of those that no event has carried
        stated = body.model_dump(
            include={"tools", "tool_choice", "text", "reasoning"}, by_alias=True, exclude_none=True
        )
        self._response = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            **{name: vars(body)[name] for name in sorted(ECHOED_FIELDS)},
            **stated,
            "tools": [{"parameters": None} | tool for tool in stated["tools"]],
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        self.events(joined(deltas))
        return self._response

    def opening(self, prompt_tokens: int) -> list[Event]:
        return [self._event(name, response=self._response) for name in ("created", "in_progress")]

    def events(self, delta: Delta) -> list[Event]:
        self._logprobs += token_logprobs(delta.logprobs, self._tokenizer)
        events = [event for part in delta.parts for event in self._add(part)]
        return events + self._finish(delta.ending) if delta.ending else events

    def failure(self, refusal: Refusal) -> list[Event]:
        error = refusal.body()["error"]
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        return [
            # The specification has the fields at the top, and OpenAI's clients look under "error".
            {**error, "type": "error", "error": error, "sequence_number": next(self._numbers)},
            self._event("failed", response=self._response | failed | {"output": self._output}),
        ]

    def _add(self, part: Part) -> list[Event]:
        kind = {"thought": "reasoning", "text": "message"}.get(part.kind, "function_call")
        events = []
        if part.kind == "call" or not self._item or self._item["type"] != kind:
            events = self._end_item("completed") + self._begin_item(kind, part)
        if part.kind == "call":
            return events
        self._pieces.append(part.text)
        fields: Json = {"delta": part.text}
        if kind == "message":
            fields["logprobs"], self._unsent = self._logprobs[self._unsent :], len(self._logprobs)
        return [*events, self._item_event(f"{TEXT_EVENTS[kind]}.delta", **fields)]

    def _begin_item(self, kind: str, part: Part) -> list[Event]:
        prefix, fields = "rs", dict[str, object](summary=[], content=[])
        if kind == "message":
            prefix, fields = "msg", {"role": "assistant", "content": []}
        elif kind == "function_call":
            call_id = f"call_{secrets.token_hex(12)}"
            prefix, fields = "fc", {"call_id": call_id, "name": part.text, "arguments": ""}
        index = len(self._output)
        item_id = f"{prefix}_{self._key}_{index}"
        self._item = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        events = [self._event("output_item.added", output_index=index, item=self._item)]
        if kind != "function_call":
            events.append(self._item_event("content_part.added", part=_content(kind, "", [])))
        return events

    def _end_item(self, status: str) -> list[Event]:
        if (item := self._item) is None:
            return []
        kind, text = item["type"], "".join(self._pieces)
        done = f"{TEXT_EVENTS[kind]}.done"
        if kind == "function_call":
            events = [self._item_event(done, name=item["name"], arguments=text)]
            item = item | {"status": status, "arguments": text}
        else:
            part = _content(kind, text, self._logprobs)
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = [self._item_event(done, **fields)]
            events.append(self._item_event("content_part.done", part=part))
            item = item | {"status": status, "content": [part]}
        if kind == "message":
            self._logprobs, self._unsent = [], 0
        events.append(self._event("output_item.done", output_index=len(self._output), item=item))
        self._output.append(item)
        self._item, self._pieces = None, []
        return events

    def _finish(self, ending: Ending) -> list[Event]:
        status, usage = (
            "incomplete" if ending.reason == "length" else "completed",
            Usage.of([ending]),
        )
        events = self._end_item(status)
        self._response = self._response | {
            "status": status,
            "incomplete_details": None
            if status == "completed"
            else {"reason": "max_output_tokens"},
            "completed_at": int(time.time()) if status == "completed" else None,
            "output": self._output,
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.generated,
                "output_tokens_details": {"reasoning_tokens": usage.thought},
                "total_tokens": usage.prompt + usage.generated,
            },
        }
        if self._store:
            self._store.add(self._response, self._conversation)
        return [*events, self._event(status, response=self._response)]

    def _item_event(self, name: str, /, **fields: object) -> Event:
        assert self._item
        place = {} if self._item["type"] == "function_call" else {"content_index": 0}
        index = len(self._output)
        return self._event(name, item_id=self._item["id"], output_index=index, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _content(kind: str, text: str, logprobs: list[Json]) -> Json:
    part: Json = {"type": TEXT_EVENTS[kind], "text": text}
    return part | {"annotations": [], "logprobs": logprobs} if kind == "message" else part

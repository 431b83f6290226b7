"""The response, which is built up by the events of its stream."""

import secrets
import time
from collections.abc import Sequence
from itertools import count
from types import MappingProxyType

from leadout.server.events import Delta, Ending, Usage, joined
from leadout.server.protocols.blocks import Block, Blocks
from leadout.server.protocols.fields import Json
from leadout.server.protocols.reply import Event, Reply, Served, result_fields, token_logprobs
from leadout.server.protocols.responses.bodies import ResponseBody
from leadout.server.protocols.responses.items import CALLS, tools_after
from leadout.server.protocols.responses.store import ResponseStore
from leadout.server.protocols.tools import Tool, by_full_name, custom_input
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
        "custom_tool_call": "custom_tool_call_input",
    }
)


class ResponseReply(Reply):
    codes_in_stream = ("context_length_exceeded",)  # Codex recognizes it nowhere else

    def __init__(self, body: ResponseBody, served: Served, store: ResponseStore) -> None:
        self._conversation = store.conversation(body)
        self.request, self.streams = body.request(self._conversation), body.stream
        self._store, self._served = store if body.store else None, served
        self._tools = by_full_name(tools_after(self._conversation, body.tools))
        self._key, self._numbers = secrets.token_hex(16), count()
        self._output: list[Json] = []  # the finished items
        self._blocks = Blocks()
        self._item: Json = {}  # the one that is being written, as it began
        self._logprobs: list[Json] = []  # of all tokens since the last message ended
        self._unsent = 0  # the first of those that no event has carried
        stated = body.model_dump(
            include={"tool_choice", "text", "reasoning"}, by_alias=True, exclude_none=True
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
            "tools": [*map(_echoed, body.tools)],
            **served.identity,
        }

    def whole(self, deltas: Sequence[Delta]) -> Json:
        self.events(joined(deltas))
        return self._response

    def opening(self, prompt_tokens: int) -> list[Event]:
        return [self._event(name, response=self._response) for name in ("created", "in_progress")]

    def events(self, delta: Delta) -> list[Event]:
        self._logprobs += token_logprobs(delta.logprobs, self._served.tokenizer)
        ending, events = delta.ending, []
        for step, block in self._blocks.steps(delta.parts, ending is not None):
            if step == "stop":
                is_cut = block.is_last and ending is not None and ending.reason == "length"
                events += self._end_item(block, "incomplete" if is_cut else "completed")
            else:
                events += self._begin_item(block) if step == "start" else self._add(block)
        return events + self._finish(ending) if ending else events

    def keep_alive(self) -> list[Event]:
        """Codex's idle timer is reset by an event, but not by a comment."""
        return [self._event("in_progress", response=self._response)]

    def failure(self, refusal: Refusal) -> list[Event]:
        error = refusal.body()["error"]
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        code = refusal.code if refusal.code in self.codes_in_stream else code
        failed = {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        return [
            # The specification has the fields at the top, and OpenAI's clients look under "error".
            {**error, "type": "error", "error": error, "sequence_number": next(self._numbers)},
            self._event("failed", response=self._response | failed | {"output": self._output}),
        ]

    def _begin_item(self, block: Block) -> list[Event]:
        prefix, fields = "rs", dict[str, object](type="reasoning", summary=[], content=[])
        if block.kind == "text":
            prefix, fields = "msg", {"type": "message", "role": "assistant", "content": []}
        elif block.kind == "call":
            tool = self._tools[block.name]
            prefix, fields = "fc", {"type": "function_call", "arguments": ""}
            if tool.type == "custom":
                prefix, fields = "ctc", {"type": "custom_tool_call", "input": ""}
            fields |= {"call_id": f"call_{block.key}"}
            fields |= tool.model_dump(include={"name", "namespace"}, exclude_none=True)
        item_id = f"{prefix}_{self._key}_{block.index}"
        self._item = {"id": item_id, "status": "in_progress", **fields}
        events = [self._event("output_item.added", output_index=block.index, item=self._item)]
        if block.kind != "call":
            part = _content(self._item["type"], "", [])
            events.append(self._item_event("content_part.added", part=part))
        return events

    def _add(self, block: Block) -> list[Event]:
        kind, fields = self._item["type"], dict[str, object](delta=block.pieces[-1])
        if kind == "custom_tool_call":  # its text is taken out of the arguments once they end
            return []
        if kind == "message":
            fields["logprobs"], self._unsent = self._logprobs[self._unsent :], len(self._logprobs)
        return [self._item_event(f"{TEXT_EVENTS[kind]}.delta", **fields)]

    def _end_item(self, block: Block, status: str) -> list[Event]:
        item, kind, text = self._item | {"status": status}, self._item["type"], block.text
        done = f"{TEXT_EVENTS[kind]}.done"
        if kind == "function_call":
            item["arguments"] = text
            events = [self._item_event(done, name=item["name"], arguments=text)]
        elif kind == "custom_tool_call":
            item["input"] = text = custom_input(text)
            events = [self._item_event(f"{TEXT_EVENTS[kind]}.delta", delta=text)]
            events.append(self._item_event(done, input=text))
        else:
            item["content"] = [part := _content(kind, text, self._logprobs)]
            fields = {name: part[name] for name in ("text", "logprobs") if name in part}
            events = [self._item_event(done, **fields)]
            events.append(self._item_event("content_part.done", part=part))
        if kind == "message":
            self._logprobs, self._unsent = [], 0
        self._output.append(item)
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def _finish(self, ending: Ending) -> list[Event]:
        status, usage = (
            "incomplete" if ending.reason == "length" else "completed",
            Usage.of([ending]),
        )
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
        self._response |= result_fields(self.request, self._served, ending)
        if self._store:
            self._store.add(self._response, self._conversation)
        return [self._event(status, response=self._response)]

    def _item_event(self, name: str, /, **fields: object) -> Event:
        place = {} if self._item["type"] in CALLS else {"content_index": 0}
        index = len(self._output)
        return self._event(name, item_id=self._item["id"], output_index=index, **place, **fields)

    def _event(self, name: str, /, **fields: object) -> Event:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _content(kind: str, text: str, logprobs: list[Json]) -> Json:
    part: Json = {"type": TEXT_EVENTS[kind], "text": text}
    return part | {"annotations": [], "logprobs": logprobs} if kind == "message" else part


def _echoed(tool: Tool) -> Json:
    always = {"parameters": None, "strict": False} if tool.type == "function" else {}
    return always | tool.model_dump(exclude_unset=True)

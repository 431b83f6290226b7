"""The latest responses, in memory, for previous_response_id."""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass

from leadout.server.protocols.fields import Json
from leadout.server.protocols.responses.bodies import ResponseBody
from leadout.server.protocols.responses.items import Item
from leadout.server.refusals import Refusal
from leadout.server.settings import MAX_STORED_RESPONSE_BYTES, MAX_STORED_RESPONSES


@dataclass(frozen=True)
class _Entry:
    """Kept as JSON text, so that its size is known."""

    response: bytes
    conversation: bytes  # the items that led to the response

    @property
    def size(self) -> int:
        return len(self.response) + len(self.conversation)


class ResponseStore:
    """A thread-safe LRU store of responses, for `previous_response_id`."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._lock, self._size = threading.Lock(), 0

    def add(self, response: Json, conversation: Sequence[Item]) -> None:
        items = [item.model_dump(by_alias=True, exclude_defaults=True) for item in conversation]
        entry = _Entry(*(json.dumps(x, ensure_ascii=False).encode() for x in (response, items)))
        with self._lock:
            self._entries[response["id"]] = entry
            self._size += entry.size
            while (
                self._size > MAX_STORED_RESPONSE_BYTES or len(self._entries) > MAX_STORED_RESPONSES
            ):
                self._size -= self._entries.pop(next(iter(self._entries))).size

    def response(self, response_id: str) -> bytes:
        return self._use(response_id, "response_id").response

    def delete(self, response_id: str) -> None:
        self._use(response_id, "response_id")
        with self._lock:
            if entry := self._entries.pop(response_id, None):
                self._size -= entry.size

    def conversation(self, body: ResponseBody) -> list[Item]:
        """The stored history and then the body's own items, with references resolved."""
        earlier: list[Json] = []
        if body.previous_response_id is not None:
            entry = self._use(body.previous_response_id, "previous_response_id")
            earlier = json.loads(entry.conversation) + json.loads(entry.response)["output"]
        outputs: dict[str, Json] = {}
        own = (self._referred(i, outputs) if i.type == "item_reference" else i for i in body.items)
        return [*map(Item.model_validate, earlier), *own]

    def _referred(self, reference: Item, outputs: dict[str, Json]) -> Item:
        """An item's id holds that of its response. `outputs` keeps the items found so far."""
        item_id = reference.id or ""
        if item_id not in outputs:
            response_id = "resp_" + item_id.partition("_")[2].partition("_")[0]
            output = json.loads(self._use(response_id, "input").response)["output"]
            outputs |= {item["id"]: item for item in output}
        if item_id not in outputs:
            raise Refusal(
                f"there is no item {item_id[:80]!r}; send it in full", "input", status=404
            )
        return Item.model_validate(outputs[item_id])

    def _use(self, response_id: str, param: str) -> _Entry:
        with self._lock:
            if entry := self._entries.pop(response_id, None):
                self._entries[response_id] = entry
                return entry
        is_previous = param == "previous_response_id"
        raise Refusal(
            f"the response {response_id[:80]!r} is not stored, or no longer; "
            "send the whole conversation as input",
            param,
            status=400 if is_previous else 404,
            code="previous_response_not_found" if is_previous else None,
        )

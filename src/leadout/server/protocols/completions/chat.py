"""The reply of /v1/chat/completions."""

import secrets
from collections import Counter

from leadout.server.events import Delta
from leadout.server.protocols.completions.bodies import ChatBody
from leadout.server.protocols.completions.choices import ChoicesReply
from leadout.server.protocols.fields import Json
from leadout.server.protocols.reply import Served, token_logprobs


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    prompt_in_choice = False

    def __init__(self, body: ChatBody, served: Served) -> None:
        super().__init__(body, served)
        self.request, self._calls = body.request(), Counter[int]()  # by answer

    def _content(self, delta: Delta) -> Json:
        message: Json = {"role": "assistant"} if delta.echo else {}
        if thought := delta.text("thought"):
            message["reasoning_content"] = thought
        if calls := self._tool_calls(delta):
            message["tool_calls"] = calls
        message["content"] = delta.text() or (None if self._calls[delta.index] else "")
        content: Json = (
            {"delta": message} if self.streams else {"message": message | {"refusal": None}}
        )
        if self.request.settings.logprobs is not None:
            entries = token_logprobs(delta.logprobs, self._tokenizer)
            content["logprobs"] = {"content": entries, "refusal": None}
        return content

    def _tool_calls(self, delta: Delta) -> list[Json]:
        calls: list[Json] = []
        for part in delta.parts:
            if part.kind == "call":
                place = {"index": self._calls[delta.index]} if self.streams else {}
                function = {"name": part.text, "arguments": ""}
                call_id = f"call_{secrets.token_hex(12)}"
                calls.append({**place, "id": call_id, "type": "function", "function": function})
                self._calls[delta.index] += 1
            elif part.kind == "arguments" and calls:
                calls[-1]["function"]["arguments"] += part.text
            elif part.kind == "arguments":  # of a call that an earlier chunk began
                index = self._calls[delta.index] - 1
                calls.append({"index": index, "function": {"arguments": part.text}})
        return calls

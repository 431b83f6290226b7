"""The reply of /v1/chat/completions."""

from collections import Counter, defaultdict

from leadout.server.events import Delta
from leadout.server.protocols.blocks import Blocks
from leadout.server.protocols.completions.bodies import ChatBody
from leadout.server.protocols.completions.choices import ChoicesReply
from leadout.server.protocols.fields import Json
from leadout.server.protocols.reply import Served, token_logprobs


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    prompt_in_choice = False

    def __init__(self, body: ChatBody, served: Served) -> None:
        super().__init__(body, served)
        self.request = body.request()
        self._blocks, self._calls = defaultdict[int, Blocks](Blocks), Counter[int]()  # by answer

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
        for step, block in self._blocks[delta.index].steps(delta.parts, bool(delta.ending)):
            if block.kind == "call" and step == "start":
                place = {"index": self._calls[delta.index]} if self.streams else {}
                function = {"name": block.name, "arguments": ""}
                call_id = f"call_{block.key}"
                calls.append({**place, "id": call_id, "type": "function", "function": function})
                self._calls[delta.index] += 1
            elif block.kind == "call" and step == "delta":
                if not calls:  # an earlier chunk began this call
                    index = self._calls[delta.index] - 1
                    calls.append({"index": index, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += block.pieces[-1]
        return calls

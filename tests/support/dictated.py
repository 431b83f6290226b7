"""A tiny model cannot call tools, so here the app runs in-process and the answers are dictated."""

import json
from dataclasses import replace

from fastapi.testclient import TestClient
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from leadout.loading.load import load_target
from leadout.server.app import app_for, engine_for
from leadout.server.settings import ServerSettings
from leadout.settings import LoadSettings
from tests.support.reply_shapes import CHAT, HELLO, chunks, whole
from tests.support.rig import forcing

END = 2
CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/City"}}, "required": ["city"]}
CITY["$defs"] = {"City": {"enum": ["Oslo", "Lima"]}}


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


WEATHER, CLOCK = tool("weather", CITY), tool("clock", description="Tells the time.")


class Dictated:
    """The model writes `answer` as far as a grammar lets it, or at random if that is None."""

    def __init__(self, folder, template, **settings):
        target, loader = load_target(folder, LoadSettings(threads=1))
        settings = ServerSettings(model="tiny", chat_template=template, **settings)
        self.engine = engine = engine_for(target, loader.load(None), settings)
        self.tokenizer, self.answer = target.tokenizer, None
        self._start, engine.inputs.for_chat_prompt = engine.inputs.for_chat_prompt, self._dictated
        app = app_for(engine, settings)
        self.http = TestClient(app, base_url="http://localhost")

    def _dictated(self, prompt, settings, choice):
        spelled = b"".join(map(self.tokenizer.vocabulary.spelling, prompt.tokens))
        self.prompt = spelled.decode()
        if self.answer is not None:
            answer = self.answer
            if prompt.thought == "open":
                opening, closing = prompt.thinking.opening, prompt.thinking.closing
                answer = answer.removeprefix(opening) if opening in answer else closing + answer
            dictation = forcing([*self.tokenizer.encode(answer), END], len(prompt.tokens))
            settings = replace(settings, logits_processors=[dictation, *settings.logits_processors])
        return self._start(prompt, settings, choice)

    def ask(self, answer=None, **fields):
        """A chat's outcome, once it is checked against a stream of drafted blocks."""
        self.answer = answer
        body = {"messages": HELLO, "tools": [WEATHER, CLOCK], "seed": 0, "max_tokens": 400} | fields
        choice = whole(self.http.post(CHAT, json=body | {"speculate": False}))["choices"][0]
        guess = {"type": "content", "content": (answer or "").replace("Oslo", "Rome")}
        body |= {"stream": True, "prediction": guess, "draft_length": 5, "stats": True}
        state, self.chunks = ChatCompletionStreamState(), chunks(self.http.post(CHAT, json=body))
        for chunk in self.chunks:
            state.handle_chunk(ChatCompletionChunk(**chunk))
        assert outcome(state.current_completion_snapshot.choices[0].to_dict()) == outcome(choice)
        return outcome(choice)


def outcome(choice):
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    text = message.get("reasoning_content", ""), message["content"] or ""
    return *text, calls, choice["finish_reason"]

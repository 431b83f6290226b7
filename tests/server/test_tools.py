"""A tiny model cannot call tools, so here the app runs in-process and the answers are dictated."""

import json
from dataclasses import replace

import pytest
import tokenizers
from fastapi.testclient import TestClient
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from leadout.engine.llm_engine import LLMEngine
from leadout.loading.load import load_target
from leadout.server.app import app_for
from leadout.server.settings import ServerSettings
from leadout.settings import LoadSettings
from tests.engine.rig import forcing
from tests.server.shapes import CHAT, HELLO, chunks, refusal, whole
from tests.tiny_models import write_llama
from tests.tiny_tokenizer import write_tokenizer

END = 2
# Short templates that write calls as the two families do.
QWEN = """{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]{{ m.content }}
{%- for c in m.tool_calls %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}
</tool_call>{% endfor %}{% endfor %}[assistant]{{ '<think>\\n' if enable_thinking }}"""
LLAMA = """{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]
{%- if 'tool_calls' in m %}{{ raise_exception('one call') if m.tool_calls | length != 1 }}
{%- set f = m.tool_calls[0].function %}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content }}{% endif %}{% endfor %}[assistant]"""  # noqa: E501
TEMPLATES = {"smollm2": None, "qwen": QWEN, "qwen with marker tokens": QWEN, "llama3": LLAMA}

CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/City"}}, "required": ["city"]}
CITY["$defs"] = {"City": {"enum": ["Oslo", "Lima"]}}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock", "description": "Tells the time."}}
STRICT = WEATHER | {"function": WEATHER["function"] | {"strict": True}}


class Dictated:
    def __init__(self, folder, form):
        target, loader = load_target(folder, LoadSettings(threads=1))
        engine = LLMEngine(target, loader.load(None))
        self.form, self.tokenizer, self.answer = form, target.tokenizer, None
        self._for_chat, engine.inputs.for_chat_prompt = (
            engine.inputs.for_chat_prompt,
            self._dictated,
        )
        app = app_for(engine, ServerSettings(model="tiny", chat_template=TEMPLATES[form]))
        self.http = TestClient(app, base_url="http://localhost")

    def _dictated(self, chat, settings, choice):
        prompt = self._for_chat(chat, settings, choice).tokens
        self.prompt = "".join(map(self.tokenizer.token_text, prompt))
        if self.answer is not None:
            tokens = [*self.tokenizer.encode(self.answer), END]
            settings = replace(settings, logits_processors=[forcing(tokens, len(prompt))])
        return self._for_chat(chat, settings, choice)

    def written(self, *calls):
        """These calls, in the model's form."""
        key = "parameters" if self.form == "llama3" else "arguments"
        each = [json.dumps({"name": name, key: arguments}) for name, arguments in calls]
        if self.form == "smollm2":
            return f"<tool_call>[{', '.join(each)}]</tool_call>"
        tagged = (f"<tool_call>\n{call}\n</tool_call>" for call in each)
        return "; ".join(each) if self.form == "llama3" else "\n".join(tagged)

    def ask(self, answer=None, **fields):
        """The choice, once it is checked against a stream of drafted blocks."""
        self.answer = answer
        body = {"messages": HELLO, "tools": [WEATHER, CLOCK], "seed": 0, "max_tokens": 200} | fields
        choice = whole(self.http.post(CHAT, json=body | {"speculate": False}))["choices"][0]
        guess = {"type": "content", "content": (answer or "").replace("Oslo", "Rome")}
        body |= {"stream": True, "prediction": guess, "draft_length": 5, "stats": True}
        state, parts = ChatCompletionStreamState(), chunks(self.http.post(CHAT, json=body))
        for part in parts:
            state.handle_chunk(ChatCompletionChunk(**part))
        self.stats = parts[-1]["choices"][0]["stats"]
        streamed = state.current_completion_snapshot.choices[0].to_dict()
        assert outcome(streamed) == outcome(choice)
        return outcome(choice)


def outcome(choice):
    message = choice["message"]
    functions = [call["function"] for call in message.get("tool_calls") or ()]
    calls = [(function["name"], json.loads(function["arguments"])) for function in functions]
    text = message.get("reasoning_content", ""), message["content"] or ""
    return *text, calls, choice["finish_reason"]


@pytest.fixture(scope="module", params=TEMPLATES)
def model(request, tmp_path_factory):
    folder = write_llama(tmp_path_factory.mktemp("tools"), max_position_embeddings=4096)
    if "marker" in request.param:
        write_tokenizer(folder, 298)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    model = Dictated(folder, request.param)
    with model.http:
        yield model


def test_calls_come_back_when_their_markers_are_split_over_blocks(model):
    calls = [("weather", {"city": "Oslo"}), ("clock", {})]
    assert model.ask(model.written(*calls)) == ("", "", calls, "tool_calls")
    assert 0 < model.stats["accepted"] < model.stats["drafted"]
    assert '"description": "Tells the time."' in model.prompt
    assert model.ask(model.written(*calls), parallel_tool_calls=False)[2] == calls[:1]


def test_a_call_cut_short_or_not_offered_is_text(model):
    answer = model.written(("clock", {}))
    _, text, calls, finish = model.ask(answer, max_tokens=12)
    assert (calls, finish) == ([], "length")
    assert text == answer[: max(len(text), 12)]
    assert model.ask(answer, tool_choice="none") == ("", answer, [], "stop")
    assert "clock" not in model.prompt
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WEATHER]}}
    assert model.ask(answer, tool_choice=only) == ("", answer, [], "stop")


def test_a_required_call_is_made_even_by_a_random_model(model):
    named = {"type": "function", "function": {"name": "clock"}}
    assert model.ask(tool_choice=named) == ("", "", [("clock", {})], "tool_calls")
    _, text, calls, finish = model.ask(
        tools=[WEATHER], tool_choice="required", parallel_tool_calls=False
    )
    assert (text, finish) == ("", "tool_calls")
    assert calls in ([("weather", {"city": "Oslo"})], [("weather", {"city": "Lima"})])


def test_required_calls_may_be_several(model):
    calls = [("clock", {}), ("weather", {"city": "Oslo"})]
    expected = calls[:1] if model.form == "llama3" else calls
    assert model.ask(model.written(*calls), tool_choice="required")[2] == expected


def test_a_strict_tool_gets_valid_arguments_and_words_stay_possible(model):
    preamble = "" if model.form == "llama3" else "One moment."
    answer = preamble + model.written(("weather", {"city": "Rome"}))
    _, text, calls, _ = model.ask(answer, tools=[STRICT], parallel_tool_calls=False)
    assert text == preamble
    assert calls in ([("weather", {"city": "Oslo"})], [("weather", {"city": "Lima"})])
    assert model.ask("No <need>.", tools=[STRICT]) == ("", "No <need>.", [], "stop")


def test_with_a_response_format_the_model_may_call_or_answer(model):
    fields = {"response_format": {"type": "json_object"}}
    if model.form == "llama3":
        response = model.http.post(CHAT, json={"messages": HELLO, "tools": [CLOCK], **fields})
        assert refusal(response).param == "response_format"
        return
    assert model.ask(model.written(("clock", {})), **fields)[2] == [("clock", {})]
    assert model.ask('{"a": 1}', **fields) == ("", '{"a": 1}', [], "stop")


def test_earlier_calls_and_their_results_reach_the_model(model):
    function = {"name": "weather", "arguments": '{"city":"Lima"}'}
    calls = [{"id": name, "type": "function", "function": function} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": n, "content": f"rain in {n}!"} for n in "ab"]
    system = {"role": "system", "content": "Be brief."}
    messages = [system, *HELLO, {"role": "assistant", "content": None, "tool_calls": calls}]
    model.ask("Wet.", messages=[*messages, *results])
    assert model.prompt.count('{"city": "Lima"}') == 2
    assert all(text in model.prompt for text in ("Be brief.", "rain in a!", "rain in b!"))


def test_thinking_comes_back_apart(model):
    assert model.ask("<think>\nOslo?\n</think>\n\nYes") == ("Oslo?", "Yes", [], "stop")
    if model.form.startswith("qwen"):
        opened = {"chat_template_kwargs": {"enable_thinking": True}}
        assert model.ask("Oslo?</think>Yes", **opened) == ("Oslo?", "Yes", [], "stop")
        assert model.ask("Yes", reasoning_effort="none") == ("", "Yes", [], "stop")

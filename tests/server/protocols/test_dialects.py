import json
import re

import pytest

from leadout.server.protocols.completions.bodies import ChatBody, CompletionBody
from leadout.server.protocols.dialects import NO_LIMIT, translated
from leadout.server.protocols.messages.bodies import MessageBody
from leadout.server.protocols.responses.bodies import ResponseBody
from leadout.server.refusals import Refusal
from tests.support.reply_shapes import CHAT, HELLO, MESSAGES, RESPONSES, TEXT, whole

SCHEMA = {"enum": [17]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
# What a client of llama.cpp sends with every request.
HARMLESS = {"typical_p": 1.0, "mirostat": 0, "dry_multiplier": 0.0, "repeat_last_n": 64}
HARMLESS |= {"lora": [{"id": 0, "scale": 0.0}], "grammar": "", "seed": -1, "images": None}


@pytest.mark.parametrize(
    ("schema", "theirs", "ours"),
    [
        (ChatBody, HARMLESS, {}),
        (ChatBody, {"seed": -2}, {"seed": -2}),
        (ChatBody, {"repeat_penalty": 1.1, "repeat_last_n": -1}, {"repetition_penalty": 1.1}),
        (ChatBody, {"n_predict": 5, "max_tokens": -1}, {"max_tokens": 5}),
        (ChatBody, {"options": {"num_predict": -1}}, {"max_tokens": NO_LIMIT}),
        (ChatBody, {"options": {"top_k": 4, "seed": -1}}, {"top_k": 4}),
        (ChatBody, {"format": SCHEMA}, FORMAT),
        (ChatBody, {"structured_outputs": {"json": SCHEMA, "regex": None}}, FORMAT),
        (ChatBody, {"response_format": {"type": "json_object", "schema": SCHEMA}}, FORMAT),
        (ChatBody, {"think": False}, NO_THINKING),
        (ChatBody, {"thinking": {"type": "disabled"}}, NO_THINKING),
        (ChatBody, {"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        (CompletionBody, {"echo": True, "think": False}, {"echo": True, "think": False}),
        (ResponseBody, {"max_tokens": 5, "n": 1}, {"max_output_tokens": 5}),
        (ResponseBody, {"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}}),
        (MessageBody, {"stop": ["a"], "system": "b"}, {"stop_sequences": ["a"], "system": "b"}),
    ],
)
def test_a_field_gets_its_usual_meaning(schema, theirs, ours):
    assert translated(theirs, schema.model_fields) == ours


@pytest.mark.parametrize(
    ("schema", "fields", "cause"),
    [
        (ChatBody, {"lora": [{"id": 0, "scale": 0.5}]}, "merge the adapter"),
        (ChatBody, {"options": {"mirostat": 2}}, "mirostat is not supported"),
        (ChatBody, {"repeat_penalty": 1.1, "repeat_last_n": 64}, "the whole text"),
        (ChatBody, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "differ"),
        (ChatBody, {"json_schema": SCHEMA, "format": "json"}, "differ"),
        (ChatBody, {"json_schema": "{}"}, "as an object"),
        (ChatBody, {"structured_outputs": {"structural_tag": "x"}}, "not supported"),
        (ChatBody, {"system": "Be brief."}, "with the role system"),
        (ChatBody, {"thinking": {"type": "enabled", "budget_tokens": 9}}, "no budget"),
        (CompletionBody, {"images": ["aGk="]}, "text only"),
        (CompletionBody, {"messages": HELLO}, "send a chat to /v1/chat/completions"),
        (ResponseBody, {"stop": ["a"]}, "stop is not supported"),
        (MessageBody, {"n": 2}, "n is not supported"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(schema, fields, cause):
    with pytest.raises(Refusal, match=cause):
        translated(fields, schema.model_fields)


def test_a_seed_of_minus_one_is_fresh_each_time(served):
    body = {"messages": HELLO, "max_tokens": 1, "seed": -1, "stats": True}
    seeds = {whole(served.http.post(CHAT, json=body))["choices"][0]["stats"]["seed"] for _ in "ab"}
    assert len(seeds - {-1}) == 2


def test_max_tokens_of_minus_one_lifts_the_limit(served):
    body = {"prompt": "a", "max_tokens": -1, "regex": "[0-9]{40}"}
    assert re.fullmatch("[0-9]{40}", whole(served.http.post(TEXT, json=body))["choices"][0]["text"])


def test_a_constraint_holds_on_every_route(served):
    def reply(path, **fields):
        return served.http.post(path, json={"max_tokens": 30} | fields).json()

    schema = {"json_schema": SCHEMA}
    assert reply(CHAT, messages=HELLO, **schema)["choices"][0]["message"]["content"] == "17"
    assert reply(RESPONSES, input=HELLO, **schema)["output"][0]["content"][0]["text"] == "17"
    assert reply(MESSAGES, messages=HELLO, **schema)["content"][0]["text"] == "17"
    for choice in "a.b (c|d)*", json.dumps({"x-y": ["/\\ #"]}):
        assert reply(TEXT, prompt="a", guided_choice=[choice])["choices"][0]["text"] == choice

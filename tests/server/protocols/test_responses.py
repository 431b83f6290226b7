import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from leadout.server.protocols.responses import store
from tests.support.dictated import CITY
from tests.support.reply_shapes import RESPONSES, named_events, refusal
from tests.support.tool_families import QWEN

WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
ANSWER = QWEN.thought.format("Two?") + "Wait." + QWEN.calls(*[("weather", {"city": "Oslo"})] * 2)
SEEDED = {"model": "tiny", "max_output_tokens": 120, "extra_body": {"seed": 1}}


def respond(model, answer, **fields):
    model.answer = answer
    response = model.http.post(RESPONSES, json={"input": "Hi", "tools": [WEATHER]} | fields)
    if fields.get("stream"):
        return named_events(response, ResponseStreamEvent)
    assert response.status_code == 200, response.text
    Response.model_validate(response.json())
    return response.json()


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def test_a_stream_builds_the_items_of_the_whole_response(dictated):
    whole = respond(dictated, ANSWER)
    thought, words, *calls = whole["output"]
    assert (thought["content"][0]["text"], words["content"][0]["text"]) == ("Two?", "Wait.")
    assert [json.loads(call["arguments"]) for call in calls] == [{"city": "Oslo"}] * 2
    assert 0 < whole["usage"]["output_tokens_details"]["reasoning_tokens"] < 20

    events = respond(dictated, ANSWER, stream=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    assert without_ids(done) == without_ids(whole["output"])
    for item, text in zip(done, ["Two?", "Wait.", *['{"city": "Oslo"}'] * 2], strict=True):
        assert "".join(e.get("delta", "") for e in events if e.get("item_id") == item["id"]) == text


def test_a_stored_response_a_reference_and_the_items_themselves_give_one_prompt(dictated):
    first = respond(dictated, ANSWER, instructions="Only once.")
    results = [
        {"type": "function_call_output", "call_id": call["call_id"], "output": "Rain."}
        for call in first["output"][2:]
    ]
    question = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    prompts = set()
    for fields in (
        {"previous_response_id": first["id"], "input": results},
        {"input": [*question, *first["output"], *results]},
        {"input": [*question, *references, *results]},
    ):
        respond(dictated, "Wet.", **fields)
        prompts.add(dictated.prompt)
    (prompt,) = prompts
    assert "[user]Hi[assistant]Two?Wait.<tool_call>" in prompt
    assert (prompt.count("[tool]Rain."), "Only once." in prompt) == (2, False)


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_STORED_RESPONSES", 2), ("MAX_STORED_RESPONSE_BYTES", 5500)]
)
def test_the_store_is_bounded_and_says_what_it_lacks(dictated, monkeypatch, limit, value):
    monkeypatch.setattr(store, limit, value)
    ids = [respond(dictated, "a", metadata={"a": "x" * 1200})["id"] for _ in range(3)]
    ids.append(respond(dictated, "a", store=False)["id"])
    statuses = [dictated.http.get(f"{RESPONSES}/{each}").status_code for each in ids]
    assert statuses == [404, 200, 200, 404]
    assert dictated.http.delete(f"{RESPONSES}/{ids[1]}").json()["deleted"]
    body = {"input": "a", "previous_response_id": ids[1]}
    assert refusal(dictated.http.post(RESPONSES, json=body)).code == "previous_response_not_found"


def test_an_answer_that_is_cut_short_is_incomplete(dictated):
    last = respond(dictated, ANSWER, max_output_tokens=4, stream=True)[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in last["response"]["output"]] == ["incomplete"]


def test_logprobs_come_with_the_text(dictated):
    *events, last = respond(dictated, "Yes.", top_logprobs=2, stream=True)
    entries = last["response"]["output"][0]["content"][0]["logprobs"]
    assert "".join(entry["token"] for entry in entries) == "Yes."
    assert [x for event in events if "delta" in event for x in event["logprobs"]] == entries


def test_the_official_client_calls_a_tool_and_parses_an_answer(served):
    responses, tools = served.client.responses, [WEATHER | {"strict": True}]
    named = {"type": "function", "name": "weather"}
    with responses.stream(**SEEDED, input="Weather?", tools=tools, tool_choice=named) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert call.parsed_arguments["city"] in ("Oslo", "Lima")
    assert responses.retrieve(first.id).output[0].call_id == call.call_id

    class Verdict(pydantic.BaseModel):
        wet: bool

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain."}
    turn = {"input": [result], "previous_response_id": first.id}
    second = responses.parse(**SEEDED, **turn, text_format=Verdict)
    assert isinstance(second.output_parsed, Verdict)
    assert responses.input_tokens.count(**turn).input_tokens == second.usage.input_tokens


def test_a_failure_in_mid_stream_reaches_the_official_client(served):
    dead_end = {"grammar": 'start: "ab" a\na: "c" a'}
    with pytest.raises(openai.APIError, match="grammar"):
        list(served.client.responses.create(input="a", stream=True, extra_body=dead_end))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": []}, "input"),
        ({"input": [{"type": "compaction_trigger"}]}, "input[0]"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
        ),
        ({"input": [{"role": "user", "content": ""}] * 2049}, "input"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "web_search"}}, "tool_choice"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_field_is_named(served, fields, param):
    body = {"input": "a", "max_output_tokens": 1} | fields
    assert refusal(served.http.post(RESPONSES, json=body)).param == param

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from tests.support.dictated import CITY
from tests.support.reply_shapes import HELLO, MESSAGES, named_events
from tests.support.tool_families import QWEN

WEATHER = {"name": "weather", "input_schema": CITY}
ANSWER = QWEN.thought.format("Oslo?") + "Wait." + QWEN.calls(("weather", {"city": "Oslo"}))
BODY = {"model": "tiny", "messages": HELLO, "max_tokens": 200}


def send(model, answer, **fields):
    model.answer = answer
    response = model.http.post(MESSAGES, json=BODY | {"tools": [WEATHER]} | fields)
    if fields.get("stream"):
        return named_events(response, RawMessageStreamEvent)
    assert response.status_code == 200, response.text
    return Message.model_validate(response.json())


def test_a_stream_builds_the_blocks_of_the_whole_message(dictated):
    message = send(dictated, ANSWER)
    thought, words, call = message.content
    assert (thought.thinking, words.text, call.input) == ("Oslo?", "Wait.", {"city": "Oslo"})
    assert message.stop_reason == "tool_use"

    first, *blocks, delta, last = send(dictated, ANSWER, stream=True)
    assert (first["type"], last["type"]) == ("message_start", "message_stop")
    texts = ["", "", ""]
    for event in blocks:
        piece = event.get("delta", {})
        texts[event["index"]] += "".join(
            piece.get(k, "") for k in ("thinking", "text", "partial_json")
        )
    assert texts == ["Oslo?", "Wait.", '{"city": "Oslo"}']
    usage, prompt = delta["usage"], first["message"]["usage"]["input_tokens"]
    assert (
        prompt == usage["input_tokens"] + usage["cache_read_input_tokens"] > usage["input_tokens"]
    )


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_the_thought_and_the_results_come_back_to_the_model(dictated, display):
    thinking = {"type": "adaptive", "display": display}
    content = send(dictated, ANSWER, thinking=thinking).to_dict()["content"]
    assert content[0]["thinking"] == ("" if display == "omitted" else "Oslo?")
    result = {"type": "tool_result", "tool_use_id": content[2]["id"], "is_error": True}
    blocks = [
        result | {"content": [{"type": "text", "text": "down"}]},
        {"type": "text", "text": "So?"},
    ]
    turns = [{"role": "assistant", "content": content}, {"role": "user", "content": blocks}]
    system = [
        {"type": "text", "text": text} for text in ("x-anthropic-billing-header: a=1;", "A", "B")
    ]
    send(dictated, "Sorry.", messages=[*HELLO, *turns], system=system, thinking=thinking)
    assert "[system]A\n\nB[user]" in dictated.prompt
    assert "[assistant]Oslo?Wait.<tool_call>" in dictated.prompt
    assert dictated.prompt.endswith("[tool]Error: down[user]So?[assistant]")


def test_thinking_can_be_switched_off_or_held_to_a_budget(dictated):
    send(dictated, "Yes", thinking={"type": "disabled"})
    assert dictated.prompt.endswith("</think>\n\n")
    budget = {"type": "enabled", "budget_tokens": 5}
    guess = {"draft_length": 3, "thinking": budget}
    thought, words = send(dictated, "<think>0123456789", **guess).content
    assert (thought.thinking, words.text) == ("0123", "56789")
    assert send(dictated, "0123456789", **guess).content[0].text == "0123456789"


def test_the_reason_to_stop_is_given(dictated):
    stopped = send(dictated, "one two three", stop_sequences=["six", " two"])
    assert (stopped.content[0].text, stopped.stop_reason) == ("one", "stop_sequence")
    assert stopped.stop_sequence == " two"
    assert send(dictated, "one").stop_reason == "end_turn"
    cut = send(dictated, QWEN.calls(("weather", {"city": "0" * 200})), max_tokens=150)
    assert (cut.stop_reason, cut.content[0].input["city"][:3]) == ("max_tokens", "000")


def test_a_call_that_the_model_breaks_off_has_no_arguments_that_could_be_run(dictated):
    answer = QWEN.calls(("weather", {"city": "0" * 100})).partition('0"')[0]
    assert [*send(dictated, answer).content[0].input] == ["arguments"]


def test_the_official_client_calls_a_tool_and_follows_a_schema(served):
    messages, seed = served.anthropic.messages, {"extra_body": {"seed": 1}}
    choice = {"type": "tool", "name": "weather"}
    with messages.stream(**BODY, **seed, tools=[WEATHER], tool_choice=choice) as stream:
        first = stream.get_final_message()
    (call,) = first.content
    assert (first.stop_reason, call.input["city"] in ("Oslo", "Lima")) == ("tool_use", True)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain."}
    turns = [
        *HELLO,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    form = {"format": {"type": "json_schema", "schema": {"enum": ["wet"]}}}
    second = messages.create(**BODY | {"messages": turns}, output_config=form)
    assert (second.content[0].text, second.stop_reason) == ('"wet"', "end_turn")
    count = messages.count_tokens(model="tiny", messages=turns).input_tokens
    assert count == second.usage.input_tokens + second.usage.cache_read_input_tokens


def test_a_failure_in_mid_stream_reaches_the_official_client(served):
    dead_end = {"grammar": 'start: "ab" a\na: "c" a'}
    with pytest.raises(anthropic.APIStatusError, match="grammar"):
        list(served.anthropic.messages.create(**BODY, stream=True, extra_body=dead_end))


IMAGE = [{"type": "image", "source": {"type": "base64", "data": "AAAA"}}]
SEARCH = {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}


@pytest.mark.parametrize(
    ("path", "fields", "status", "cause"),
    [
        ("", {"max_tokens": None}, 400, "max_tokens is missing"),
        ("", {"stop_sequences": ["a"] * 17}, 400, "at most 16"),
        ("", SEARCH | {"tool_choice": {"type": "tool", "name": "web_search"}}, 400, "hosted tool"),
        ("", {"container": "a"}, 400, "container is not supported"),
        ("", {"system": "a " * 2**19}, 400, "prompt is too long"),
        ("/count_tokens", {"messages": [{"role": "user", "content": IMAGE}]}, 400, "text only"),
        ("/count_tokens", {"system": "a" * 2**25}, 413, "bytes"),
        ("/batches", {}, 404, "there is no POST"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_have_anthropics_shape(served, path, fields, status, cause):
    response = served.http.post(MESSAGES + path, json=BODY | fields)
    kind = {400: "invalid_request_error", 404: "not_found_error", 413: "request_too_large"}[status]
    body = response.json()
    assert (response.status_code, body["type"], body["error"]["type"]) == (status, "error", kind)
    assert cause in body["error"]["message"]

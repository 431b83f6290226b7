"""Tool calls and thinking through the app, in each family's form and in both directions."""

import jsonschema
import pytest

from leadout.server.tools.detection import form_of
from tests.support.dictated import CITY, CLOCK, WEATHER, Dictated, tool
from tests.support.reply_shapes import CHAT, HELLO, refusal
from tests.support.stream_cuts import however_cut
from tests.support.tool_families import FAMILIES

# llama.cpp's copies, in its models/templates.
REAL_TEMPLATES = {
    "Qwen-Qwen3-0.6B": "qwen",
    "Qwen3.5-4B": "qwen3.5",
    "meta-llama-Llama-3.2-3B-Instruct": "llama3",
    "ibm-granite-granite-3.3-2B-Instruct": "granite",
    "mistralai-Mistral-Nemo-Instruct-2407": "mistral list",
    "mistralai-Ministral-3-14B-Reasoning-2512": "mistral",
    "google-gemma-4-31B-it": "gemma4",
    "openai-gpt-oss-120b": "harmony",
}
# The family, whether its markers are special tokens (None if they are text), and a real template.
MODELS = [
    *(pytest.param((name, True, None), id=name) for name in FAMILIES),
    pytest.param(("qwen", False, None), id="qwen with ordinary tokens"),
    *(pytest.param((name, None, None), id=f"{name} in text") for name in ("qwen", "qwen3.5")),
    *(
        pytest.param((name, True, file), id=file, marks=pytest.mark.oracle)
        for file, name in {**REAL_TEMPLATES, "HuggingFaceTB/SmolLM3-3B": "smollm3"}.items()
    ),
]
OSLO, LIMA = ("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"})
STRICT = tool("weather", CITY, strict=True)
THINK = {"reasoning_effort": "medium"}
EDIT = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "dry": {"type": "boolean"},
        "lines": {"type": "array", "items": {"type": "integer"}, "maxItems": 3},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "place": {"$ref": "#/$defs/Place"},
        "tag": {"type": "string", "pattern": "^[0-9]{2}$"},
    },
    "required": ["code", "tag"],
    "$defs": {"Place": {"type": "object", "properties": {"in": {"$ref": "#/$defs/Place"}}}},
}
ARGUMENTS = {"code": 'if a < "é\\":\n  b({c}, [1])\n', "dry": True, "lines": [1, 20], "note": None}
ARGUMENTS |= {"place": {"in": {}}, "tag": "12"}


def real_template(request, name):
    if "/" not in name:
        folder = request.getfixturevalue("llama_cpp_dir") / "models/templates"
        return (folder / f"{name}.jinja").read_text("utf-8")
    from leadout.checkpoints import open_checkpoint

    return open_checkpoint(name).tokenizer().chat_template


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    name, special, file = request.param
    family = FAMILIES[name]
    template = real_template(request, file) if file else family.template
    model = Dictated(family.write_model(tmp_path_factory.mktemp("tools"), special), template)
    model.family, model.form = family, form_of(model.tokenizer, template)
    with model.http:
        yield model


def test_calls_come_back_when_their_markers_are_split_over_blocks(model):
    assert model.form.name == model.family.form
    calls = [OSLO] if model.family.joiner is None else [OSLO, ("clock", {})]
    for choice in "required", "auto":
        assert model.ask(model.family.calls(*calls), tool_choice=choice)[1:] == (
            ("", calls, "tool_calls")
        )
    stats = model.chunks[-1]["choices"][0]["stats"]
    assert 0 < stats["accepted"] < stats["drafted"]
    assert "Tells the time." in model.prompt
    assert model.ask(model.family.calls(*calls), parallel_tool_calls=False)[2] == [OSLO]


def test_values_keep_their_types_and_a_strict_grammar_allows_them(model):
    answer = model.family.calls(("edit", ARGUMENTS))
    assert model.ask(answer, tools=[tool("edit", EDIT, strict=True)])[2] == [("edit", ARGUMENTS)]
    pieces = [c["choices"][0]["delta"].get("tool_calls") for c in model.chunks]
    assert sum(map(bool, pieces)) > 3  # the arguments stream
    assert however_cut(answer, model.form, edit=EDIT) == ("", "", [("edit", ARGUMENTS)])


def test_a_strict_tool_gets_valid_arguments_and_words_stay_possible(model):
    words = "" if model.family.joiner is None else "One moment."
    answer = words + model.family.calls(("weather", {"city": "Rome"}))
    _, text, calls, _ = model.ask(answer, tools=[STRICT], parallel_tool_calls=False)
    assert (text, calls) in ((words, [OSLO]), (words, [LIMA]))
    answer = model.family.header + "No <need>."
    assert model.ask(answer, tools=[STRICT]) == ("", "No <need>.", [], "stop")


def test_only_what_is_strict_is_enforced(model):
    word = {"type": "string", "pattern": "^(?!x)"}
    loose = tool("find", {"type": "object", "properties": {"a": word, "b": {"$ref": "else.json"}}})
    call = "find", {"a": "x", "c": "y"}
    assert model.ask(model.family.calls(call), tools=[STRICT, loose])[2] == [call]
    call = "find", {"a": "y"}
    assert model.ask(model.family.calls(call), tools=[loose], tool_choice="required")[2] == [call]


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {}, "allOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}]},
        {"properties": {}, "oneOf": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/B"}]},
        {"properties": {"b": {"const": "z"}}, "$ref": "#/$defs/A"},
    ],
    ids=["allOf", "oneOf", "$ref"],
)
def test_properties_may_come_through_combinators(model, schema):
    parts = {
        name: {"properties": {name.lower(): {"const": value}}, "required": [name.lower()]}
        for name, value in (("A", 1), ("B", "z"))
    }
    schema = schema | {"$defs": parts}
    arguments = {"a": 1} if "allOf" not in schema else {"a": 1, "b": "z"}
    answer = model.family.calls(("f", arguments | {"a": 2}))
    ((_, found),) = model.ask(answer, tools=[tool("f", schema, strict=True)])[2]
    jsonschema.validate(found, schema)


def test_a_required_call_is_made_even_by_a_random_model(model):
    fields = {"chat_template_kwargs": {"enable_thinking": False}}
    if model.family.form in ("Harmony", "Mistral") and model.family.thought:
        pytest.skip("not applicable: a random model's thought would never end")
    named = {"type": "function", "function": {"name": "clock"}}
    assert model.ask(tool_choice=named, **fields) == ("", "", [("clock", {})], "tool_calls")
    calls = model.ask(tools=[WEATHER], tool_choice="required", parallel_tool_calls=False, **fields)
    assert calls[2] in ([OSLO], [LIMA])


def test_a_tool_that_is_not_offered_is_not_called(model):
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [WEATHER]}}
    for choice in "none", only:
        _, text, calls, finish = model.ask(model.family.calls(("clock", {})), tool_choice=choice)
        assert (bool(text), calls, finish) == (True, [], "stop")
        assert "clock" not in model.prompt


def test_with_a_response_format_the_model_may_call_or_answer(model):
    fields = {"response_format": {"type": "json_object"}}
    if model.family.form == "Llama 3":
        response = model.http.post(CHAT, json={"messages": HELLO, "tools": [CLOCK], **fields})
        assert refusal(response).param == "response_format"
        return
    assert model.ask(model.family.calls(OSLO), **fields)[2] == [OSLO]
    assert model.ask(model.family.header + '{"a": 1}', **fields) == ("", '{"a": 1}', [], "stop")


def test_a_model_thinks_before_a_constraint_and_past_a_stop_string(model):
    family = model.family
    if not family.thought:
        pytest.skip("not applicable: it does not think")
    thought, expected = family.thought.format("Oslo? STOP <b>"), "Oslo? STOP <b>"
    words = thought + family.header
    assert model.ask(words + "Yes STOP", stop=" STOP", **THINK) == (expected, "Yes", [], "stop")
    fields = {"tools": None, "response_format": {"type": "json_object"}, **THINK}
    assert model.ask(words + '{"a": 1}', **fields) == (expected, '{"a": 1}', [], "stop")
    for fields in {"tool_choice": "required"}, {"tools": [STRICT]}:
        outcome = model.ask(thought + family.calls(OSLO), **fields, **THINK)
        assert outcome == (expected, "", [OSLO], "tool_calls")


def test_earlier_calls_their_results_and_the_thought_reach_the_model(model):
    arguments = {"a": '{"city":"Lima"}', "b": '{"city": "Bergen is cut of'}
    calls = [
        {"id": name, "type": "function", "function": {"name": "weather", "arguments": text}}
        for name, text in arguments.items()
    ]
    turn = {"role": "assistant", "tool_calls": calls, "reasoning_content": "Two cities."}
    results = [{"role": "tool", "tool_call_id": n, "content": f"rain in {n}!"} for n in "ab"]
    model.ask("Wet.", messages=[*HELLO, turn, *results], max_tokens=1, **THINK)
    places = map(model.prompt.rindex, ("Lima", "rain in a!", "rain in b!"))
    assert (found := list(places)) == sorted(found)
    assert "Bergen is cut of" in model.prompt
    if model.family.thought and model.family.form != "SmolLM3":  # whose template drops it
        assert "Two cities." in model.prompt


def test_any_order_of_roles_is_answered_and_nothing_is_dropped(model):
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    roles = "system developer assistant user user assistant assistant system user".split()  # noqa: SIM905
    messages = [{"role": role, "content": f"text {n}."} for n, role in enumerate(roles)]
    messages += [{"role": "assistant", "tool_calls": [call]}]
    messages += [{"role": "tool", "tool_call_id": "a", "content": f"text {n}."} for n in (9, 10)]
    model.ask("Hi", messages=[*messages, {"role": "user", "content": "text 11."}], max_tokens=1)
    # Mistral Nemo's template shows the system message only before a last message from the user.
    start = 2 if "[AVAILABLE_TOOLS][{" in model.prompt and "[THINK]" not in model.prompt else 0
    assert [n for n in range(start, 12) if f"text {n}." not in model.prompt] == []


@pytest.mark.oracle
@pytest.mark.parametrize(
    "name",
    [
        *(name for name in REAL_TEMPLATES if "granite" not in name),  # whose template drops calls
        *("Qwen-Qwen2.5-7B-Instruct", "Qwen3-Coder", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
        *("ibm-granite-granite-4.0", "Mistral-Small-3.2-24B-Instruct-2506"),
        "unsloth-mistral-Devstral-Small-2507",
    ],
)
def test_the_call_that_a_real_template_writes_is_read_at_every_cut(request, tmp_path, name):
    model = Dictated(FAMILIES["generic"].write_model(tmp_path), real_template(request, name))
    template = real_template(request, name)
    form, tools = form_of(model.tokenizer, template), [tool("edit", EDIT, description="Edits.")]
    call = {"id": "a", "type": "function", "function": {"name": "edit", "arguments": ARGUMENTS}}
    turns = form.history([*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}])
    text = model.tokenizer.render_chat(turns, tools=tools, chat_template=template)
    start = {"Harmony": " to=functions.", "Llama 3": '{"name": "edit"'}.get(form.name, form.opening)
    text = text[text.rindex(start) :]
    ends = "<|im_end|>", "<|eot_id|>", "<|call|>", "<|tool_response>", "<|end_of_text|>"
    text = text[: min(text.index(end) for end in ends if end in text)]
    assert however_cut(text, form, edit=EDIT) == ("", "", [("edit", ARGUMENTS)])

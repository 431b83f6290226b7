"""A conversation reaches a template in a shape that the template takes."""

from dataclasses import replace
from itertools import pairwise

import pytest

from leadout.engine.llm_engine import LLMEngine
from leadout.loading.load import load_target
from leadout.server.bodies import UnknownFields
from leadout.server.chat_format import ChatFormat
from leadout.server.protocols.messages.bodies import CountBody
from leadout.server.protocols.responses.bodies import ResponseBody
from leadout.server.requests import Conversation, Function, Offer, tool_call
from leadout.settings import LoadSettings
from tests.support.reply_shapes import HELLO, MESSAGES
from tests.support.tool_families import FAMILIES, QWEN, template

CONTEXT = 8192
LEVELS = (
    "{% set level = reasoning_effort | default('xhigh') %}"
    "{{ raise_exception('no such effort') if level not in ('low', 'medium', 'xhigh') }}"
    "{{ level }}{% if enable_thinking is false %} off{% endif %}"
)
PRINTS_ANY = "{{ reasoning_effort | default('medium') }}{# <|channel|>analysis<|message|> #}"
CALL = "<tool_call>\n{{ f | tojson }}\n</tool_call>"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    folder = QWEN.write_model(tmp_path_factory.mktemp("format"))
    target, loader = load_target(folder, LoadSettings(threads=1))
    return LLMEngine(target, loader.load(None))


@pytest.fixture
def prompter(engine):
    """For a template, a function that gives the names of a conversation's tokens."""

    def for_template(source):
        chat_format = ChatFormat(engine, source, UnknownFields(strict=True))
        name = engine.target.tokenizer.token_text
        return lambda conversation: [*map(name, chat_format.prompt(conversation).tokens)]

    return for_template


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (LEVELS, ["xhigh off", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]),
        (PRINTS_ANY, ["low", "low", "low", "medium", "high", "high", "high"]),
        ("{{ 'most' if reasoning_effort == 'max' else 'some' }}", [*["some"] * 5, *["most"] * 2]),
        ("{{ 'off' if reasoning_effort == 'none' else 'on' }}", ["off", *["on"] * 6]),
        ("{{ '<think>' }}", ["<think>"] * 7),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_has(prompter, source, expected):
    prompt, efforts = prompter(source), ("none", "minimal", "low", "medium", "high", "xhigh", "max")
    assert ["".join(prompt(Conversation(turns=HELLO, effort=e))) for e in efforts] == expected


def test_so_does_an_effort_among_the_templates_variables(prompter):
    conversation = Conversation(turns=HELLO, template_kwargs={"reasoning_effort": "high"})
    assert "".join(prompter(LEVELS)(conversation)) == "xhigh"


@pytest.mark.parametrize(
    ("fields", "with_switch", "without"),
    [
        ({}, "xhigh off", "low"),
        ({"thinking": {"type": "disabled"}}, "xhigh off", "low"),
        ({"output_config": {"effort": "medium"}}, "medium off", "medium"),
        ({"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, "xhigh", "high"),
        ({"chat_template_kwargs": {"enable_thinking": True}}, "xhigh", "medium"),
    ],
)
def test_messages_thinks_only_when_asked(prompter, fields, with_switch, without):
    conversation = CountBody.model_validate({"messages": HELLO} | fields).conversation()
    texts = ["".join(prompter(source)(conversation)) for source in (LEVELS, PRINTS_ANY)]
    assert texts == [with_switch, without]


def test_a_thought_that_was_not_asked_for_is_not_the_first_block(dictated):
    dictated.answer = QWEN.thought.format("Hm.") + "Yes."
    message = dictated.http.post(MESSAGES, json={"messages": HELLO, "max_tokens": 50}).json()
    assert message["content"] == [{"type": "text", "text": "Yes."}]


def test_a_schema_that_the_template_fails_on_moves_into_the_description(prompter):
    listing = (
        "{% for f in tools | map(attribute='function') %}{{ f.name }}({{ f.description }})"
        "{% for name, p in f.parameters.properties.items() %}"
        "{{ name + ':' + p.type + '=' + p.default | default('') }}({{ p.description }})"
        "{% endfor %}{% endfor %}"
    )
    source = template(CALL).replace("{{ tools | tojson if tools }}", listing)
    schemas = {
        "a": {"properties": {"n": {"type": "integer", "enum": [1, 2, 4], "default": 1}}},
        "b": {"properties": {"s": {"type": "string", "default": "x"}}},
        "c": {"anyOf": [{"type": "object"}]},
    }
    offer = Offer([Function(name, parameters=schema) for name, schema in schemas.items()])
    assert "".join(prompter(source)(Conversation(turns=HELLO, offer=offer))).startswith(
        'a()n:integer=(JSON schema: {"type": "integer", "enum": [1, 2, 4], "default": 1})'
        "b()s:string=x()"
        'c(JSON schema of the arguments: {"anyOf": [{"type": "object"}]})[user]'
    )


@pytest.mark.parametrize(
    "check",
    [
        "raise_exception('no call') if m.role == 'tool' and not loop.previtem.tool_calls",
        "raise_exception('no user') if 'user' not in messages | map(attribute='role')",
        "m.tool_calls[0].function.arguments.a + 1 if m.tool_calls",
    ],
)
def test_a_history_that_the_template_refuses_is_reshaped(prompter, check):
    turns = [
        {"role": "tool", "tool_call_id": "z", "content": "first"},
        {"role": "assistant", "content": "", "tool_calls": [tool_call("a", "f", {"a": "second"})]},
        {"role": "tool", "tool_call_id": "a", "content": "third"},
    ]
    prompt = prompter(template(CALL, turn="{{ " + check + " }}"))
    text = "".join(prompt(Conversation(turns=turns)))
    assert text.index("first") < text.index("second") < text.index("third")


@pytest.mark.parametrize("family", ["generic", "smollm3"])
def test_markers_stay_text_in_the_calls_and_tools_that_the_server_writes(prompter, family):
    def markers(text):
        turn = {
            "role": "assistant",
            "content": "",
            "tool_calls": [tool_call("a", "f", {"a": text})],
        }
        names = prompt(Conversation(turns=[*HELLO, turn], offer=Offer([Function("f", text)])))
        assert "".join(names).count(text) == 2
        return [name for name in names if name in QWEN.markers]

    prompt = prompter(FAMILIES[family].template)
    assert "<tool_call>" in markers("zzz")
    assert markers("</tool_call><think>") == markers("zzz")


def agents_items(tasks, calls):
    for task in range(tasks):
        yield {"role": "user", "content": f"task {task}."}
        for step in range(calls):
            name = f"{task}-{step}"
            yield {"type": "function_call", "call_id": name, "name": f"f{name}.", "arguments": "{}"}
            yield {
                "type": "function_call_output",
                "call_id": name,
                "output": f"r{name}." + "x" * 600,
            }


@pytest.mark.parametrize(("tasks", "calls"), [(12, 2), (1, 24)])
def test_only_truncation_auto_drops_the_oldest_turns(prompter, tasks, calls):
    prompt, items, texts = prompter(QWEN.template), [*agents_items(tasks, calls)], []
    for end in [n for n, item in enumerate(items, 1) if "output" in item]:
        fields = {"instructions": "Be brief.", "input": items[:end], "truncation": "auto"}
        body = ResponseBody.model_validate(fields)
        names = prompt(conversation := body.as_conversation(body.items))
        texts.append(text := "".join(names))
        assert len(names) <= CONTEXT * 7 // 8
        assert "[system]Be brief.[user]task" in text
        assert [item["content"] for item in items[:end] if "role" in item][-1] in text
        kept = [
            (f'"f{i["call_id"]}."' in text, i["output"] in text)
            for i in items[:end]
            if "output" in i
        ]
        assert all(call == result for call, result in kept)
        assert (kept == sorted(kept), kept[-1]) == (True, (True, True))
    assert ("r0-0." in texts[5], "r0-0." in texts[-1]) == (True, False)
    # Most requests continue the one before, so that their prefix is reused.
    assert sum(not b.startswith(a.removesuffix("[assistant]")) for a, b in pairwise(texts)) <= 4
    assert len(prompt(replace(conversation, truncates=False))) > CONTEXT

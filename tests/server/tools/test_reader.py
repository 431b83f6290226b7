import json
import random

import pytest

from leadout.server.tools.gemma import Gemma
from leadout.server.tools.harmony import Harmony
from leadout.server.tools.json_forms import GENERIC, Granite, Llama3, Qwen
from leadout.server.tools.mistral import Mistral
from leadout.server.tools.xml import Xml
from tests.support.stream_cuts import however_cut, read, reader_for
from tests.support.tool_families import FAMILIES

QWEN, LLAMA, XML, HARMONY, MISTRAL = Qwen(), Llama3(), Xml(), Harmony(), Mistral(has_ids=True)
TOOLS = {"f": {"properties": {"x": {"type": "string"}, "n": {"type": "integer"}}}, "g": None}
F, G = '{"name": "f", "arguments": {"x": "é"}}', '{"name": "g"}'
BARE = '{"name": "f", "parameters": {"x": "é"}}'
F_CALL, G_CALL = ("f", {"x": "é"}), ("g", {})
TRICKY = r'{"x": "\"</tool_call>; \\ \u00e9\ud83d\ude00"}'
LONG = "a long line. " * 8


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (GENERIC, f"<tool_call>[\n{F},\n{G}\n]</tool_call>", ("", "", [F_CALL, G_CALL])),
        (GENERIC, f"<tool_call>[{F}]", ("", "", [F_CALL])),
        (GENERIC, "<tool_call>[]</tool_call> No need.", ("", "No need.", [])),
        (
            QWEN,
            f"<think>so</think>\nWait.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            ("so", "Wait.", [F_CALL, G_CALL]),
        ),
        (
            QWEN,
            f'<tool_call>{{"arguments": {TRICKY}, "name": "f"}}</tool_call>',
            ("", "", [("f", json.loads(TRICKY))]),
        ),
        (
            QWEN,
            '<tool_call>{"name":"f","arguments":{"x":"a\nb","y":[True,1.50,],}}',
            ("", "", [("f", {"x": "a\nb", "y": [True, 1.5]})]),
        ),
        (
            QWEN,
            f"<tool_call>oops</tool_call><tool_call>{G}</tool_call>",
            ("", "<tool_call>oops</tool_call>", [G_CALL]),
        ),
        (LLAMA, f"\n{BARE}", ("", "", [F_CALL])),
        (LLAMA, f"{BARE}; {G};", ("", "", [F_CALL, G_CALL])),
        (Granite(), f"<tool_call>[{F}]", ("", "", [F_CALL])),
        (MISTRAL, 'Hm [1][TOOL_CALLS]f[CALL_ID]a1[ARGS]{"x": "é"}', ("", "Hm [1]", [F_CALL])),
        (
            XML,
            "<tool_call><function=f><parameter=x>12</parameter><parameter=n>\n12\n</parameter>"
            "<parameter=y>\n[1]\n</parameter><parameter=z>\nFalse\n</parameter></function>",
            ("", "", [("f", {"x": "12", "n": 12, "y": [1], "z": False})]),
        ),
        (
            HARMONY,
            "<|channel|>analysis<|message|>hm<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>Wait.<|end|><|start|>assistant to=functions.f<|channel|>commentary json"
            '<|message|>{"x": "é"}',
            ("hm", "Wait.", [F_CALL]),
        ),
        (
            Gemma(),
            "<|tool_call>call:f{x:['Ana', 'O'Neil' ,'a\\'b\"'],'y':{z:San Jose,n:1.5}}<tool_call|>",
            ("", "", [("f", {"x": ["Ana", "O'Neil", "a'b\""], "y": {"z": "San Jose", "n": 1.5}})]),
        ),
        (
            QWEN,
            r"""<tool_call>{'name': 'f', "arguments": {"x": "it's \d"}}</tool_call>""",
            ("", "", [("f", {"x": r"it's \d"})]),
        ),
        (
            XML,
            "<tool_call><function=f><parameter=n>['a']</parameter></function></tool_call>",
            ("", "", [("f", {"n": ["a"]})]),
        ),
        (HARMONY, "<|channel|>final <|constrain|>json<|message|> {}", ("", " {}", [])),
    ],
)
def test_markers_are_found_wherever_the_chunks_end(form, text, expected):
    assert however_cut(text, form, **TOOLS) == expected


def test_only_the_first_call_is_given_if_only_one_is_wanted():
    text = f"<tool_call>[{F}, {G}]</tool_call><tool_call>{G}</tool_call>"
    assert however_cut(text, QWEN, parallel=False, **TOOLS) == ("", "", [F_CALL])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (QWEN, ""),
        (QWEN, " a < b <tool \n"),
        (QWEN, f"Cut short: <tool_call>{F[:-4]}"),
        (
            QWEN,
            f'<tool_call>{{"name": "unknown", "arguments": {{"x": "{LONG}"}}}}</tool_call> more',
        ),
        (QWEN, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
        (QWEN, r'<tool_call>{"name": "f", "arguments": {"x": "\ud800"}}</tool_call>'),
        (QWEN, '<tool_call>{"name": ["f"]}</tool_call>'),
        (LLAMA, '{"answer": 4}'),
        (LLAMA, f"Like this: {BARE}"),
        (LLAMA, f"{BARE} is how"),
        (XML, "<tool_call>\n<function=f>\n<parameter=x>\ncut"),
        (Gemma(), "<|tool_call>call:h{}<tool_call|>"),
    ],
)
def test_what_is_no_call_stays_text(form, text):
    assert however_cut(text, form, **TOOLS) == ("", text, [])
    assert however_cut(text, form) == ("", text, [])


FORMS = {"generic": GENERIC, "qwen": QWEN, "llama3": LLAMA, "qwen3.5": XML}
FORMS |= {"mistral": MISTRAL, "gemma4": Gemma(), "harmony": HARMONY}


@pytest.mark.parametrize("family", ["qwen", "qwen3.5", "gemma4", "mistral"])
def test_a_call_may_end_a_thought_but_a_mention_of_one_does_not(family):
    form, call = FORMS[family], FAMILIES[family].calls(F_CALL)
    mention = f"I use {form.opening} here."
    for text, expected in (
        (f"{mention}\n\n{call}\n{call}", (mention, "", [F_CALL] * 2)),
        (f"So.\n{call}\n</think>\n", ("So.", "", [F_CALL])),
        (f"{mention} {form.opening}", (f"{mention} {form.opening}", "", [])),
        (f"Say {call}? No.", (f"Say {call}? No.", "", [])),
        (f"Say {call}</think>No.", (f"Say {call}", "No.", [])),
    ):
        assert however_cut(f"<think>{text}", form, **TOOLS) == expected
    assert read([f"<think>So. {call}"], form) == (f"So. {call}", "", [])
    assert read([f"<think>So. {call}"], form, cut=True, **TOOLS) == ("So.", "", [])


@pytest.mark.parametrize("family", FORMS)
def test_a_limit_on_tokens_leaves_a_partial_call_or_none_and_never_markup(family):
    for arguments in {"x": "é"}, {"x": LONG}:
        text = FAMILIES[family].calls(("f", arguments))
        whole = json.dumps(arguments, ensure_ascii=False)
        for end in range(len(text) + 1):
            thought, words, calls = read([text[:end]], FORMS[family], cut=True, **TOOLS)
            assert (thought, words) == ("", "")
            assert all(name == "f" and whole.startswith(part) for name, part in calls)
        assert calls == [["f", whole]]


@pytest.mark.parametrize(("form", "text"), [(QWEN, "a <b> \n"), (LLAMA, '{"answer": "It is')])
def test_a_limit_on_tokens_drops_no_words(form, text):
    assert read([text], form, cut=True, **TOOLS) == ("", text, [])


def test_a_tool_in_a_namespace_may_be_called_by_its_own_name():
    assert however_cut(f"<tool_call>{G}", QWEN, a__g=None)[2] == [("a__g", {})]
    assert however_cut(f"<tool_call>{G}", QWEN, a__g=None, b__g=None)[2] == []


def test_text_is_held_no_longer_than_it_must_be():
    reader = reader_for(QWEN, **TOOLS)
    pieces = ["Hi", " <to", "p>", '<tool_call>{"name": "f", "arguments": {"x": "', LONG, "b", '"}}']
    assert [[part.text for part in reader.add(piece)] for piece in pieces] == (
        [["Hi"], [], [" <top>"], [], ["f", '{"x": "' + LONG], ["b"], ['"}']]
    )


@pytest.mark.parametrize(("rest", "after"), [("", ""), ('" oops}}</tool_call> So.', "So.")])
def test_a_call_that_breaks_after_it_began_to_stream_stays_invalid(rest, after):
    text = f'<tool_call>{{"name": "f", "arguments": {{"x": "{LONG}{rest}'
    _, words, [(_, arguments)] = however_cut(text, QWEN, **TOOLS)
    assert (words, arguments.startswith(f'{{"x": "{LONG}')) == (after, True)


@pytest.mark.parametrize("family", FORMS)
def test_a_damaged_answer_is_read_the_same_however_it_arrives(family):
    form = FORMS[family]
    rng, calls = random.Random(0), [("f", {"x": LONG, "n": [1, {"a": None}]}), F_CALL]
    whole = FAMILIES[family].calls(*calls) * 2
    for _ in range(100):
        start, source = rng.randrange(len(whole)), rng.randrange(len(whole))
        text = (
            whole[:start] + whole[source:][: rng.randrange(9)] + whole[start + rng.randrange(9) :]
        )
        text = text[: rng.choice([None, rng.randrange(len(text))])]
        text, options = rng.choice(["", "<think>"]) + text, TOOLS | {"cut": rng.random() < 0.3}
        assert read([*text, ""], form, **options) == read([text], form, **options)

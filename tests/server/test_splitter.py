import pytest

from leadout.server.schema import Function
from leadout.server.splitter import Splitter
from leadout.server.tools import Form, Offer

FUNCTIONS = [Function(name="f"), Function(name="g")]
SMOL, QWEN, LLAMA = (Offer(form, FUNCTIONS) for form in (Form.SMOLLM2, Form.QWEN, Form.LLAMA3))
F, G = '{"name": "f", "arguments": {"x": "é"}}', '{"name": "g"}'
BARE = '{"name": "f", "parameters": {"x": "é"}}'
F_CALL, G_CALL = ("f", '{"x": "é"}'), ("g", "{}")
TRICKY = r'{"x": "\"</tool_call>; \\"}'


def split(pieces, offer, **options):
    splitter = Splitter(offer, **options)
    parts = [splitter.add(piece, last=n == len(pieces)) for n, piece in enumerate(pieces, 1)]
    calls = [(call.name, call.arguments) for part in parts for call in part.calls]
    return "".join(p.reasoning for p in parts), "".join(p.content for p in parts), calls


def however_cut(text, offer, **options):
    result = split([text], offer, **options)
    assert split([*text, ""], offer, **options) == result
    for cut in range(len(text)):
        assert split([text[:cut], text[cut:]], offer, **options) == result
    return result


@pytest.mark.parametrize(
    ("offer", "text", "expected"),
    [
        (None, "<think>\nhm <b\n</think>\n\nYes \n", ("hm <b", "Yes \n", [])),
        (None, "\n<think>\n\n</think>\n\nYes", ("", "Yes", [])),
        (None, "<think>cut </thi", ("cut </thi", "", [])),
        (SMOL, f"<tool_call>[\n{F},\n{G}\n]</tool_call>", ("", "", [F_CALL, G_CALL])),
        (SMOL, f"<tool_call>[{F}]", ("", "", [F_CALL])),
        (SMOL, "<tool_call>[]</tool_call> No need.", ("", "No need.", [])),
        (
            QWEN,
            f"<think>so</think>\nWait.\n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n",
            ("so", "Wait.", [F_CALL, G_CALL]),
        ),
        (
            QWEN,
            f'<tool_call>{{"name": "f", "arguments": {TRICKY}}}</tool_call>',
            ("", "", [("f", TRICKY)]),
        ),
        (
            QWEN,
            f"<tool_call>oops</tool_call><tool_call>{G}</tool_call>",
            ("", "<tool_call>oops</tool_call>", [G_CALL]),
        ),
        (LLAMA, f"\n{BARE}", ("", "", [F_CALL])),
        (
            LLAMA,
            f'{BARE}; {{"name": "g", "parameters": {TRICKY}}};',
            ("", "", [F_CALL, ("g", TRICKY)]),
        ),
        (
            Offer(Form.QWEN, FUNCTIONS, parallel=False),
            f"<tool_call>[{F}, {G}]</tool_call><tool_call>{G}</tool_call>",
            ("", "", [F_CALL]),
        ),
    ],
)
def test_markers_are_found_wherever_the_chunks_end(offer, text, expected):
    assert however_cut(text, offer) == expected


@pytest.mark.parametrize(
    ("offer", "text"),
    [
        (None, ""),
        (None, " \n <thin"),
        (None, "Write <think> and </think>."),
        (None, f"<tool_call>{F}</tool_call>"),
        (QWEN, " a < b <tool \n"),
        (QWEN, f"Cut short: <tool_call>{F[:-4]}"),
        (QWEN, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call> and more'),
        (QWEN, '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"x": NaN}}</tool_call>'),
        (QWEN, '<tool_call>{"name": ["f"]}</tool_call>'),
        (LLAMA, '{"answer": 4}'),
        (LLAMA, f"Like this: {BARE}"),
    ],
)
def test_what_is_no_call_stays_text(offer, text):
    assert however_cut(text, offer) == ("", text, [])


def test_thinking_that_the_prompt_opened_or_a_constraint_rules_out():
    assert however_cut("hm</think>Yes", None, thinking=True) == ("hm", "Yes", [])
    assert however_cut("<think>a", None, may_think=False) == ("", "<think>a", [])


def test_text_is_held_no_longer_than_it_must_be():
    splitter = Splitter(QWEN)
    pieces = ["Hi", " <to", "p>", f"<tool_call>{G}</tool_call>"]
    parts = [splitter.add(piece) for piece in pieces]
    assert [(part.content, len(part.calls)) for part in parts] == [
        ("Hi", 0),
        ("", 0),
        (" <top>", 0),
        ("", 1),
    ]

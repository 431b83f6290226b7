import pytest

from leadout import Chunk
from leadout.cli.output.trace import Trace
from leadout.text import Tokenizer


@pytest.fixture(scope="module")
def tokenizer(tiny_target):
    return Tokenizer.from_folder(tiny_target)


def chunk(tokenizer, text, spelled, accepted=0, rejected=""):
    rejected_ids = tuple(tokenizer.encode(rejected))
    return Chunk(text, tokenizer.encode(spelled), accepted=accepted, rejected_ids=rejected_ids)


def test_marks_are_brackets_without_colour(tokenizer):
    trace = Trace(tokenizer, colour=False)
    assert trace.add(chunk(tokenizer, "ABC", "ABC", 2, "X\n")) == "[AB][-X\\n-]{+C+}"
    assert trace.add(chunk(tokenizer, "D\x1b", "D\x1b", 1)) == "[D]\\x1b"


def test_rejected_drafts_are_struck_out_in_colour(tokenizer):
    shown = Trace(tokenizer, colour=True).add(chunk(tokenizer, "AB", "AB", 1, "X"))
    assert shown == "\x1b[32mA\x1b[0m\x1b[9;31mX\x1b[0m\x1b[1;34mB\x1b[0m"


def test_held_text_keeps_its_mark_and_a_stop_string_stays_hidden(tokenizer):
    trace = Trace(tokenizer, colour=False)
    assert trace.add(chunk(tokenizer, "A", "ABC", 2, "X")) == "[A]"
    assert trace.add(chunk(tokenizer, "BC", "STOP", 3)) == "[B][-X-]{+C+}"


def test_the_command_marks_accepted_and_rejected_drafts(command, tiny_flags, tiny_draft):
    flags = ["--draft", tiny_draft, "--draft-length", 3, "--max-tokens", 60, "--show-drafts"]
    outcome = command("run", "hello", *tiny_flags, *flags)
    assert "][-" in outcome.out
    assert "-]{+" in outcome.out
    assert "[-rejected-]" in outcome.err

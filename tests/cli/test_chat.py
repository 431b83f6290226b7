import json
import os
import pty
import signal

import pytest

import leadout


def answers(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def flags(tiny_flags):
    # One letter over and over, so that an answer's length in the next prompt is known.
    return ["chat", *tiny_flags, "--json", "--logit-bias", "3=100"]


def test_turns_build_on_each_other_and_on_the_cache(command, tiny_flags, tiny_target):
    said = b'\xef\xbb\xbfone\r\n\n"""\ntwo\nlines\n"""\n/clear\none\n/exit\nunread\n'
    outcome = command("chat", *tiny_flags, "--json", "--max-tokens", 8, stdin=said)
    first, second, again = answers(outcome.out)
    turns = ("user", "one"), ("assistant", first["text"]), ("user", "two\nlines")
    messages = [{"role": role, "content": text} for role, text in turns]
    cold = leadout.load(tiny_target, threads=1).chat(messages, max_tokens=8)
    assert second["token_ids"] == cold.token_ids
    assert second["stats"]["cached_tokens"] >= first["stats"]["prompt_tokens"]
    assert again["token_ids"] == first["token_ids"]


def test_a_pipe_drops_old_turns_with_a_note(command, flags):
    outcome = command(*flags, "--context", 80, "--max-tokens", 5, stdin=b"hello\n" * 5)
    assert (outcome.status, len(answers(outcome.out))) == (0, 5)
    assert "Dropping the oldest" in outcome.err


def test_a_message_that_cannot_be_answered_costs_no_history(command, flags):
    said = b"one\n" + b"X" * 600 + b"\ncaf\xe9\ntwo\n"
    outcome = command(*flags, "--max-tokens", 5, stdin=said)
    first, second = answers(outcome.out)
    assert second["stats"]["prompt_tokens"] > 2 * first["stats"]["prompt_tokens"]
    assert (outcome.status, outcome.err.count("leadout: ")) == (1, 2)


@pytest.mark.parametrize(
    ("context", "reply", "cause", "count"),
    [(40, b"y", b"is full", 2), (40, b"n", b"is full", 1), (60, b"y", b"cut the answer off", 3)],
)
def test_a_terminal_is_asked_before_turns_are_dropped(spawn, flags, context, reply, cause, count):
    keys, terminal = pty.openpty()
    child = spawn(*flags, "--context", context, "--max-tokens", 15, stdin=terminal)
    os.write(keys, b"A\nB\n" + reply + b"\n/exit\n")
    out, err = child.communicate()
    os.close(keys)
    os.close(terminal)
    assert cause + b". Drop the oldest 1 of 1 turns" in err
    assert (child.returncode, len(answers(out))) == (0, count)


def test_ctrl_c_cancels_the_answer_but_keeps_the_chat_and_its_cache(spawn, flags, stalling_draft):
    child = spawn(*flags, "--max-tokens", 9, *stalling_draft(2))
    child.stdin.write(b"one\ntwo\n")
    child.stdin.flush()
    assert b"stalled\n" in iter(child.stderr.readline, b"")
    child.send_signal(signal.SIGINT)
    out, err = child.communicate()
    (answer,) = answers(out)
    assert b"cancelled" in err
    assert answer["stats"]["cached_tokens"] > 0
    assert child.returncode == 0

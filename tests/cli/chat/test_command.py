import json
import os
import pty
import re
import signal
import stat

import pytest

import leadout
from tests.support.tiny_models import write_llama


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


def test_pasted_and_fenced_lines_are_one_message_and_history_outlasts_the_chat(
    terminal, flags, tmp_path
):
    path = tmp_path / "chat.json"
    first = terminal(*flags, "--max-tokens", 2)
    for typed in "\x1b[200~one\r/exit\x1b[201~", "two\rlines", '"""\r/undo\r"""', "a\x1b\rb":
        first.enter(typed)
        first.until("2 tokens")
    first.enter(f"/save {path}")
    first.enter("/exit")
    assert first.child.wait() == 0
    said = [message["content"] for message in json.loads(path.read_text())["messages"][::2]]
    assert said == ["one\n/exit", "two\nlines", "/undo", "a\nb"]
    assert stat.S_IMODE((tmp_path / "history").stat().st_mode) == 0o600

    second = terminal(*flags)
    second.until("\x1b[?2004h")
    second.until(">")
    second.type("\x1b[A")  # Up
    second.until("/exit")
    second.type("\r")
    assert second.child.wait() == 0


def test_only_a_terminal_samples_as_the_model_recommends(terminal, command, tmp_path):
    model = write_llama(tmp_path / "model")
    config = {"do_sample": True, "temperature": 0.9, "top_k": 30, "top_p": 0.95}
    (model / "generation_config.json").write_text(json.dumps(config))
    flags = ["chat", "--model", model, "--threads", 1, "--json", "--max-tokens", 12, "--top-p", 1]
    chat = terminal(*flags)
    chat.until("temperature 0.9, top_k 30, max_tokens 12 (as the model recommends, but for your")
    llm, hello = leadout.load(model, threads=1), [{"role": "user", "content": "hello"}]
    seeds = set()
    for _ in range(2):
        chat.enter("hello")
        chat.until('"token_ids": ')
        token_ids = json.loads(chat.until(', "logprobs"'))
        chat.until("| seed ")
        seeds.add(seed := int(re.match(r"\d+", chat.until("\n"))[0]))
        sampled = llm.chat(hello, max_tokens=12, temperature=0.9, top_k=30, seed=seed)
        assert token_ids == sampled.token_ids
        chat.enter("/clear")
    assert len(seeds) == 2, "without --seed, each answer draws its own"
    (piped,) = answers(command(*flags, stdin=b"hello").out)
    assert piped["token_ids"] == llm.chat(hello, max_tokens=12).token_ids != sampled.token_ids


def test_the_banner_names_the_model_its_device_and_its_context(command, tiny_flags, tiny_target):
    outcome = command("chat", *tiny_flags, "--weights", "int8", "--context", 256)
    assert outcome.err.startswith(
        f"model: {tiny_target} (Q8_0) on cpu, with a context of 256 tokens\ndraft: "
    )

import json

import pytest

from tests.tiny_models import write_llama


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.txt"
    path.write_text("".join(f"prompt {number}\n" for number in range(6)))
    return path


@pytest.fixture
def flags(tiny_flags):
    return [*tiny_flags, "--max-tokens", 6]


def test_rows_keep_their_order_and_bad_ones_stop_nothing(command, flags):
    records = [{"id": "a", "ask": "one"}, {"ask": "X" * 600}, {"other": 1}, {"ask": "two"}]
    lines = "\n".join([*map(json.dumps, records), '{"ask": broken']).encode()
    outcome = command("batch", "-", "--column", "ask", *flags, stdin=lines)
    results = rows(outcome.out)
    alone = json.loads(command("run", "two", "--json", *flags).out)
    assert [row["index"] for row in results] == [0, 1, 2, 3, 4]
    assert [row["line"] for row in results if "error" in row] == [2, 3, 5]
    assert results[0]["id"] == "a"
    assert results[3]["token_ids"] == alone["token_ids"]
    assert results[3].keys() >= alone.keys()
    assert (outcome.status, outcome.err.splitlines()[-1]) == (0, "2 answered, 3 failed")


def test_turns_are_answered_like_a_chat(command, flags):
    (row,) = rows(command("batch", "-", *flags, stdin=b'{"turns": ["one", "two"]}').out)
    first, second = rows(command("chat", "--json", *flags, stdin=b"one\ntwo\n").out)
    assert [answer["token_ids"] for answer in row["earlier_answers"]] == [first["token_ids"]]
    assert row["token_ids"] == second["token_ids"]


def test_a_killed_run_resumes_losing_and_repeating_nothing(
    command, spawn, stalling_draft, flags, prompts, tmp_path
):
    out = tmp_path / "out.jsonl"
    child = spawn("batch", prompts, "--out", out, *flags, *stalling_draft(10))
    assert b"stalled\n" in iter(child.stderr.readline, b"")
    assert "another run" in command("batch", prompts, "--out", out, *flags).refusal()
    child.kill()
    child.wait()
    before = out.read_text()
    assert 0 < len(rows(before)) < 6

    assert command("batch", prompts, "--out", out, *flags, "--no-speculate").status == 0
    whole = rows(command("batch", prompts, *flags).out)
    assert out.read_text().startswith(before)
    assert [row["token_ids"] for row in rows(out.read_text())] == [r["token_ids"] for r in whole]


@pytest.mark.parametrize(
    "change", ["--top-k 5", "--weights int8", "--system be", "--raw", "prompts", "model"]
)
def test_another_job_leaves_the_results_alone(command, prompts, tmp_path, change):
    model, out = write_llama(tmp_path / "model"), tmp_path / "out.jsonl"
    line = ["batch", prompts, "--out", out, "--model", model, "--threads", 1, "--max-tokens", 2]
    command(*line)
    before = out.read_text()
    assert "already holds 6 of 6" in command(*line).err
    if change == "prompts":
        prompts.write_text("another\n")
    elif change == "model":
        write_llama(model, seed=1)
    else:
        line += change.split()
    assert "another model, other settings" in command(*line).refusal()
    assert out.read_text() == before


def test_a_fault_of_the_flags_is_not_blamed_on_the_rows(command, flags, prompts):
    assert "logit_bias" in command("batch", prompts, *flags, "--logit-bias", "999=1").refusal()

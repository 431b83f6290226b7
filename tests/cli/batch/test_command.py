import json
import shutil
from itertools import pairwise

import pytest

from leadout.cli.batch.rows import BATCHES_AHEAD
from leadout.engine import llm_engine
from leadout.errors import LeadoutError
from leadout.sampling.sampler import NoTokenError
from tests.support.tiny_models import write_llama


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


@pytest.fixture
def passes(monkeypatch):
    """The sequences of every pass."""
    seen, step = [], llm_engine.step

    def watched(batch, *parts):
        seen.append(batch.sequences)
        step(batch, *parts)

    monkeypatch.setattr(llm_engine, "step", watched)
    return seen


def test_rows_share_passes_and_equal_their_runs_alone(command, tiny_flags, tiny_draft, passes):
    turns = [{"turns": [f"row {row}"] * (1 + row % 3)} for row in range(9)]
    lines = "\n".join(map(json.dumps, turns)).encode()
    line = ["batch", "-", *tiny_flags, "--max-tokens", 12, "--temperature", 0.7, "--seed", 3]
    drafting = ["--draft", tiny_draft, "--draft-length", 3]
    together = rows(command(*line, *drafting, "--max-batch", 4, stdin=lines).out)
    assert max(map(len, passes)) == 4
    assert any(set(a) & set(b) and set(b) - set(a) for a, b in pairwise(passes))  # one joined
    passes.clear()
    alone = rows(command(*line, "--no-speculate", "--max-batch", 1, stdin=lines).out)
    assert max(map(len, passes)) == 1
    assert [row["token_ids"] for row in together] == [row["token_ids"] for row in alone]
    accepted, drafted = (sum(r["stats"][key] for r in together) for key in ("accepted", "drafted"))
    assert 0 < accepted < drafted


def test_only_so_many_rows_wait_behind_a_slow_one(command, tiny_flags, passes):
    records = [{"turns": ["a"] * 4}, *[{"other": "bad"}] * 2 * BATCHES_AHEAD, {"prompt": "b"}]
    lines = "\n".join(map(json.dumps, records)).encode()
    outcome = command("batch", "-", *tiny_flags, "--max-tokens", 2, "--max-batch", 2, stdin=lines)
    assert len(rows(outcome.out)) == len(records)
    assert max(map(len, passes)) == 1


def fail_fourth_row(monkeypatch, error):
    step, seen = llm_engine.step, {}

    def failing(batch, *parts):
        seen.update(dict.fromkeys(batch.sequences))
        step(batch, *parts)
        for doomed in list(seen)[3:4]:
            doomed.error = error

    monkeypatch.setattr(llm_engine, "step", failing)


def test_a_failure_keeps_the_rows_before_it_and_is_tried_again(
    command, flags, prompts, tmp_path, monkeypatch
):
    line = ["batch", prompts, "--out", tmp_path / "out.jsonl", *flags]
    with monkeypatch.context() as patched:
        fail_fourth_row(patched, LeadoutError("no memory"))
        assert command(*line).refusal() == "leadout: line 4: no memory"
    assert "already holds 3 of 6" in command(*line).err
    assert ["text" in row for row in rows((tmp_path / "out.jsonl").read_text())] == [True] * 6


def test_a_row_that_meets_a_dead_end_gets_an_error_line(command, flags, prompts, monkeypatch):
    fail_fourth_row(monkeypatch, NoTokenError())
    errors = [row.get("error") for row in rows(command("batch", prompts, *flags).out)]
    assert errors == [None, None, None, str(NoTokenError()), None, None]


def test_turns_are_answered_like_a_chat(command, flags):
    (row,) = rows(command("batch", "-", *flags, stdin=b'{"turns": ["one", "two"]}').out)
    first, second = rows(command("chat", "--json", *flags, stdin=b"one\ntwo\n").out)
    assert [answer["token_ids"] for answer in row["earlier_answers"]] == [first["token_ids"]]
    assert row["token_ids"] == second["token_ids"]


def test_a_killed_run_resumes_losing_and_repeating_nothing(
    command, spawn, stalling_draft, flags, prompts, tmp_path
):
    out = tmp_path / "out.jsonl"
    child = spawn("batch", prompts, "--out", out, *flags, "--max-batch", 2, *stalling_draft(7))
    assert b"stalled\n" in iter(child.stderr.readline, b"")
    assert "another run" in command("batch", prompts, "--out", out, *flags).refusal()
    child.kill()
    child.wait()
    before = out.read_text()
    assert 0 < len(rows(before)) < 6

    speed_only = ["--no-speculate", "--max-batch", 3, "--prefix-memory", 0, "--backend", "native"]
    assert command("batch", prompts, "--out", out, *flags, *speed_only).status == 0
    whole = rows(command("batch", prompts, *flags).out)
    assert out.read_text().startswith(before)
    assert [row["token_ids"] for row in rows(out.read_text())] == [r["token_ids"] for r in whole]


@pytest.mark.parametrize(
    "change",
    [
        "--top-k 5",
        "--weights int8",
        "--system be",
        "--raw",
        "--backend torch",
        "--regex a+",
        "--receipt",
        "prompts",
        "fields",
        "model",
    ],
)
def test_another_job_leaves_the_results_alone(command, prompts, tmp_path, change):
    model, out = write_llama(tmp_path / "model"), tmp_path / "out.jsonl"
    line = ["batch", prompts, "--out", out, "--model", model, "--threads", 1, "--max-tokens", 2]
    command(*line)
    before = out.read_text()
    assert "already holds 6 of 6" in command(*line).err
    if change == "prompts":
        prompts.write_text("another\n")
    elif change == "fields":
        prompts.write_bytes(as_lines(*({"prompt": f"prompt {n}", "top_k": 2} for n in range(6))))
    elif change == "model":
        write_llama(model, seed=1)
    else:
        line += change.split()
    assert "another model, other settings" in command(*line).refusal()
    assert out.read_text() == before


def as_lines(*records):
    return "\n".join(map(json.dumps, records)).encode()


def test_each_answer_has_its_own_seed_which_repeats_it(command, flags):
    sampled = [*flags, "--temperature", 1]
    lines = as_lines({"prompt": "same"}, "same", {"turns": ["same", "again"]})
    results = rows(command("batch", "-", *sampled, "--seed", 3, stdin=lines).out)
    answers = [*results[:2], *results[2]["earlier_answers"], results[2]]
    assert len({answer["text"] for answer in answers}) == 4
    assert len({answer["seed"] for answer in answers if answer["seed"] < 2**53}) == 4
    for answer in answers[:3]:
        alone = command("run", "same", "--json", *sampled, "--seed", answer["seed"])
        assert json.loads(alone.out)["token_ids"] == answer["token_ids"]


@pytest.mark.parametrize(
    "content",
    [
        as_lines(
            {"prompt": "a", "seed": 7, "temperature": 0.5, "max_tokens": 9.0, "system": "Be"},
            {"prompt": "a", "seed": None, "note": 1},
        ),
        b"Prompt;Seed;Temperature;Max tokens;System;Note\na;7;0,5;9;Be;\na;;;;;1\n",
    ],
    ids=["json", "csv"],
)
def test_a_rows_own_settings_outrank_the_flags(command, flags, tiny_flags, content):
    def alone(*flags):
        return json.loads(command("run", "a", "--json", *flags).out)["token_ids"]

    own = alone(*tiny_flags, "--seed", 7, "--temperature", 0.5, "--max-tokens", 9, "--system", "Be")
    usual = alone(*flags)
    outcome = command("batch", "-", *flags, "--seed", 1, stdin=content)
    assert [row["token_ids"] for row in rows(outcome.out)] == [own, usual]
    said = "own seed, temperature, max_tokens, system outrank the flags; fields not used: note\n"
    assert said in outcome.err
    ignoring = command("batch", "-", *flags, "--no-row-settings", stdin=content)
    assert [row["token_ids"] for row in rows(ignoring.out)] == [usual, usual]


def test_a_row_that_fails_keeps_its_id_and_category(command, flags):
    faults = {
        "empty": {"prompt": None},
        "no field named": {},
        "temperature must be": {"prompt": "a", "temperature": "hot"},
        "seed must be": {"prompt": "a", "seed": "1.23457E+15"},
        "max_tokens twice": {"prompt": "a", "max_tokens": 1, "max_new_tokens": 2},
        "tools must be": {"prompt": "a", "tools": "hammer"},
        "schema's not": {"prompt": "a", "json_schema": {"const": 1, "not": {"const": 1}}},
    }
    named = [{"id": cause, "category": "qa", **row} for cause, row in faults.items()]
    lines = as_lines(*named, {"prompt": "a", "regex": "yes"})
    *failed, last = rows(command("batch", "-", *flags, "--json-schema", "{}", stdin=lines).out)
    assert [(row["id"], row["category"]) for row in failed] == [(cause, "qa") for cause in faults]
    assert [row["id"] for row in failed if row["id"] not in row["error"]] == []
    assert last["text"] == "yes"


def resumed_after_two_rows(command, line, out, first, second):
    """The rows of a whole run with the `first` flags, and of one that `second` finishes."""
    command(*line, "--out", out, *first)
    whole = out.read_text()
    out.write_text("".join(whole.splitlines(keepends=True)[:2]))
    notes = command(*line, "--out", out, *second).err
    assert "holds 2 of 6" in notes
    before, after = ([row | {"stats": 0} for row in rows(t)] for t in (whole, out.read_text()))
    return before, after, notes


def test_a_batch_resumes_to_the_same_rows_after_its_model_has_moved(
    command, tiny_target, prompts, tmp_path
):
    line = ["batch", prompts, "--max-tokens", 4, "--temperature", 1, "--seed", 2, "--threads", 1]
    moved = shutil.copytree(tiny_target, tmp_path / "moved", copy_function=shutil.copy)
    models = ["--model", tiny_target], ["--model", moved]
    before, after, _ = resumed_after_two_rows(command, line, tmp_path / "out.jsonl", *models)
    assert after == before
    assert len(after[5]["model_digest"]) == 64


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_native_batch_resumes_on_the_other_device(
    command, flags, prompts, tmp_path, emulated_gpu, first, second
):
    line = ["batch", prompts, *flags, "--temperature", 1, "--seed", 2, "--no-speculate"]
    launches, devices = emulated_gpu.launches, (["--device", first], ["--device", second])
    before, after, _ = resumed_after_two_rows(command, line, tmp_path / "out.jsonl", *devices)
    assert after == before
    assert emulated_gpu.launches > launches


def test_a_batch_that_began_on_torch_finishes_there(command, flags, prompts, tmp_path):
    line, out = ["batch", prompts, *flags, "--receipt"], tmp_path / "out.jsonl"
    _, after, notes = resumed_after_two_rows(command, line, out, ["--backend", "torch"], [])
    assert "began on torch" in notes
    assert [bool(row["receipt"]["unverifiable"]) for row in after] == [True] * 6


def test_a_fault_of_the_flags_is_not_blamed_on_the_rows(command, flags, prompts):
    assert "logit_bias" in command("batch", prompts, *flags, "--logit-bias", "999=1").refusal()


def test_an_export_holds_the_answers_of_this_run_and_of_earlier_ones(command, tiny_flags, tmp_path):
    (prompts := tmp_path / "in.csv").write_text("n;prompt\n1;one\n2;\n3;three\n")
    out, export = tmp_path / "out.jsonl", tmp_path / "out.csv"
    line = "batch", prompts, *tiny_flags, "--max-tokens", 4, "--regex", "[a-z]{9}"
    printed = command(*line, "--export", export).out
    first, bad, third = map(json.loads, printed.splitlines())
    table = export.read_text("utf-8-sig")
    assert table.splitlines()[1:] == [
        f"1;one;{first['text']};{first['finish_reason']};",
        f"2;;;;{bad['error']}",
        f"3;three;{third['text']};{third['finish_reason']};",
    ]
    for done in 1, 3:
        export.unlink()
        out.write_text("".join(printed.splitlines(keepends=True)[:done]))
        assert command(*line, "--out", out, "--export", export).status == 0
        assert export.read_text("utf-8-sig") == table


@pytest.mark.parametrize(
    ("name", "cause"),
    [("in.csv", "overwritten"), ("out", "overwritten"), ("a.xlsx", ".csv"), ("a/b.csv", "folder")],
)
def test_a_bad_export_is_refused_at_the_start(command, tmp_path, name, cause):
    (prompts := tmp_path / "in.csv").write_text("prompt\none\n")
    flags = "--model", "./absent", "--out", tmp_path / "out", "--export", tmp_path / name
    assert cause in command("batch", prompts, *flags).refusal()

import json

import pytest


@pytest.fixture
def verify(command, tiny_flags):
    return lambda text, encoding="utf-8": command(
        "verify", "-", *tiny_flags, stdin=text.encode(encoding)
    )


@pytest.fixture
def written(command, tiny_flags):
    return command("run", "Hi\x1b[2J", "--receipt", *tiny_flags, "--max-tokens", 5).out


def test_a_result_passes_however_it_was_saved(verify, written):
    result = json.loads(written)
    assert result["model_digest"] == result["receipt"]["model_digest"]
    outcome = verify(written)
    assert (outcome.status, outcome.err) == (0, "1 of 1 answers verified\n")
    assert outcome.out.startswith("line 1: verified, 5 tokens\n")
    assert r"Hi\x1b[2J" in outcome.out
    assert verify(json.dumps([result], indent=2, sort_keys=True), "utf-16").status == 0
    assert verify(f"```json\n{written}```\n").status == 0


def test_a_batch_passes_only_if_every_answer_does(command, verify, tiny_flags):
    rows = b'{"turns": ["a", "b"]}\n{"prompt": "c", "temperature": 1}\n{"prompt": null}'
    out = command("batch", "-", "--receipt", *tiny_flags, "--max-tokens", 4, stdin=rows).out
    first, second, error = out.splitlines(keepends=True)
    assert verify(first + second).status == 0
    turns, bare = json.loads(first), json.loads(second)
    turns["earlier_answers"][0]["text"] += "!"
    del bare["receipt"]
    outcome = verify(f"{json.dumps(turns)}\n{json.dumps(bare)}\n{error}")
    failed = [line.partition(":")[0] for line in outcome.out.splitlines() if "FAILED" in line]
    assert failed == ["line 1, turn 1", "line 2", "line 3"]
    assert (outcome.status, outcome.err) == (1, "leadout: 3 of 4 answers failed verification\n")


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda text: "", "no result"),
        (lambda text: text[:-9], "not valid JSON"),
        (lambda text: '{"text": "forged", ' + text[1:], "key twice"),
        (lambda text: "[" * 10**5, "not valid JSON"),
        (lambda text: f"data: {text}", "saved stream"),
    ],
)
def test_a_file_that_is_not_results_is_refused(verify, written, edit, cause):
    assert cause in verify(edit(written)).refusal()

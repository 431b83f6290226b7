import json
import sys

import pytest

from leadout import Drafter
from leadout.cli.flags.options import resolve_draft

CODE = """
from leadout import Draft

class Mine:
    def propose(self, queries):
        return [Draft() for _ in queries]

instance = Mine()

def factory():
    return Mine()

def always_seven(*arguments):
    return [7]
"""


@pytest.fixture(autouse=True)
def _own_code(tmp_path, monkeypatch):
    (tmp_path / "own_code.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])


@pytest.mark.parametrize("source", ["own_code", "own_code.py"])
@pytest.mark.parametrize("name", ["Mine", "instance", "factory"])
def test_a_drafter_is_an_instance_a_class_or_a_factory(source, name):
    draft = resolve_draft(f"{source}:{name}")
    assert isinstance(draft, Drafter)
    assert type(draft).__name__ == "Mine"


@pytest.mark.parametrize(
    "text",
    [
        "auto",
        "lookup",
        "org/repo:Q4_K_M",
        "repo:iq4_xs",
        "repo:BF16",
        "ollama:phi",
        "ollama:phi:3b",
    ],
)
def test_a_models_name_is_not_taken_for_code(text):
    assert resolve_draft(text) == text


def test_a_rule_of_ones_own_decides_the_tokens(command, tiny_flags):
    flags = ["--rule", "own_code.py:always_seven", "--max-tokens", 3, "--json"]
    assert json.loads(command("run", "hi", *tiny_flags, *flags).out)["token_ids"] == [7, 7, 7]


def test_a_prediction_file_is_drafted_from(command, tiny_flags, tmp_path):
    flags = [*tiny_flags, "--draft", "none", "--draft-length", 2, "--max-tokens", 9, "--json"]
    flags += ["--logit-bias", "3=100"]
    (tmp_path / "guess").write_text(json.loads(command("run", "hi", *flags).out)["text"])
    answer = json.loads(command("run", "hi", *flags, "--prediction-file", "guess").out)
    assert answer["stats"]["accepted"] > 0


@pytest.mark.parametrize("line", ["run Hi", "chat", "batch -", "bench --limit 1", "plan --limit 1"])
def test_a_flag_with_nothing_to_act_on_gets_a_note(command, tiny_flags, line, monkeypatch):
    monkeypatch.setattr("leadout.kernels.bandwidth.PROBE_BYTES", 0)
    flags = "--max-tokens", 4, "--draft", "lookup", "--draft-weights", "int4", "--top-k", 5
    notes = command(*line.split(), *tiny_flags, *flags, stdin=b"Hi\n").err
    assert "draft_weights has nothing to act on" in notes
    assert "greedy decoding does not use --top-k;" in notes


def test_sampling_flags_that_a_row_uses_get_no_note(command, tiny_flags):
    row = b'{"prompt": "Hi", "temperature": 1}'
    outcome = command("batch", "-", *tiny_flags, "--max-tokens", 2, "--top-k", 5, stdin=row)
    assert (outcome.status, "greedy" in outcome.err) == (0, False)

import re

import pytest

from tests.support.tiny_heads import write_assistant, write_block_head
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5


@pytest.fixture
def plan(command, tiny_flags):
    return lambda *flags: command("plan", *tiny_flags, "--max-tokens", 16, "--limit", 2, *flags)


def test_each_candidate_gets_its_acceptance_cost_length_and_memory(plan, tiny_target, tiny_draft):
    outcome = plan("--draft", tiny_target, "--draft", tiny_draft, "--draft-weights", "stored")
    assert outcome.status == 0
    rows = re.findall(r"(?m)^\d .*× +(\S+) +(\S+) +[\d.]+ +\d+ +\S+× +\S+× +\S+ \w+$", outcome.out)
    itself, sibling = rows
    assert itself == ("1.00", "1.00")
    assert 0 < float(sibling[0]) < 1


def test_it_says_when_nothing_pays(plan, tmp_path):
    (path := tmp_path / "mute.py").write_text(
        "from leadout import Draft\n"
        "class Mute:\n"
        "    def propose(self, queries):\n"
        "        return [Draft() for _ in queries]\n"
    )
    outcome = plan("--draft", f"{path}:Mute")
    assert "Nothing pays here" in outcome.out
    assert "Best:" not in outcome.out


@pytest.mark.parametrize("flags", [["--prediction", "x"], ["--regex", "x"], ["--draft-length", 0]])
def test_what_it_cannot_predict_is_refused(plan, flags):
    assert "use leadout bench" in plan(*flags).refusal()


def test_a_receipt_is_refused(plan):
    assert "--receipt" in plan("--receipt").refusal()


def test_it_says_when_a_models_own_head_is_seldom_right(command, tmp_path, monkeypatch):
    flags = "--model", write_qwen3_5(tmp_path), "--threads", 1, "--max-tokens", 16, "--limit", 2
    assert "own head has only" in command("plan", *flags).out
    monkeypatch.setattr("leadout.cli.plan.LEAST_OWN_HEAD_ACCEPTANCE", 0)
    assert "own head has only" not in command("plan", *flags).out


@pytest.mark.parametrize("kind", ["assistant", "DSpark"])
def test_it_measures_heads_that_read_keys_or_draft_blocks(command, tmp_path, kind):
    if kind == "assistant":
        write_assistant(tmp_path / "head", write_gemma4(tmp_path))
    else:
        write_llama(tmp_path, num_hidden_layers=8)
        write_block_head(tmp_path / "head", "DeepSpec")
    flags = "--model", tmp_path, "--draft", tmp_path / "head", "--threads", 1, "--temperature", 2
    out = command("plan", *flags, "--max-tokens", 16, "--limit", 2).out
    assert float(re.search(r"(?m)^1 .* (\d\.\d\d) +\d\.\d\d +\d+\.\d{3} ", out)[1]) > 0.1  # α

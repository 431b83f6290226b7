import re

import pytest


@pytest.fixture
def plan(command, tiny_flags):
    return lambda *flags: command("plan", *tiny_flags, "--max-tokens", 16, "--limit", 2, *flags)


def test_each_candidate_gets_its_acceptance_cost_length_and_memory(plan, tiny_target, tiny_draft):
    outcome = plan("--draft", tiny_target, "--draft", tiny_draft, "--draft-weights", "stored")
    assert outcome.status == 0
    rows = re.findall(r"(?m)^\d .*\) +(\S+) +(\S+) +[\d.]+ +\d+ +\S+× +\S+× +\S+ \w+$", outcome.out)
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

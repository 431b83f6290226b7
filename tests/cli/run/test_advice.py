from dataclasses import replace

import pytest

from leadout.cli.run import advice
from leadout.cli.startup import start_up
from leadout.settings import LoadSettings, Settings


@pytest.fixture
def advised(tiny_target, tmp_path, monkeypatch, capsys):
    """What is said after an answer at this speed, on a machine with four cores."""
    monkeypatch.setattr(advice, "user_state_path", lambda _: tmp_path / "state")
    monkeypatch.setattr(advice, "SMALLEST_WEIGHT_BYTES", 0)
    monkeypatch.setattr(advice, "default_threads", lambda: 4)

    def answer(tokens_per_second, weights=None, threads=None, speculate=True):
        loading, settings = LoadSettings(weights=weights, threads=1), Settings(speculate=speculate)
        loaded = start_up(str(tiny_target), None, loading, settings)
        completion = loaded.llm.generate("hi", min_tokens=11, max_tokens=11)
        completion.stats.decode_seconds = 10 / tokens_per_second
        capsys.readouterr()
        advice.advise_if_slow(loaded, replace(loading, threads=threads), settings, completion)
        return capsys.readouterr().err

    return answer


def test_only_the_first_slow_answer_gets_a_line(advised):
    assert advised(100) == ""
    (line,) = advised(5).splitlines()
    assert "--weights int4" in line
    assert "--threads" not in line
    assert advised(5) == ""


def test_the_line_offers_only_what_is_not_in_use(advised):
    assert advised(5, weights="int4") == ""
    line = advised(5, weights="int8", threads=1, speculate=False)
    assert all(way in line for way in ("--no-speculate", "--threads 4", "--weights int4"))
    assert "int8" not in line


def test_a_state_folder_that_cannot_be_written_is_no_error(advised, tmp_path):
    (tmp_path / "state").write_text("")
    assert "--weights int4" in advised(5)

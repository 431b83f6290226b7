"""benchmarks/long_context.py runs, on a tiny model."""

import sys

from benchmarks import long_context


def test_it_times_two_checkouts_in_turn(tiny_llama, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(long_context, "PIECE", 20)
    (text := tmp_path / "text").write_text("The rain in Spain.")
    (other := tmp_path / "other").mkdir()
    (other / ".venv").symlink_to(sys.prefix)
    flags = ["--tokens", "50", "--threads", "1", "--beside", str(other)]
    long_context.main([str(tiny_llama), str(text), *flags])

    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["Prefill of 20", "Prefill of 50", "Decoding after it"]
    assert all(float(own) > 0 and float(beside) > 0 for _, own, beside, _ in rows)

"""scripts/test-gpu, as far as it can be tested without a GPU."""

import json
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.gpu import packages
from benchmarks.gpu.counts import main_loops
from benchmarks.gpu.findings import FAILED, MISSED, NOT_MEASURED, PASSED, UNFINISHED
from benchmarks.gpu.job import publishable
from benchmarks.gpu.speed import Rounds, llama_bench
from benchmarks.gpu.stages import STAGES, Options, Stage, run_stage

REAL = Options(work="", small=False, emulate=False, llama_bench=None, rounds=1)


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


def test_the_sides_take_turns_and_the_first_round_does_not_count():
    order = []

    def side(name, *figures):
        left = iter(figures)
        return lambda: order.append(name) or next(left)

    rounds = Rounds({"a": side("a", 99, 2, 6, 4), "b": side("b", 1, 2, 2, 2)}, 3)
    assert "".join(order) == "abbaabba"
    ratio = rounds.ratio("it", "a", "b", least=2.5)
    assert (ratio.result, ratio.verdict) == ("2.00× (1.00× to 3.00×)", MISSED)
    assert not re.search(r"\d", publishable(ratio, replace(REAL, small=True)).result)


@pytest.mark.parametrize(
    ("backend", "script", "result"),
    [
        ("CUDA", "", "7 tok/s"),
        ("CPU", "", "did not run on CUDA"),
        ("CUDA", "echo no memory >&2; exit 1", "failed: no memory"),
        ("CUDA", None, "there is no llama-bench"),
    ],
)
def test_llama_cpp_counts_at_its_best_and_only_on_cuda(tmp_path, backend, script, result):
    runs, path = json.dumps([{"backends": backend, "avg_ts": n} for n in (5, 7)]), tmp_path / "it"
    if script is not None:
        program(path, f"{script}\necho '{runs}'")
    rounds = Rounds({"ours": lambda: 14, "theirs": lambda: llama_bench(str(path), [])}, 1)
    assert result in rounds.figure("it", "theirs").result
    assert (rounds.ratio("it", "ours", "theirs").verdict == NOT_MEASURED) == ("tok" not in result)


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("true", PASSED),
        ("exit 86", FAILED),
        ("kill -SEGV $$", FAILED),
        ("echo Error: Device not supported; exit 86", NOT_MEASURED),
        ("sleep 60", UNFINISHED),
    ],
)
def test_how_a_job_ends_reaches_the_report(tmp_path, monkeypatch, script, verdict):
    program(tmp_path / "compute-sanitizer", script)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    stage, seconds = Stage("", ["job"], sanitizer="memcheck"), 0.2 if "sleep" in script else 30
    (finding,) = run_stage(stage, REAL, tmp_path / "logs", seconds)
    assert finding.verdict == verdict


def test_missing_packages_are_named(monkeypatch):
    monkeypatch.setitem(packages.PYPROJECT["project"], "dependencies", ["NumPy>=2", "not_here>=1"])
    assert "lacks 'not_here>=1'. Bring" in packages.absent_packages()


@pytest.mark.slow
def test_every_stage_runs_on_the_emulator_and_shows_no_speed(tmp_path):
    peer = program(tmp_path / "peer", """echo '[{"backends": "CUDA", "avg_ts": 5}]'""")
    command = [sys.executable, "-m", "benchmarks.gpu", "--emulate", "--work", tmp_path]
    subprocess.run([*command, "--llama-bench", peer], cwd=packages.ROOT, check=True)
    report = (tmp_path / "rehearsal/report.md").read_text()
    assert re.findall(r"^## ([\w-]+):", report, re.MULTILINE) == ["machine", *STAGES]
    assert not re.search(r"tok/s|GB/s| ms|did not run", report)


def test_a_main_loop_is_found_in_a_listing():
    program = ["MOV", "BAR.SYNC", "LDS.128", "FFMA", "@P0 BRA 0x20", "@!P1 BRA 0x10", "EXIT"]
    program += ["MUFU.RCP", "BRA 0x0"]  # a rare path, which is no loop
    listing = "\n".join(f"   /*{16 * n:04x}*/  {text} ;" for n, text in enumerate(program))
    assert main_loops(listing) == [({"BAR": 1, "LDS": 1, "FFMA": 1, "BRA": 2}, 3)]

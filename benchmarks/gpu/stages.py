"""The stages, the most telling first, and how one is run.

Each job is a process of its own, because a fault in a kernel ruins its process's GPU context.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.gpu.findings import FAILED, NOT_MEASURED, PASSED, UNFINISHED, Finding, read_findings

SANITIZER_STATUS = 86
SHARES = 8  # into which a long list of cases is split, to compile kernels on several cores


@dataclass(frozen=True)
class Options:
    """What every job is told."""

    work: str
    small: bool
    emulate: bool
    llama_bench: str | None
    rounds: int


@dataclass(frozen=True)
class Stage:
    about: str
    jobs: Sequence[str]  # each is a function in bits.py, speed.py or speculation.py, and arguments
    parallel: bool = False
    overlap: bool = False
    sanitizer: str | None = None


REFERENCE = [f"bits.reference {share} {SHARES}" for share in range(SHARES)]
GOLDEN = [f"bits.golden {share} {SHARES}" for share in range(SHARES)]
STEPS = ["bits.tokens", "bits.heads"]
FEW_LAYERS = ["bits.logits 8B-2-layers 130", "bits.logits 35B-A3B-4-layers 130"]
LONG = ["bits.logits 8B-2-layers 16000", "bits.logits 35B-A3B-4-layers 16000"]
MACHINE = Stage("the GPU, and whether anything runs on it", ["bits.machine"])
STAGES = {
    "reference": Stage("each operation against its NumPy reference", REFERENCE, parallel=True),
    "golden": Stage("the released bits of every architecture and format", GOLDEN, parallel=True),
    "steps": Stage("the choice of tokens, and each kind of head's drafts", STEPS, parallel=True),
    "logits-8b": Stage(
        "Llama 3 8B's shape against the CPU",
        ["bits.logits 8B 600", LONG[0], "bits.logits 8B-bf16 130"],
    ),
    "logits-35b": Stage(
        "Qwen3.6-35B-A3B's shape against the CPU", [LONG[1], "bits.logits 35B-A3B 600"]
    ),
    "logits-split": Stage(
        "the same, with the experts split between the GPU and the CPU",
        ["bits.logits 35B-A3B-4-layers 2500 split"],
    ),
    "memcheck": Stage(
        "bits, while compute-sanitizer checks every address",
        [*FEW_LAYERS, *STEPS, *REFERENCE, *GOLDEN],
        parallel=True,
        sanitizer="memcheck",
    ),
    "racecheck": Stage(
        "bits, while compute-sanitizer looks for races in shared memory",
        [*REFERENCE, "bits.tokens"],
        parallel=True,
        sanitizer="racecheck",
    ),
    "overlap": Stage(
        "the small cases' bits, with overlapping launches",
        [*STEPS, *REFERENCE, *GOLDEN],
        parallel=True,
        overlap=True,
    ),
    "overlap-logits": Stage(
        "the real shapes' bits, with overlapping launches",
        ["bits.logits 8B 600", *LONG, "bits.logits 35B-A3B 130"],
        overlap=True,
    ),
    "decode-8b": Stage("plain decoding, beside llama.cpp", ["speed.decode 8B"]),
    "decode-35b": Stage("the same, with experts and recurrent layers", ["speed.decode 35B-A3B"]),
    "rows": Stage("what the rows of a draft tree add to a pass", ["speed.rows 8B"]),
    "prefill": Stage("prefill, beside llama.cpp", ["speed.prefill 8B", "speed.prefill 35B-A3B"]),
    "bf16": Stage("plain decoding in bf16, over the bandwidth", ["speed.bandwidth 8B-bf16"]),
    "speculation": Stage("steps with a head, at a simulated acceptance", ["speculation.steps 8B"]),
    "split-decode": Stage("decoding on 8 GB of the GPU", ["speed.split 35B-A3B decode"]),
    "split-prefill": Stage("prefill on 8 GB of the GPU", ["speed.split 35B-A3B prefill"]),
    "overlap-speed": Stage(
        "decoding, rows and speculation again, with overlapping launches",
        ["speed.decode 8B", "speed.rows 8B", "speculation.steps 8B"],
        overlap=True,
    ),
}


def run_stage(stage: Stage, options: Options, logs: Path, seconds: float) -> list[Finding]:
    """What the jobs have found by the time limit is kept."""
    prefix = []
    if stage.sanitizer:
        tool = shutil.which("compute-sanitizer") or shutil.which(
            "compute-sanitizer", path="/usr/local/cuda/bin"
        )
        if options.emulate or not tool:
            reason = "it needs a real GPU" if options.emulate else "it is not on the PATH"
            return [Finding("compute-sanitizer", reason, NOT_MEASURED)]
        # leadout checks the driver's statuses itself, and some failed calls are expected.
        prefix = [tool, "--tool", stage.sanitizer, "--report-api-errors", "no"]
        prefix += ["--error-exitcode", str(SANITIZER_STATUS)]
    shutil.rmtree(logs, ignore_errors=True)
    logs.mkdir(parents=True)
    mode = "emulate" if options.emulate else "overlap" if stage.overlap else ""
    runner = Runner(prefix, options, mode, logs, time.monotonic() + seconds)
    with ThreadPoolExecutor(min(SHARES, os.cpu_count() or 1) if stage.parallel else 1) as threads:
        try:
            return [finding for found in threads.map(runner.run, stage.jobs) for finding in found]
        finally:
            runner.deadline = 0  # after Ctrl-C, this ends the jobs that are left


@dataclass
class Runner:
    prefix: Sequence[str]
    options: Options
    mode: str
    logs: Path
    deadline: float

    def run(self, job: str) -> list[Finding]:
        log = self.logs / f"{job.replace(' ', '-')}.log"
        found = log.with_suffix(".jsonl")
        command = [*self.prefix, sys.executable, "-X", "faulthandler", "-m", "benchmarks.gpu.job"]
        status = self._wait([*command, json.dumps(vars(self.options)), found, *job.split()], log)
        findings, output = read_findings(found), log.read_text("utf-8", "replace")
        if status is None:
            return [*findings, Finding(job, f"the stage's time ran out; see {log}", UNFINISHED)]
        if self.prefix and "Device not supported" in output:
            return [Finding("compute-sanitizer", "it does not support this device", NOT_MEASURED)]
        if status:
            cause = f"its status is {status}"
            if status == SANITIZER_STATUS:
                cause = "compute-sanitizer found errors"
            return [*findings, Finding(job, f"{cause}; see {log}", FAILED)]
        if self.prefix:
            findings.append(Finding("Jobs under compute-sanitizer", "no errors", PASSED))
        return findings

    def _wait(self, command: Sequence[str | Path], log: Path) -> int | None:
        """The exit status, or None if the deadline came first."""
        environment = os.environ | {"LEADOUT_CUDA": self.mode, "HF_HUB_OFFLINE": "1"}
        with log.open("wb") as out:
            if time.monotonic() >= self.deadline:
                return None
            process = subprocess.Popen(
                command, stdout=out, stderr=out, env=environment, start_new_session=True
            )
        while (status := process.poll()) is None and time.monotonic() < self.deadline:
            time.sleep(0.1)
        if status is None:
            os.killpg(process.pid, signal.SIGKILL)  # with the sanitizer's child, or llama-bench
            process.wait()
        return status

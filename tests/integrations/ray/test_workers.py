import json
import socket
import time
from contextlib import suppress

import psutil
import pytest

from leadout.integrations.ray import portable_name

# The first worker to draft leaves its pid in a file, and waits to be killed.
VICTIM = """
import os, time
from pathlib import Path
from leadout import Draft

class Victim:
    def propose(self, queries):
        try:
            Path(__file__).with_name("pid").symlink_to(str(os.getpid()))
            time.sleep(600)
        except FileExistsError:
            return [Draft() for _ in queries]
"""


def answers(text):
    """Without their timings, in earlier answers too."""
    lines = text.splitlines()
    return [json.loads(line, object_hook=lambda row: row | {"stats": None}) for line in lines]


def test_a_local_cluster_keeps_to_this_machine(cluster):
    assert cluster.address.startswith("127.0.0.1:")
    addresses, lines = set(), []
    for process in [cluster.holder, *cluster.processes]:
        with suppress(psutil.NoSuchProcess):
            lines += process.cmdline()
            for connection in process.net_connections():
                addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
    assert addresses
    assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert any(line.endswith("gcs_server") for line in lines)
    assert not any(line.endswith("dashboard.py") for line in lines)  # it asks metadata services


def test_workers_equal_one_process_though_one_is_killed(
    cluster, command, spawn, tiny_flags, tmp_path, monkeypatch
):
    records = [{"id": row, "turns": [f"row {row}"] * (1 + row % 2)} for row in range(18)]
    records[5:5] = [{"other": 1}, {"prompt": "X" * 600}]
    monkeypatch.chdir(tmp_path)  # which is not the workers' folder
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "victim.py").write_text(VICTIM)
    sampling = ["--max-tokens", 8, "--temperature", 1, "--seed", 5]
    line = ["batch", "prompts.jsonl", *tiny_flags, *sampling]
    on_ray = ["--workers", 2, "--ray-address", cluster.address, "--max-batch", 1]
    child = spawn(*line, *on_ray, "--draft", "victim.py:Victim", "--draft-length", 1)
    while not (tmp_path / "pid").is_symlink():
        assert child.poll() is None, child.stderr.read()
        time.sleep(0.05)
    cluster.kill(int((tmp_path / "pid").readlink().name))

    out, notes = child.communicate(timeout=300)
    assert (child.returncode, notes.splitlines()[-1]) == (0, b"18 answered, 2 failed")
    assert b"Ray: A worker died" in notes
    assert answers(out) == answers(command(*line).out)  # with the same job, so either resumes


def test_workers_that_cannot_fit_are_not_waited_for(cluster, spawn, tiny_target):
    on_ray = ["--workers", 1, "--threads", 3, "--ray-address", cluster.address]
    _, notes = spawn("batch", "-", "--model", tiny_target, *on_ray).communicate(b"a", timeout=300)
    assert notes.splitlines()[-1].startswith(b"leadout: the cluster has room for 0 of the 1")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--workers 0", "from 1 to"),
        ("--ray-address 127.0.0.1:{port}", "give --workers"),
        ("--workers 2 --ray-address 127.0.0.1:{port}", "needs --threads"),
        ("--workers 2 --threads 1 --ray-address 127.0.0.1:{port}", "no Ray cluster answers"),
        ("--workers 2 --threads 1 --ray-address ray://127.0.0.1:{port}", "HOST:PORT"),
    ],
)
def test_bad_cluster_flags_get_one_line(command, tiny_target, flags, message):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flags = flags.format(port=deaf.getsockname()[1]).split()
        outcome = command("batch", "-", "--model", tiny_target, *flags, stdin=b"a")
    assert message in outcome.refusal()


def test_without_ray_the_extra_is_named(command, monkeypatch):
    monkeypatch.setattr("leadout.integrations.ray.find_spec", lambda name: None)
    assert "'.[ray]'" in command("batch", "-", "--workers", 2).refusal()


def test_only_paths_are_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("model", "lookup", "own.py"):
        (tmp_path / name).touch()
    names = ["model", "own.py:Own", "lookup", "org/repo:Q4_0"]
    expected = [f"{tmp_path}/model", f"{tmp_path}/own.py:Own", *names[2:]]
    assert list(map(portable_name, names)) == expected

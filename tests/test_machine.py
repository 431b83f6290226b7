import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from leadout.machine import available_memory, cpu_name, default_threads, format_bytes

CPU = "sys/devices/system/cpu/cpu"
GROUP = "sys/fs/cgroup"
V1 = {"proc/self/cgroup": "3:cpu,cpuacct:/a/b\n2:memory:/a/b\n"}
V2 = {"proc/self/cgroup": "0::/a/b\n"}
PAIRS = {f"{CPU}{i}/topology/thread_siblings_list": f"{i & 6}-{i | 1}" for i in range(8)}
HYBRID = PAIRS | {"sys/devices/cpu_core/cpus": "0-2,3"}
ARM = {f"{CPU}{i}/cpu_capacity": c for i, c in enumerate([400] * 4 + [850] * 3 + [1024])}


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")

    def build(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return build


@pytest.mark.parametrize(
    ("files", "allowed", "threads"),
    [
        ({}, range(8), 8),
        (PAIRS, range(8), 4),
        (PAIRS, [0, 1, 2], 2),
        (HYBRID, range(8), 2),
        (HYBRID, [4, 6], 2),
        (ARM, range(8), 4),
        (ARM, range(3), 3),
        (V2 | {f"{GROUP}/a/b/cpu.max": "max 100", f"{GROUP}/a/cpu.max": "350 100"}, range(8), 3),
        (V2 | {f"{GROUP}/cpu.max": "50 100"}, range(8), 1),
        *(
            (
                V1
                | {f"{GROUP}/cpu,cpuacct/a/cpu.cfs_quota_us": quota}
                | {f"{GROUP}/cpu,cpuacct/a/cpu.cfs_period_us": 100},
                range(8),
                threads,
            )
            for quota, threads in ((200, 2), (-1, 8))
        ),
    ],
)
def test_threads_are_the_least_of_all_limits(tree, monkeypatch, files, allowed, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(allowed), raising=False)
    assert default_threads(tree(files)) == threads


def test_a_mac_uses_its_performance_cores(monkeypatch):
    answers = {"hw.perflevel0.physicalcpu": "6", "hw.physicalcpu": "10"}
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("leadout.machine._sysctl", answers.get)
    assert default_threads() == 6


@pytest.mark.parametrize(
    ("files", "available"),
    [
        ({}, 5000),
        (V2 | {f"{GROUP}/a/memory.max": 9000}, 5000),
        (
            V2
            | {
                f"{GROUP}/a/b/memory.max": "max",
                f"{GROUP}/a/memory.max": 1000,
                f"{GROUP}/a/memory.current": 900,
                f"{GROUP}/a/memory.stat": "shmem 100\nactive_file 200\ninactive_file 300",
            },
            600,
        ),
        (
            V1
            | {
                f"{GROUP}/memory/memory.limit_in_bytes": 1000,
                f"{GROUP}/memory/memory.usage_in_bytes": 900,
                f"{GROUP}/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300",
            },
            400,
        ),
    ],
)
def test_memory_respects_the_cgroup_and_counts_its_cache_free(tree, monkeypatch, files, available):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=5000))
    assert available_memory(tree(files)) == available


def test_the_cpu_is_named(tree):
    assert cpu_name(tree({"proc/cpuinfo": "model\t: 1\nmodel name\t: Fast  CPU"})) == "Fast CPU"


def test_sizes_are_written_in_decimal_units():
    sizes = [format_bytes(n) for n in (999, 999_999, 3_422_777_952, 2 * 10**12)]
    assert sizes == ["999 B", "1.0 MB", "3.4 GB", "2.0 TB"]

"""What this process may use: cores and memory, with container limits respected."""

import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# A core with less than this share of the best one's capacity is an efficiency core. ARM's
# middle cores report about 0.75 to 0.85 of the prime core, its little ones under 0.6.
_PERFORMANCE_SHARE = 0.7


def default_threads(root: Path = Path("/")) -> int:
    """The least of the allowed CPUs, the cgroup quota and the physical performance cores.

    `root` is the folder that holds /proc and /sys.
    """
    if sys.platform == "darwin":
        cores = _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
        return int(cores) if cores.isdigit() else os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        allowed = os.sched_getaffinity(0)
    else:
        allowed = set(range(os.cpu_count() or 1))
    cpus = root / "sys/devices/system/cpu"
    physical = {
        _read(cpus / f"cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in _performance_cpus(root, allowed)
    }
    return max(1, min([len(physical), *_cpu_quotas(root)]))


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be allocated without swapping or being killed; page cache counts as free."""
    import psutil

    return max(0, min([int(psutil.virtual_memory().available), *_memory_headrooms(root)]))


def cpu_name(root: Path = Path("/")) -> str:
    """The processor's brand name, or its architecture where it reports none."""
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu.brand_string") or platform.machine()
    found = re.search(r"^(?:model name|Hardware)\s*:(.+)", _read(root / "proc/cpuinfo"), re.M)
    return " ".join(found[1].split()) if found else platform.machine()


def cache_folder(name: str) -> Path | None:
    """A folder in leadout's own cache, which only saves time. None if the cache is off."""
    if (root := os.environ.get("LEADOUT_CACHE")) == "off":
        return None
    if not root:
        from platformdirs import user_cache_dir

        root = user_cache_dir("leadout")
    return Path(root) / name


def format_bytes(count: float) -> str:
    """A size in decimal units, such as "3.4 GB"."""
    if count < 1000:
        return f"{count:.0f} B"
    for unit in ("kB", "MB", "GB"):
        count /= 1000
        if count < 999.95:
            return f"{count:.1f} {unit}"
    return f"{count / 1000:.1f} TB"


def _performance_cpus(root: Path, allowed: set[int]) -> set[int]:
    if intel := _cpu_list(_read(root / "sys/devices/cpu_core/cpus")) & allowed:
        return intel
    cpus = root / "sys/devices/system/cpu"
    capacity = {cpu: _number(cpus / f"cpu{cpu}/cpu_capacity") or 0 for cpu in allowed}
    threshold = _PERFORMANCE_SHARE * max(capacity.values())
    return {cpu for cpu in allowed if capacity[cpu] >= threshold}


def _cpu_quotas(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            # Rounded down: one throttled thread stalls all the others.
            yield int(quota) // int(period)


def _memory_headrooms(root: Path) -> Iterator[int]:
    for group in _cgroups(root, "memory"):
        statistics = dict(re.findall(r"(\w+) (\d+)", _read(group / "memory.stat")))
        for limit_file, usage_file, prefix in (
            ("memory.max", "memory.current", ""),
            ("memory.high", "memory.current", ""),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
        ):
            if (limit := _number(group / limit_file)) is not None:
                reclaimable = sum(
                    int(statistics.get(prefix + key, 0))
                    for key in ("active_file", "inactive_file", "slab_reclaimable")
                )
                yield limit - max(0, (_number(group / usage_file) or 0) - reclaimable)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup folders and all their parents, under version 1 or 2."""
    mount = root / "sys/fs/cgroup"
    # A container may see its own group at the top while /proc names the host's path.
    yield from (mount, mount / controller)
    for line in _read(root / "proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (mount / controllers / folder for folder in (group, *group.parents))


def _cpu_list(text: str) -> set[int]:
    """Parse the kernel's "0-3,8" notation."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", text)
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    text = _read(path)
    return int(text) if text.isdigit() else None


def _sysctl(key: str) -> str:
    import subprocess

    try:
        answer = subprocess.run(["/usr/sbin/sysctl", "-n", key], capture_output=True, text=True)
    except OSError:
        return ""
    return answer.stdout.strip()

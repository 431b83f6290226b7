"""Joins a Ray cluster, or starts one that listens only on this machine."""

import ipaddress
import logging
import os
import signal
import socket
import urllib.parse
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError, missing_extra
from leadout.machine import default_threads

MAX_WORKERS = 1024
LOOPBACK = "127.0.0.1"
_STORE_BYTES = 512 * 2**20  # only prompts and answers pass through; Ray would take 30% of memory


def check_cluster(workers: int, flag: str) -> None:
    """Refuse now what would otherwise fail after a download."""
    if not 1 <= workers <= MAX_WORKERS:
        raise LeadoutError(f"{flag} must be from 1 to {MAX_WORKERS}, not {workers}")
    if find_spec("ray") is None:
        raise missing_extra(flag, "ray")


def share_of_cores(threads: int | None, workers: int, address: str | None) -> int:
    """A worker's threads: as asked, or an even share of this machine."""
    if threads is None and address is not None:
        raise LeadoutError("--ray-address needs --threads: say how many cores each worker takes")
    return threads or max(1, default_threads() // max(1, workers))


def worker_needs(threads: int, device: str | None) -> dict[str, int]:
    """What Ray sets aside for a worker. It hides every GPU but the worker's own."""
    if device is not None and device.startswith("cuda:"):
        raise LeadoutError(f"Ray gives each worker a GPU of its own; use cuda, not {device}")
    return {"num_cpus": threads, "num_gpus": int(device == "cuda")}


def portable_name(name: str) -> str:
    """A model's or a draft's name for workers, which may run in another folder."""
    file, colon, member = name.partition(".py:")
    path = Path(file + colon[:-1])
    if name in ("auto", "lookup", "none") or not os.path.lexists(path):
        return name
    return f"{path.absolute()}{colon[-1:]}{member}"


@contextmanager
def ray_cluster(address: str | None, workers: int, needs: dict[str, int]) -> Iterator[None]:
    """Connect to `address`, or to a new local cluster that ends with the block."""
    on_loopback = address is None or _is_loopback(_reach(address))
    environment = {"RAY_USAGE_STATS_ENABLED": "0"}
    if "RAY_BACKEND_LOG_LEVEL" not in os.environ:  # its core prints advice for programmers
        environment["RAY_BACKEND_LOG_LEVEL"] = "fatal"
    if on_loopback:
        # Otherwise Ray replaces 127.0.0.1 with the outward-facing address, and listens on all.
        environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    with ExitStack() as stack:
        for name, value in environment.items():
            stack.enter_context(_replaced(os.environ, name, value))
        import ray

        if on_loopback:  # Ray reads the variable on import, which may have come earlier
            stack.enter_context(_replaced(_internals("ray_constants"), "ENABLE_RAY_CLUSTER", False))
        stack.enter_context(_replaced(_internals("worker"), "print_to_stdstream", _log_event))
        stack.callback(ray.shutdown)
        on_sigterm = signal.getsignal(signal.SIGTERM)
        try:
            _connect(address, workers * needs["num_cpus"])
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own prints a stack trace
        _require_room(workers, needs)
        yield


def _internals(module: str) -> dict[str, Any]:
    return vars(import_module(f"ray._private.{module}"))


@contextmanager
def _replaced(values: MutableMapping[str, Any], name: str, value: Any) -> Iterator[None]:
    before = {name: values[name]} if name in values else {}
    values[name] = value
    try:
        yield
    finally:
        del values[name]
        values.update(before)


def _connect(address: str | None, cores: int) -> None:
    import ray

    try:
        if address is not None:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            return
        # With the dashboard and usage statistics off, Ray still starts the dashboard's process,
        # only to ask the clouds' metadata services where it runs. No option stops that.
        with _replaced(_internals("services"), "start_api_server", lambda *_, **__: (None, None)):
            ray.init(
                "local",
                _node_ip_address=LOOPBACK,
                include_dashboard=False,
                num_cpus=cores,
                resources={"TPU": 0},  # describing a TPU asks a metadata service too
                object_store_memory=_STORE_BYTES,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
    except Exception as error:  # Ray raises the bare class too
        what = "start Ray" if address is None else f"join the Ray cluster at {address}"
        raise LeadoutError(f"cannot {what}: {last_line(error)}") from error


def _log_event(event: Mapping[str, Any], ignore_prefix: bool) -> None:
    """Ray would print these, a worker's death among them, between the results on stdout."""
    for line in event["lines"]:
        logging.getLogger("leadout").warning("Ray: %s", line.partition(". ")[0][:200])


def last_line(error: BaseException) -> str:
    """The cause, from an error of Ray's, which may hold a whole traceback."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:400]


def _reach(address: str) -> str:
    """The host of a cluster that is listening. Ray would keep trying a wrong one for minutes."""
    host = port = None
    with suppress(ValueError):
        parts = urllib.parse.urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    if not host or not port:
        raise LeadoutError(f"--ray-address takes the head node's HOST:PORT, not {address[:80]!r}")
    try:
        socket.create_connection((host, port), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise LeadoutError(
            f"no Ray cluster answers at {address} ({error}); start one, or leave out --ray-address"
        ) from None
    return host


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _require_room(workers: int, needs: dict[str, int]) -> None:
    """Ray would wait for ever for a worker that fits no node."""
    import ray

    wanted = {"CPU": needs["num_cpus"], "GPU": needs["num_gpus"]}
    alive: list[dict[str, float]] = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    room = 0
    for has in alive:
        room += min(int(has.get(name, 0)) // count for name, count in wanted.items() if count)
    if room < workers:
        each = " and ".join(f"{count} {name}" for name, count in wanted.items() if count)
        raise LeadoutError(
            f"the cluster has room for {room} of the {workers} workers, at {each} each; "
            "ask for fewer workers or threads, or add nodes"
        )

"""Real server processes on loopback, and clients that time them."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import IO, Any

import httpx

HOST = "127.0.0.1"
Body = Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    """Some answers, and the time from the first request to the last token."""

    texts: tuple[str, ...] = ()
    tokens: int = 0
    seconds: float = 0

    def __add__(self, other: "Run") -> "Run":
        return Run(
            self.texts + other.texts, self.tokens + other.tokens, self.seconds + other.seconds
        )

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds

    def differences(self, other: "Run") -> int:
        return sum(a != b for a, b in zip(self.texts, other.texts[: len(self.texts)], strict=True))


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    http: httpx.Client

    def run(self, bodies: Sequence[Body], clients: int = 1) -> Run:
        """Each client sends the next request as soon as it has its answer."""
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            texts, counts = zip(*pool.map(self._complete, bodies), strict=True)
        return Run(texts, sum(counts), time.perf_counter() - start)

    def metrics(self) -> dict[str, float]:
        lines = self.http.get("/metrics").text.splitlines()
        samples = (line.rpartition(" ") for line in lines if not line.startswith("#"))
        return {name: float(value) for name, _, value in samples}

    def _complete(self, body: Body) -> tuple[str, int]:
        if not body.get("stream"):
            events = [self.http.post("/v1/completions", json=body).raise_for_status().json()]
        else:
            body = {**body, "stream_options": {"include_usage": True}}
            with self.http.stream("POST", "/v1/completions", json=body) as response:
                lines = response.raise_for_status().iter_lines()
                events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        text = "".join(choice["text"] for event in events for choice in event["choices"])
        return text, events[-1]["usage"]["completion_tokens"]


def start_server(
    *module_and_flags: object, log: IO[str] | None = None
) -> AbstractContextManager[Server]:
    return start_program([sys.executable, "-m", *module_and_flags], log=log)


@contextmanager
def start_program(
    command: Sequence[object], quiet: bool = False, log: IO[str] | None = None
) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    line = [*map(str, [*command, "--host", HOST, "--port", port])]
    errors = subprocess.DEVNULL if quiet else log
    # A server would take its key from here.
    hidden = ("LEADOUT_API_KEY", "LLAMA_API_KEY")
    env = {name: value for name, value in os.environ.items() if name not in hidden}
    with (
        httpx.Client(base_url=f"http://{HOST}:{port}", timeout=600, trust_env=False) as http,
        subprocess.Popen(line, env=env, stdout=subprocess.DEVNULL, stderr=errors) as process,
    ):
        try:
            while not _answers(http):
                if process.poll() is not None:
                    raise RuntimeError(f"{' '.join(line)} ended with status {process.returncode}")
                time.sleep(0.1)
            yield Server(process.pid, port, http)
        finally:
            process.terminate()


def _answers(http: httpx.Client) -> bool:
    try:
        return http.get("/health").is_success
    except httpx.TransportError:
        return False

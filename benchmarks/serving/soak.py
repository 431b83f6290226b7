"""Many short requests, good, bad and abandoned, while the server's memory is watched."""

import argparse
import json
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil

from benchmarks.peers.report import Report, progress
from benchmarks.serving.servers import HOST, Server, start_server
from leadout.server.settings import MAX_BODY_BYTES

CLIENTS = 8
ROUNDS = 10  # memory is read after each
PREFIX_MEGABYTES = 32  # full within the first round, so that any later growth is a leak
WORDS = ("river", "stone", "lamp", "bread", "cloud", "garden", "engine", "winter", "café", "雨")
SCHEMA = {"type": "object", "properties": {"good": {"type": "boolean"}}, "required": ["good"]}
GOOD = {
    "completion": {},
    "stream": {"stream": True, "trace": True},
    "chat": {"stream": True},
    "two choices": {"n": 2, "logprobs": 2},
    "plain": {"speculate": False, "stop": "."},
    "prediction": {"prediction": {"type": "content", "content": "river stone lamp"}},
    "schema": {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
}
ABANDONED = ("left mid-stream", "left at once", "left mid-body")
BAD = {
    "not JSON": b'{"prompt": "a',
    "not UTF-8": b'{"prompt": "\xff"}',
    "wrong type": b'{"prompt": "a", "max_tokens": "many"}',
    "bad token": b'{"prompt": [-1]}',
    "bad regex": b'{"prompt": "a", "regex": "("}',
    "deep nesting": b"[" * 10_000,
    "long prompt": json.dumps({"prompt": "a b " * 10_000}).encode(),
    "large body": b" " * (MAX_BODY_BYTES + 1),
}
KINDS = (*GOOD, *GOOD, *ABANDONED, *ABANDONED, *BAD)


def soak(arguments: argparse.Namespace, report: Report) -> bool:
    flags = ["--model", arguments.soak_model, "--threads", arguments.threads]
    outcomes: Counter[tuple[str, str]] = Counter()
    megabytes = []
    with (
        start_server("leadout", "serve", *flags, "--prefix-memory", PREFIX_MEGABYTES) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for turn in range(ROUNDS):
            seeds = range(turn, arguments.soak_requests, ROUNDS)
            outcomes.update(pool.map(lambda seed: _send(server, seed), seeds))
            left = _answers_left(server)
            megabytes.append(round(psutil.Process(server.pid).memory_info().rss / 1e6))
            progress(f"{outcomes.total()} requests, {megabytes[-1]} MB")
        counts = server.metrics().items()
    failures = int(sum(count for name, count in counts if 'status="5' in name))
    wrong = {key: count for key, count in outcomes.items() if not _is_right(*key)}
    row = {
        "Answered": sum(outcomes[kind, "200"] for kind in GOOD),
        "Abandoned": sum(outcomes[kind, "left"] for kind in ABANDONED),
        "Refused": sum(n for key, n in outcomes.items() if key[0] in BAD and _is_right(*key)),
        "5xx": failures,
        "Other surprises": wrong or 0,
        "Slots still held": left,
        "Memory after each tenth, MB": " ".join(map(str, megabytes)),
    }
    title = f"{Path(arguments.soak_model).name}: {outcomes.total():,} mixed requests"
    note = f"{CLIENTS} clients; resident memory, with a prefix cache of {PREFIX_MEGABYTES} MB."
    report.table(title, [row], note)
    return not (failures or wrong or left)


def _is_right(kind: str, outcome: str) -> bool:
    return outcome in (("200",) if kind in GOOD else ("400", "413") if kind in BAD else ("left",))


def _send(server: Server, seed: int) -> tuple[str, str]:
    chance = random.Random(seed)
    kind, text = chance.choice(KINDS), " ".join(chance.choices(WORDS, k=chance.randint(1, 8)))
    body = {"seed": seed, "temperature": chance.choice([0, 1]), "max_tokens": chance.randint(1, 8)}
    try:
        if kind in ABANDONED:
            return kind, _abandon(server, kind, text)
        if kind in BAD:
            headers = {"Content-Type": "application/json"}
            response = server.http.post("/v1/completions", content=BAD[kind], headers=headers)
        elif kind == "chat":
            body |= {"messages": [{"role": "user", "content": text}], **GOOD[kind]}
            response = server.http.post("/v1/chat/completions", json=body)
        else:
            body |= {"prompt": text, **GOOD[kind]}
            response = server.http.post("/v1/completions", json=body)
    except (httpx.TransportError, OSError) as error:
        return kind, type(error).__name__
    broken = 'data: {"error"' in response.text
    return kind, "an error in the stream" if broken else str(response.status_code)


def _abandon(server: Server, kind: str, text: str) -> str:
    """Asks for so long an answer that one which is not cancelled is still running at the end."""
    length = {"min_tokens": 4000, "max_tokens": 4000}
    body = json.dumps({"prompt": text, "stream": kind == "left mid-stream", **length})
    request = (
        f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body[:9] if kind == 'left mid-body' else body}"
    )
    with socket.create_connection((HOST, server.port), timeout=600) as connection:
        connection.sendall(request.encode())
        if kind == "left mid-stream":
            with connection.makefile("rb") as reply:
                if b" 200 " not in (status := reply.readline()):
                    return status.decode().strip()
                next(line for line in reply if line.startswith(b"data: "))
    return "left"


def _answers_left(server: Server) -> int:
    for _ in range(50):
        time.sleep(0.1)
        metrics = server.metrics()
        if not (left := metrics["leadout_running_answers"] + metrics["leadout_queue_length"]):
            break
    return int(left)

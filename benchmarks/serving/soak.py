"""Many short requests in every protocol, good, bad and abandoned, while memory is watched."""

import argparse
import json
import random
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.peers.report import Report, progress
from benchmarks.serving.servers import HOST, Body, Server, start_server
from leadout.server.settings import MAX_BODY_BYTES

CLIENTS = 8
ROUNDS = 10  # memory is read after each
PREFIX_MEGABYTES = 32  # full within the first round, so that any later growth is a leak
WORDS = ("river", "stone", "lamp", "bread", "cloud", "garden", "engine", "winter", "café", "雨")
SCHEMA = {"type": "object", "properties": {"good": {"type": "boolean"}}, "required": ["good"]}
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PATHS = TEXT, CHAT, RESPONSES, MESSAGES
FUNCTION = {"name": "judge", "parameters": SCHEMA}
GOOD: dict[str, tuple[str, Body]] = {
    "completion": (TEXT, {}),
    "stream": (TEXT, {"stream": True, "trace": True}),
    "two choices": (TEXT, {"n": 2, "logprobs": 2}),
    "echo": (TEXT, {"echo": True, "logprobs": 1}),
    "plain": (TEXT, {"speculate": False, "stop": "."}),
    "prediction": (TEXT, {"prediction": {"type": "content", "content": "river stone lamp"}}),
    "chat": (CHAT, {"stream": True}),
    "schema": (
        CHAT,
        {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
    ),
    "response": (RESPONSES, {}),
    "streamed response": (RESPONSES, {"stream": True}),
    "response with a tool": (RESPONSES, {"tools": [{"type": "function", **FUNCTION}]}),
    "message": (MESSAGES, {}),
    "streamed message": (MESSAGES, {"stream": True}),
    "message with a tool": (MESSAGES, {"tools": [{"name": "judge", "input_schema": SCHEMA}]}),
}
ABANDONED = ("left mid-stream", "left at once", "left mid-body")
BAD_BYTES = {
    "not JSON": b'{"prompt": "a',
    "not UTF-8": b'{"prompt": "\xff"}',
    "deep nesting": b"[" * 10_000,
    "large body": b" " * (MAX_BODY_BYTES + 1),
}
BAD_FIELDS: dict[str, Body] = {
    "wrong type": {"temperature": "warm"},
    "bad token": {"logit_bias": {"99999999": 1}},
    "bad regex": {"regex": "("},
}
BAD = (*BAD_BYTES, *BAD_FIELDS, "long prompt")
KINDS = (*GOOD, *ABANDONED, *ABANDONED, *BAD)


def soak(arguments: argparse.Namespace, report: Report) -> bool:
    flags = ["--model", arguments.soak_model, "--threads", arguments.threads]
    flags += ["--prefix-memory", PREFIX_MEGABYTES, "--prefix-store-size", PREFIX_MEGABYTES]
    sent: dict[int, tuple[str, str, str]] = {}
    megabytes = []
    with (
        tempfile.TemporaryDirectory(dir=arguments.work) as store,
        start_server("leadout", "serve", *flags, "--prefix-store", store) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for turn in range(ROUNDS):
            seeds = range(turn, arguments.soak_requests, ROUNDS)
            sent.update(zip(seeds, pool.map(lambda seed: _send(server, seed), seeds), strict=True))
            left = _answers_left(server)
            megabytes.append(round(psutil.Process(server.pid).memory_info().rss / 1e6))
            progress(f"{len(sent)} requests, {megabytes[-1]} MB")
        progress("each answer again, alone")
        answered = [seed for seed, (kind, _, _) in sent.items() if kind in GOOD]
        changed = sum(_send(server, seed, speculate=False) != sent[seed] for seed in answered)
        counts = server.metrics().items()
    outcomes = Counter((kind, outcome) for kind, outcome, _ in sent.values())
    failures = int(sum(count for name, count in counts if 'status="5' in name))
    wrong = {key: count for key, count in outcomes.items() if not _is_right(*key)}
    row = {
        "Answered": sum(outcomes[kind, "200"] for kind in GOOD),
        "Abandoned": sum(outcomes[kind, "left"] for kind in ABANDONED),
        "Refused": sum(n for key, n in outcomes.items() if key[0] in BAD and _is_right(*key)),
        "5xx": failures,
        "Other surprises": wrong or 0,
        "Answers unlike alone": changed,
        "Slots still held": left,
        "Memory after each tenth, MB": " ".join(map(str, megabytes)),
    }
    title = f"{Path(arguments.soak_model).name}: {len(sent):,} mixed requests"
    note = (
        f"{CLIENTS} clients on four routes; resident memory, with a prefix cache and a prefix "
        f"store of {PREFIX_MEGABYTES} MB each. Each answer was asked for again, alone and plain."
    )
    report.table(title, [row], note)
    return not (failures or wrong or changed or left)


def _is_right(kind: str, outcome: str) -> bool:
    return outcome in (("200",) if kind in GOOD else ("400", "413") if kind in BAD else ("left",))


def _send(server: Server, seed: int, **more: object) -> tuple[str, str, str]:
    """The kind of request that the seed chooses, its outcome, and the answer's text."""
    chance = random.Random(seed)
    kind, text = chance.choice(KINDS), " ".join(chance.choices(WORDS, k=chance.randint(1, 8)))
    path, fields = GOOD.get(kind) or (chance.choice(PATHS), BAD_FIELDS.get(kind, {}))
    body = _body(path, "a b " * 10_000 if kind == "long prompt" else text, chance.randint(1, 8))
    body |= {"seed": seed, "temperature": chance.choice([0, 1]), **fields, **more}
    try:
        if kind in ABANDONED:
            return kind, _abandon(server, kind, path, text), ""
        content = BAD_BYTES.get(kind) or json.dumps(body)
        headers = {"Content-Type": "application/json"}
        response = server.http.post(path, content=content, headers=headers)
    except (httpx.TransportError, OSError) as error:
        return kind, type(error).__name__, ""
    if not (response.is_success and body.get("stream")):
        return kind, str(response.status_code), "".join(_texts(response.json()))
    lines = response.text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    broken = any("error" in e or e.get("type") in ("error", "response.failed") for e in events)
    return kind, "an error in the stream" if broken else "200", "".join(_texts(events))


def _body(path: str, text: str, tokens: int) -> dict[str, object]:
    if path == RESPONSES:
        return {"input": text, "max_output_tokens": tokens}
    if path == TEXT:
        return {"prompt": text, "max_tokens": tokens}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens}


def _texts(data: Any, key: str = "") -> Iterator[str]:
    """What the model wrote, in any protocol's reply. A trace depends on the drafts."""
    if isinstance(data, str) and key in ("text", "content", "delta", "arguments"):
        yield data
    elif isinstance(data, list) and key != "trace":
        for item in data:
            yield from _texts(item)
    elif isinstance(data, dict):
        for name, item in data.items():
            yield from _texts(item, name)


def _abandon(server: Server, kind: str, path: str, text: str) -> str:
    """Asks for so long an answer that one which is not cancelled is still running at the end."""
    fields = {"min_tokens": 4000, "stream": kind == "left mid-stream"}
    body = json.dumps(_body(path, text, 4000) | fields)
    request = (
        f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n{body[:9] if kind == 'left mid-body' else body}"
    )
    with socket.create_connection((HOST, server.port), timeout=600) as connection:
        connection.sendall(request.encode())
        if kind == "left mid-stream":
            with connection.makefile("rb") as reply:
                if b" 200 " not in (status := reply.readline()):
                    return status.decode().strip()
                events = (line for line in reply if line.startswith(b"data: "))
                next(line for line in events if "".join(_texts(json.loads(line[6:]))))
    return "left"


def _answers_left(server: Server) -> int:
    for _ in range(50):
        time.sleep(0.1)
        metrics = server.metrics()
        if not (left := metrics["leadout_running_answers"] + metrics["leadout_queue_length"]):
            break
    return int(left)

"""How much of an agent's prompts the server reads again: after a restart, and from turn to turn."""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.peers.report import Report, progress
from benchmarks.serving.servers import Body, Server, start_server
from leadout.bench.prompts import choose_prompts
from leadout.checkpoints import open_checkpoint

TURNS = 10
SYSTEM_TOKENS = 600
THOUGHT_TOKENS = 24
FILES = [f"notes{number}.txt" for number in range(TURNS)]
READ_FILE = {
    "name": "read_file",
    "description": "Gives a file's text.",
    "strict": True,
    "input_schema": {
        "type": "object",
        "properties": {"path": {"type": "string", "enum": FILES}},
        "required": ["path"],
    },
}


def after_a_restart(arguments: argparse.Namespace, report: Report) -> bool:
    system = next(passages(arguments.data, arguments.model, arguments.stored_tokens))
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": "What is the first of these texts about?"},
    ]
    length = {"min_tokens": arguments.tokens, "max_tokens": arguments.tokens}
    flags = ["--model", arguments.model, "--draft", arguments.draft, "--threads", arguments.threads]
    rows, texts, cold = [], set(), 0.0
    with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
        for start in "cold", "restarted", "restarted, files not in memory":
            progress(start)
            files = [*Path(folder).rglob("*.prefix")]
            if "files" in start:
                _drop_from_memory(files)
            with start_server("leadout", "serve", *flags, "--prefix-store", folder) as server:
                server.run([{"prompt": "Hello", "max_tokens": 8}])
                text, usage, first, last = _timed(server, {"messages": messages, **length})
            texts.add(text)
            cold = cold or first
            rows.append(
                {
                    "Server": start,
                    "Prompt tokens": usage["prompt_tokens"],
                    "Cached": usage["prompt_tokens_details"]["cached_tokens"],
                    "First token, s": f"{first:.2f}",
                    "Over cold": f"{first / cold:.3f}",
                    "Last token, s": f"{last:.2f}",
                    "Store, MB": round(sum(file.stat().st_size for file in files) / 1e6),
                }
            )
    note = (
        f"A greedy answer of {arguments.tokens} tokens, on {arguments.threads} threads, with the "
        f"draft {arguments.draft}. The texts {'are the same' if len(texts) == 1 else 'DIFFER'}."
    )
    report.table(f"{Path(arguments.model).name}: a long prompt after a restart", rows, note)
    return len(texts) == 1


def in_a_conversation(arguments: argparse.Namespace, report: Report) -> bool:
    flags = ["--model", arguments.agent_model, "--threads", arguments.threads]
    flags += ["--chat-template", arguments.agent_template] if arguments.agent_template else []
    rows = []
    with start_server("leadout", "serve", *flags) as server:
        for name, interrupted in ("one task", None), ("the user speaks again at turn 6", 5):
            progress(name)
            prefilled, new, thoughts = zip(*_converse(server, arguments, interrupted), strict=True)
            rows.append(
                {
                    "Conversation": name,
                    "Turns with a thought": sum(thoughts),
                    "Prefilled": sum(prefilled),
                    "New": sum(new),
                    "Ratio": f"{sum(prefilled) / sum(new):.2f}",
                    "Without the first turn": f"{sum(prefilled[1:]) / sum(new[1:]):.2f}",
                }
            )
    note = (
        f"Each turn thinks for up to {THOUGHT_TOKENS} tokens and calls a tool, whose result has "
        f"{arguments.result_tokens} tokens. New tokens are the first prompt, and after that only "
        "the client's own text, without the template's markers."
    )
    report.table(f"{Path(arguments.agent_model).name}: {TURNS} turns with tools", rows, note)
    return True


def _converse(
    server: Server, arguments: argparse.Namespace, interrupted: int | None
) -> Iterator[tuple[int, int, bool]]:
    """For each turn: the tokens prefilled, those that are new, and whether the model thought."""
    results = passages(arguments.data, arguments.agent_model, arguments.result_tokens)
    messages: list[Body] = [{"role": "user", "content": "Read each of the files in turn."}]
    body = {
        "system": next(passages(arguments.data, arguments.agent_model, SYSTEM_TOKENS)),
        "messages": messages,
        "tools": [READ_FILE],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": THOUGHT_TOKENS},
        "max_tokens": 200,
        "temperature": 0,
        "cache_salt": f"{interrupted}",  # or the second conversation would reuse the first
    }
    new = _post(server, "/v1/messages/count_tokens", body)["input_tokens"]
    for turn in range(1, TURNS + 1):
        reply = _post(server, "/v1/messages", body)
        blocks = {block["type"]: block for block in reply["content"]}
        yield reply["usage"]["input_tokens"], new, "thinking" in blocks
        texts = [next(results), *(["Go on with the rest."] if turn == interrupted else [])]
        result = {
            "type": "tool_result",
            "tool_use_id": blocks["tool_use"]["id"],
            "content": texts[0],
        }
        words = [{"type": "text", "text": text} for text in texts[1:]]
        messages.append({"role": "assistant", "content": reply["content"]})
        messages.append({"role": "user", "content": [result, *words]})
        new = sum(_post(server, "/tokenize", {"content": text})["count"] for text in texts)


def passages(data: Path, model: str, length: int) -> Iterator[str]:
    """Spec-Bench's long prompts, joined and cut into pieces of `length` tokens."""
    tokenizer, tokens = open_checkpoint(model).tokenizer(), list[int]()
    for prompt in choose_prompts(data / "spec_bench.jsonl"):
        if len(prompt.text) > 1000:
            tokens += tokenizer.encode(prompt.text + "\n\n", special_tokens=False)
        while len(tokens) >= length:
            yield tokenizer.decode(tokens[:length])
            del tokens[:length]


def _post(server: Server, path: str, body: Body) -> Any:
    return server.http.post(path, json=body).raise_for_status().json()


def _timed(server: Server, body: Body) -> tuple[str, Any, float, float]:
    """The text, the usage, and the seconds to the first and the last piece of text."""
    body = {**body, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    start, pieces, times = time.perf_counter(), [], []
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                event = json.loads(line.removeprefix("data: "))
                for delta in (choice["delta"] for choice in event["choices"]):
                    if piece := delta.get("content") or delta.get("reasoning_content"):
                        pieces.append(piece)
                        times.append(time.perf_counter() - start)
    return "".join(pieces), event["usage"], times[0], times[-1]


def _drop_from_memory(files: list[Path]) -> None:
    """As after a reboot. It needs Linux."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

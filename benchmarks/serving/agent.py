"""A coding agent's long conversation, on a dense, a recurrent and a windowed model.

The models are tiny and random, since what is prefilled again does not depend on the weights. A
grammar makes them call tools, and a logit bias makes them think and answer in digits.
"""

import argparse
import re
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx

from benchmarks.peers.conversion import model_folder
from benchmarks.peers.report import Report, progress
from benchmarks.serving.prefixes import READ_FILE, passages
from benchmarks.serving.servers import Body, start_server
from leadout.cache.tokens import Tokens
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"  # a real one, so that tokenizing costs its time
VOCABULARY, CONTEXT = 49152, 32768
MODELS = {
    "Dense": write_llama,
    "Recurrent": write_qwen3_5,
    "Windowed": partial(write_gemma4, sliding_window=512),
}
SYSTEM_PASSAGES, RESULT_TOKENS = 4, 480
TIMED_FROM = 20_000  # tokens in a prompt
# Like Qwen's, it puts tool results into user turns, and shows only the thoughts that follow the
# last user message.
TEMPLATE = """\
{%- set last = namespace(user=0) %}
{%- for m in messages if m.role != 'system' %}
  {%- if m.role == 'user' %}{% set last.user = loop.index %}{% endif %}
{%- endfor %}
{{- '<|im_start|>system\\n' ~ tools | tojson ~ '\\n' ~ messages[0].content ~ '<|im_end|>\\n' }}
{%- for m in messages if m.role != 'system' %}
  {{- '<|im_start|>' ~ ('user' if m.role == 'tool' else m.role) ~ '\\n' }}
  {%- if m.role == 'assistant' and loop.index > last.user %}
    {{- '<think>\\n' ~ m.reasoning_content ~ '\\n</think>\\n\\n' }}
  {%- endif %}
  {{- '<tool_response>' ~ m.content ~ '</tool_response>' if m.role == 'tool' else m.content or '' }}
  {%- for call in m.tool_calls %}
    {{- '<tool_call>\\n' ~ call.function | tojson ~ '\\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\\n<think>\\n' }}"""


@dataclass
class Agent:
    """A client that sends every answer back unchanged, and counts what the server prefills."""

    http: httpx.Client
    texts: Iterator[str]  # for the system prompt and the tool results
    thought_tokens: int = 300
    refused: int = 0
    length: int = 0  # of the last prompt
    reread: list[int] = field(default_factory=list)  # by turn

    def __post_init__(self) -> None:
        digits = self.http.post("/tokenize", json={"content": "0123456789"}).json()["tokens"]
        self._messages: list[Body] = []
        self._fields = {
            "system": "".join(next(self.texts) for _ in range(SYSTEM_PASSAGES)),
            "tools": [READ_FILE],
            "thinking": {"type": "enabled", "budget_tokens": self.thought_tokens},
            "logit_bias": dict.fromkeys(digits, 30),
            "temperature": 1,
            "return_token_ids": True,
        }
        self._turns: list[tuple[Body, list[int]]] = []  # each request, and its answer's tokens
        self._known: list[Tokens] = []  # each prompt with its answer

    def work(self, tasks: int, calls: int) -> None:
        for task in range(tasks):
            self._messages.append({"role": "user", "content": f"Task {task}: read some files."})
            for _ in range(calls):
                self._call_tool(next(self.texts))
            self._ask({"type": "auto"}, answer_tokens=40)

    def _call_tool(self, result: str) -> None:
        content = self._ask({"type": "any", "disable_parallel_tool_use": True}, answer_tokens=200)
        for use in (block for block in content if block["type"] == "tool_use"):
            block = {"type": "tool_result", "tool_use_id": use["id"], "content": result}
            self._messages.append({"role": "user", "content": [block]})

    def differences(self, every: int = 1) -> int:
        """How many answers change when their requests are sent again with nothing cached."""
        count = 0
        for turn, (body, answer) in enumerate(self._turns[::every]):
            reply = self.http.post("/v1/messages", json={**body, "cache_salt": f"{turn}"}).json()
            assert reply["usage"]["cache_read_input_tokens"] == 0
            count += reply["token_ids"] != answer
        return count

    def _ask(self, tool_choice: Body, answer_tokens: int) -> list[Body]:
        body = self._fields | {
            "messages": [*self._messages],
            "tool_choice": tool_choice,
            "max_tokens": self.thought_tokens + answer_tokens,
            "seed": len(self._turns),
        }
        if not (response := self.http.post("/v1/messages", json=body)).is_success:
            progress(f"refused: {response.text}")
            self.refused += 1
            return []
        reply = response.json()
        prompt, answer = reply["prompt_token_ids"], reply["token_ids"]
        shared = max((text.shared_length(Tokens.of(prompt)) for text in self._known), default=0)
        self.reread.append(shared - reply["usage"]["cache_read_input_tokens"])
        self.length = len(prompt)
        self._turns.append((body, answer))
        self._known.append(Tokens.of(prompt + answer))
        self._messages.append({"role": "assistant", "content": reply["content"]})
        return reply["content"]


def through_a_working_day(arguments: argparse.Namespace, report: Report) -> bool:
    measures = (
        "Tokens in the last prompt",
        "Shared tokens that are prefilled again, in the worst turn",
        f"Milliseconds before the prefill, from {TIMED_FROM:,} tokens on: median and worst",
        "Requests refused",
        "Answers that differ from a cold run's",
    )
    rows, sound = [{"Measure": measure} for measure in measures], True
    for name, write in MODELS.items():
        progress(name)
        with tempfile.TemporaryDirectory(dir=arguments.work) as folder:
            model = write(Path(folder), vocab_size=VOCABULARY, max_position_embeddings=CONTEXT)
            shutil.copyfile(model_folder(TOKENIZER) / "tokenizer.json", model / "tokenizer.json")
            (model / "chat_template.jinja").write_text(TEMPLATE, "utf-8")
            flags = "--model", model, "--threads", arguments.threads
            log = Path(folder) / "log.txt"
            with (
                log.open("w") as file,
                start_server("leadout", "serve", *flags, log=file) as server,
            ):
                agent = Agent(server.http, passages(arguments.data, TOKENIZER, RESULT_TOKENS))
                agent.work(tasks=8, calls=5)
                times = _milliseconds_before_prefill(log.read_text())
                length, worst, differences = agent.length, max(agent.reread), agent.differences()
        spread = f"{statistics.median(times):.0f}, {max(times):.0f}"
        for row, value in zip(
            rows, (length, worst, spread, agent.refused, differences), strict=True
        ):
            row[name] = value
        sound &= not (agent.refused or differences)
    note = (
        f"8 tasks of 5 tool calls and an answer. Each turn thinks for {agent.thought_tokens} "
        f"tokens, and each result has {RESULT_TOKENS}. The server has its default flags."
    )
    report.table("An agent's conversation", rows, note)
    return sound


def _milliseconds_before_prefill(log: str) -> list[float]:
    """From a request's arrival until its cache is ready: reading the body, the template,
    tokenizing, the grammar, and finding and forking the prefix."""
    turns = re.findall(r"prompt=(\d+) .*before_prefill=([\d.]+)s", log)
    return [1000 * float(seconds) for tokens, seconds in turns if int(tokens) >= TIMED_FROM]

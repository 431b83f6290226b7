"""Runs `leadout serve` as a process, with the official clients connected to it."""

import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import anthropic
import httpx
import openai
import pytest

PATIENCE = 120  # seconds; only a failing test waits this long


@dataclass
class Served:
    url: str
    process: subprocess.Popen
    client: openai.OpenAI
    anthropic: anthropic.Anthropic
    http: httpx.Client
    log: list[str]  # the lines of its stderr so far
    reader: threading.Thread  # ends when the process does

    def logged(self, text):
        """The lines that hold `text`, once there is one."""
        deadline = time.monotonic() + PATIENCE
        while not (lines := [line for line in self.log if text in line]):
            assert time.monotonic() < deadline, f"{text!r} is not in {self.log[-5:]}"
            time.sleep(0.01)
        return lines

    def metric(self, name):
        """A sample's value, as in metric('leadout_answers_total{end="stop"}')."""
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    def wait_for(self, name, value):
        deadline = time.monotonic() + PATIENCE
        while (now := self.metric(name)) != value:
            assert time.monotonic() < deadline, f"{name} is {now}, not {value}"
            time.sleep(0.01)


def _read_lines(stream, lines):
    with suppress(ValueError):  # it is closed with the process
        for line in stream:
            lines.append(line)


@contextmanager
def serving(model, *flags, key=None):
    line = [sys.executable, "-m", "leadout", "serve", "--port", "0", "--threads", "1"]
    env = {name: value for name, value in os.environ.items() if name != "LEADOUT_API_KEY"}
    env |= {"NO_COLOR": "1"} | ({"LEADOUT_API_KEY": key} if key else {})
    line += map(str, ["--model", model, *flags])
    with subprocess.Popen(line, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            notes = []
            for note in process.stderr:
                notes.append(note)
                if note.startswith("serving "):
                    break
            else:
                pytest.fail("".join(notes))
            reader = threading.Thread(target=_read_lines, args=[process.stderr, notes], daemon=True)
            url, headers = notes[-1].split()[-1], {"Authorization": f"Bearer {key}"} if key else {}
            with (
                httpx.Client(
                    base_url=url, headers=headers, timeout=PATIENCE, trust_env=False
                ) as http,
                openai.OpenAI(
                    base_url=f"{url}/v1",
                    api_key=key or "none",
                    max_retries=0,
                    timeout=PATIENCE,
                    http_client=openai.DefaultHttpxClient(trust_env=False),
                ) as client,
                anthropic.Anthropic(
                    base_url=url,
                    api_key=key or "none",
                    max_retries=0,
                    timeout=PATIENCE,
                    http_client=anthropic.DefaultHttpxClient(trust_env=False),
                ) as messages_client,
            ):
                reader.start()
                yield Served(url, process, client, messages_client, http, notes, reader)
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()

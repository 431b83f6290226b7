"""Renders chat templates in a child process with limits on time and memory.

A template is code from a checkpoint. jinja2's sandbox keeps it away from Python's objects, but
not from `10 ** 10 ** 10`, and a thread cannot be interrupted. A process can be ended.
"""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError

CPU_SECONDS = 3
WALL_SECONDS = 60  # only for a child that is stuck without using the processor
MEMORY_BYTES = 2**30
MAX_REQUEST_CHARS = 2**25  # about eight million tokens


class TemplateSandbox:
    """Starts its child on first use and keeps it. Threads take turns."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: _Worker | None = None

    def render(self, template: str, variables: Mapping[str, Any], must_read: Sequence[str]) -> str:
        request = _request_line(template=template, variables=variables, must_read=must_read)
        with self._lock:
            if self._worker is None or not self._worker.usable():
                self._worker = _Worker()
            try:
                reply = self._worker.ask(request)
            except BaseException:  # after Ctrl-C too, or the next caller would get this reply
                self._worker.close()
                raise
        if "error" in reply:
            problem = "".join(char if char.isprintable() else " " for char in reply["error"])
            raise LeadoutError(f"the chat template {problem}")
        return reply["text"]


def _request_line(**request: object) -> bytes:
    try:
        line = json.dumps(request, ensure_ascii=False)
        if len(line) > MAX_REQUEST_CHARS:
            raise LeadoutError(
                f"the chat has {len(line):,} characters, over the limit of "
                f"{MAX_REQUEST_CHARS:,}; shorten it"
            )
        return line.encode() + b"\n"
    except UnicodeEncodeError:
        raise LeadoutError("the chat holds a lone surrogate; pass valid Unicode text") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise LeadoutError(
            f"messages, tools and template_kwargs must be plain JSON data: {error}"
        ) from None


class _Worker:
    def __init__(self) -> None:
        script = Path(__file__).with_name("template_worker.py")
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-S", str(script), str(CPU_SECONDS), str(MEMORY_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
                start_new_session=True,  # Ctrl-C is for the parent
            )
        except OSError as error:
            raise LeadoutError(f"cannot start Python for the chat template: {error}") from None
        self._parent = os.getpid()
        self.close = weakref.finalize(self, _end, self._process, self._parent)

    def usable(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def ask(self, request: bytes) -> dict[str, str]:
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin
        assert stdout
        with contextlib.suppress(BrokenPipeError):  # the exit status says why
            stdin.write(request)
            stdin.flush()
        poller = select.poll()
        poller.register(stdout, select.POLLIN)
        deadline = time.monotonic() + WALL_SECONDS
        while not poller.poll(200):
            if time.monotonic() > deadline or self._resident_bytes() > MEMORY_BYTES:
                self._process.kill()
        line = stdout.readline()
        if line.endswith(b"\n"):
            return dict(json.loads(line))
        status = self._process.wait()
        if status == -signal.SIGPROF:
            problem = f"ran for more than {CPU_SECONDS} seconds"
        else:
            problem = f"ran out of memory or crashed (exit status {status})"
        raise LeadoutError(f"the chat template {problem}; pass another chat_template")

    def _resident_bytes(self) -> int:
        import psutil

        try:
            return int(psutil.Process(self._process.pid).memory_info().rss)
        except psutil.Error:
            return 0


def _end(process: subprocess.Popen[bytes], parent: int) -> None:
    if parent == os.getpid():  # a fork must leave its parent's worker alone
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()

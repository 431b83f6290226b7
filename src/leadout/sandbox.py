"""Runs untrusted work, such as a chat template, in a child process with time and memory limits.

A thread cannot be interrupted, and a stack overflow in native code ends the whole process, so
only a process will do. This file is also the child's program. It imports nothing of leadout, so
that the child starts fast and stays small.
"""

import contextlib
import json
import os
import resource
import runpy
import select
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from typing import Any

CPU_SECONDS = 3  # for each request
WALL_SECONDS = 60  # only for a child that is stuck without using the processor
MEMORY_BYTES = 2**30


class SandboxError(Exception):
    """The child died. The message continues a sentence, as in "ran for more than 3 seconds"."""


class Sandbox:
    """Passes requests to `answer(request: bytes)` in a script, and returns its JSON replies.

    The child starts on first use and is kept. Threads take turns, and a fork starts its own child.
    """

    def __init__(self, script: Path) -> None:
        self._script = script
        # By process id, because a fork may inherit a lock that no thread will release.
        self._locks: dict[int, threading.Lock] = {}
        self._child: _Child | None = None

    def ask(self, request: bytes, time_factor: float = 1) -> Any:
        """`request` is one line, and `time_factor` scales its time limits. Raises OSError if
        Python cannot be started."""
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._child is None or not self._child.usable():
                self._child = _Child(self._script)
            try:
                return self._child.ask(request, time_factor)
            except BaseException:  # after Ctrl-C too, or the next caller would get this reply
                self._child.close()
                raise


class _Child:
    def __init__(self, script: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-S", __file__, str(script)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,  # Ctrl-C is for the parent
        )
        self._parent = os.getpid()
        self.close = weakref.finalize(self, _kill, self._process, self._parent)

    def usable(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def ask(self, request: bytes, time_factor: float) -> Any:
        cpu_seconds = CPU_SECONDS * time_factor
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin
        assert stdout
        with contextlib.suppress(BrokenPipeError):  # the exit status says why
            stdin.write(b"%f\n%b\n" % (cpu_seconds, request))
            stdin.flush()
        poller = select.poll()
        poller.register(stdout, select.POLLIN)
        deadline = time.monotonic() + WALL_SECONDS * time_factor
        while not poller.poll(200):
            if time.monotonic() > deadline or self._resident_bytes() > MEMORY_BYTES:
                self._process.kill()
        if (line := stdout.readline()).endswith(b"\n"):
            return json.loads(line)
        if (status := self._process.wait()) == -signal.SIGPROF:
            raise SandboxError(f"ran for more than {cpu_seconds:.2g} seconds")
        raise SandboxError(f"ran out of memory or crashed (exit status {status})")

    def _resident_bytes(self) -> int:
        import psutil

        try:
            return int(psutil.Process(self._process.pid).memory_info().rss)
        except psutil.Error:
            return 0


def _kill(process: subprocess.Popen[bytes], parent: int) -> None:
    if parent == os.getpid():  # a fork must leave its parent's child alone
        with contextlib.suppress(BrokenPipeError), process:
            process.kill()


def _serve(script: str) -> None:
    answer = runpy.run_path(script)["answer"]
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, MEMORY_BYTES)):
        with contextlib.suppress(ValueError, OSError):  # macOS refuses, so the parent watches too
            resource.setrlimit(limit, (most, most))
    # The signal's default action ends the process even inside one long call into native code.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for cpu_seconds in sys.stdin.buffer:  # a line of its own precedes each request
        signal.setitimer(signal.ITIMER_PROF, float(cpu_seconds))
        print(json.dumps(answer(sys.stdin.buffer.readline())), flush=True)


if __name__ == "__main__":
    _serve(sys.argv[1])

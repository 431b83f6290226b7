import io
import os
import pty
import select
import subprocess
import sys
from contextlib import ExitStack, closing
from dataclasses import dataclass

import pytest

from leadout.cli import main
from tests.tiny_models import write_llama


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    def refusal(self):
        """The one line that a refused command ends with."""
        assert self.status != 0
        assert self.out == ""
        *notes, line = self.err.splitlines()
        assert all(note.startswith(("model: ", "draft: ")) for note in notes)
        assert line.startswith("leadout: ")
        return line


@pytest.fixture(scope="session")
def tiny_target(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("draft"), noise=0.1)


@pytest.fixture
def tiny_flags(tiny_target):
    return ["--model", str(tiny_target), "--threads", "1"]


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def spawn():
    """Starts the command as a process, and ends it with the test."""
    children = []

    def start(*arguments, env=None, **streams):
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        line = [sys.executable, "-m", "leadout", *map(str, arguments)]
        children.append(subprocess.Popen(line, env=os.environ | (env or {}), **streams))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


class Terminal:
    """The command on a pseudo-terminal, as all of its streams."""

    def __init__(self, spawn, arguments, env):
        self._screen, terminal = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
        self.child = spawn(*arguments, env=env, **streams)
        os.close(terminal)
        self._unread = b""

    def type(self, text):
        os.write(self._screen, text.encode())

    def until(self, text):
        """What is shown up to the next `text`."""
        while text.encode() not in self._unread:
            assert select.select([self._screen], [], [], 120)[0], self._unread
            self._unread += os.read(self._screen, 4096)
        shown, _, self._unread = self._unread.partition(text.encode())
        return shown.decode()

    def enter(self, text):
        """Type at the next prompt, which begins by asking the terminal to mark pastes."""
        self.until("\x1b[?2004h")
        self.type(text + "\r")

    def close(self):
        os.close(self._screen)


@pytest.fixture
def terminal(spawn, tmp_path, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    env = {"TERM": "xterm", "COLUMNS": "200", "PROMPT_TOOLKIT_NO_CPR": "1"}
    env["LEADOUT_HISTORY"] = str(tmp_path / "history")
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(Terminal(spawn, arguments, env)))


@pytest.fixture
def stalling_draft(tmp_path):
    """Flags for a drafter that, at its nth call, says so on stderr and waits for a signal."""

    def flags(call):
        path = tmp_path / "stalling.py"
        path.write_text(f"""
import signal, socket, sys
from leadout import Draft

class Stalling:
    calls = 0

    def propose(self, queries):
        self.calls += 1
        if self.calls == {call}:
            reader, writer = socket.socketpair()
            writer.setblocking(False)
            signal.set_wakeup_fd(writer.fileno())
            print("stalled", file=sys.stderr, flush=True)
            reader.recv(1)
        return [Draft() for _ in queries]
""")
        return ["--draft", f"{path}:Stalling", "--draft-length", "1"]

    return flags

import os
import pty
import select
from contextlib import ExitStack, closing

import pytest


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

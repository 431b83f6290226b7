"""Fixtures that run the `leadout` command, in this process or in a new one."""

import io
import os
import subprocess
import sys
from dataclasses import dataclass

import pytest

from leadout.cli import main
from tests.support.tiny_models import write_llama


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

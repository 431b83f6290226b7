"""Check generated answers to HumanEval tasks in a limited subprocess with no network.

This contains the accidents of model-written code. It is no sandbox for hostile code, which can
still reach the files and Unix sockets that its user can.
"""

import math
import os
import re
import secrets
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from leadout.errors import LeadoutError

_MAX_FILE_BYTES = 2**20
_NOBODY = 65534
# With a process namespace of its own, nothing that the program starts can outlive it.
_NAMESPACES = ("--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child")

# Runs in the child. An exit status of 0 proves nothing, so the token is written only after the
# program's last line. `__name__` is not "__main__", which skips an answer's own demonstration.
_HARNESS = """
import os, resource, sys
token, _, program = sys.stdin.buffer.read().partition(b"\\n")
for name, limit in zip(("CPU", "AS", "FSIZE", "NPROC", "CORE"), map(int, sys.argv[1:])):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
report = os.dup(1)
for stream in (1, 2):
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
os.environ.clear()
os.write(report, b"started ")
exec(compile(program, "answer.py", "exec"), {"__name__": "answer"})
os.write(report, token)
os._exit(0)
"""

_FENCED = re.compile(r"^([ \t]*)```[^\n`]*\n(.*?)(?:^[ \t]*```|\Z)", re.MULTILINE | re.DOTALL)


def passes(program: str, *, seconds: float = 5, megabytes: int = 512) -> bool:
    """Whether `program` runs to its end within the limits. Raises if it cannot be isolated."""
    unshare = shutil.which("unshare")
    if unshare is None:
        raise _cannot_isolate("util-linux's unshare is not installed")
    token = secrets.token_hex(16).encode()
    limits = (math.ceil(seconds), megabytes * 2**20, _MAX_FILE_BYTES, 1, 0)
    command = [unshare, *_NAMESPACES, _interpreter(), "-I", "-c", _HARNESS, *map(str, limits)]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        tempfile.TemporaryFile() as report,
    ):
        try:
            subprocess.run(
                command,
                input=token + b"\n" + program.encode(errors="replace"),
                stdout=report,
                stderr=report,
                cwd=scratch,
                env={},
                timeout=seconds,
                start_new_session=True,
                **_give_up_root(scratch),
            )
        except subprocess.TimeoutExpired:
            return False
        except OSError as error:
            raise _cannot_isolate(str(error)) from None
        report.seek(0)
        output = report.read()
    if b"started " not in output:
        raise _cannot_isolate(" ".join(output.decode(errors="replace").split())[-200:])
    return output.endswith(token)


def program_for(task: Mapping[str, Any], answer: str) -> str:
    """The task's tests applied to `answer`: a chat reply, or a continuation of the prompt."""
    definition = re.compile(rf"^def {re.escape(task['entry_point'])}\s*\(", re.MULTILINE)
    code = answer if _is_body(answer) else _code_in_reply(answer, definition)
    if _is_body(code):
        # A continuation runs on past the function, which ends at the first unindented line.
        code = re.split(r"\n(?=[^\s#])", code, maxsplit=1)[0]
    # The prompt stays before a whole function too: it holds the imports and helpers.
    return f"{task['prompt']}{code}\n\n{task['test']}\n\ncheck({task['entry_point']})\n"


def _is_body(code: str) -> bool:
    return re.match(r"(\s*\n)?( {2,}|\t)\s*[^\s`]", code) is not None


def _code_in_reply(reply: str, definition: re.Pattern[str]) -> str:
    """The first fenced block that defines the function, else the first block, else the reply."""
    blocks = [re.sub(rf"(?m)^{indent}", "", block) for indent, block in _FENCED.findall(reply)]
    candidates = [*blocks, reply.split("```")[0].strip()]
    return next((code for code in candidates if definition.search(code)), candidates[0])


def _interpreter() -> str:
    """This Python, or the system's if the child gives up root and this one is in root's home."""
    python = Path(sys.executable).resolve()
    if os.geteuid() != 0 or all(part.stat().st_mode & stat.S_IXOTH for part in python.parents):
        return str(python)
    return shutil.which("python3", path=os.defpath) or str(python)


def _give_up_root(scratch: str) -> dict[str, Any]:
    """Arguments for the subprocess. Root is exempt from the limit on processes."""
    if os.geteuid() != 0:
        return {}
    os.chown(scratch, _NOBODY, _NOBODY)
    return {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}


def _cannot_isolate(cause: str) -> LeadoutError:
    return LeadoutError(
        f"generated code was not run because it cannot be isolated ({cause}): "
        "run as an ordinary user on Linux, with user namespaces allowed"
    )

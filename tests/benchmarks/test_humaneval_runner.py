import socket
import subprocess
import sys

import pytest

from benchmarks.humaneval_runner import passes, program_for
from leadout.errors import LeadoutError

TASK = {
    "prompt": 'import math\n\n\ndef root(x):\n    """The square root of x."""\n',
    "test": "def check(candidate):\n    assert candidate(9) == 3\n",
    "entry_point": "root",
}
BODY = "    return math.sqrt(x)\n"
FUNCTION = "def root(x):\n" + BODY


@pytest.fixture(scope="module")
def namespaces():
    try:
        assert passes("import json, typing")
    except LeadoutError as error:
        pytest.skip(str(error))


isolated = pytest.mark.usefixtures("namespaces")


@pytest.mark.parametrize(
    "answer",
    [
        BODY,
        " \n" + BODY + "\n\nprint(root(",
        BODY + "```\nThat is all.",
        FUNCTION,
        f"Here it is:\n```python\n{FUNCTION}```\nUse it so:\n```python\nroot(\n```",
        f"First:\n```sh\npip list\n```\nThen:\n```py\n{FUNCTION}```",
        f" Here it is:\n```python\n{FUNCTION}",
        f"```\n{BODY}```",
        f"1. Write:\n   ```python\n   def root(x):\n   {BODY}   ```",
        f"```python\n{FUNCTION}\nif __name__ == '__main__':\n    1 / 0\n```",
    ],
)
def test_the_code_is_found_in_any_form_of_answer(answer):
    scope = {"__name__": "answer"}
    exec(program_for(TASK, answer), scope)
    assert scope["root"](16) == 4


@isolated
def test_only_a_right_answer_passes():
    assert passes(program_for(TASK, BODY))
    for wrong in ("    return x\n", "", "I cannot do that."):
        assert not passes(program_for(TASK, wrong))


@isolated
@pytest.mark.parametrize("leave", ["exit(0)", "raise SystemExit", "import os; os._exit(0)"])
def test_leaving_early_is_not_a_pass(leave):
    assert not passes(program_for(TASK, f"    {leave}\n"))


@isolated
@pytest.mark.parametrize("program", ["while True: pass", "import time; time.sleep(60)"])
def test_a_program_that_does_not_end_fails(program):
    assert not passes(program, seconds=0.5)


@isolated
def test_memory_files_and_processes_are_limited():
    assert passes("bytes(300 * 2**20)")
    assert not passes("bytes(300 * 2**20)", megabytes=200)
    assert passes("open('file', 'wb').write(bytes(1000))")
    assert not passes("open('file', 'wb').write(bytes(2**22))")
    assert not passes("import os\nif os.fork() == 0: os._exit(0)")


@isolated
def test_the_program_starts_with_nothing_and_may_print_freely():
    assert passes("import os\nassert not os.environ and not os.listdir()\nprint('x' * 2**22)")


@isolated
def test_a_loopback_server_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"socket.create_connection({server.getsockname()}, 2)"
        subprocess.run([sys.executable, "-c", f"import socket; {connect}"], check=True)
        assert passes(f"import socket\ntry: {connect}\nexcept OSError: pass\nelse: assert False")


@pytest.mark.parametrize("installed", [False, True])
def test_nothing_runs_without_isolation(tmp_path, monkeypatch, installed):
    if installed:
        (tmp_path / "unshare").write_text("#!/bin/sh\necho 'not permitted' >&2\nexit 1\n")
        (tmp_path / "unshare").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LeadoutError, match="cannot be isolated"):
        passes("pass")

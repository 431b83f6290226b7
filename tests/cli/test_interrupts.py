import os
import sys

import pytest


@pytest.mark.parametrize("module", ["cyclopts", "numpy"])
def test_ctrl_c_during_an_import_gives_one_line(spawn, tmp_path, module):
    # Compiled modules do this: whatever goes wrong in their start-up becomes an ImportError.
    (tmp_path / f"{module}.py").write_text("""
import signal
try:
    signal.raise_signal(signal.SIGINT)
except KeyboardInterrupt:
    raise ImportError("initialization failed")
""")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    child = spawn("run", "Hello", env={"PYTHONPATH": path})
    assert child.communicate() == (b"", b"leadout: interrupted\n")
    assert child.returncode == 130

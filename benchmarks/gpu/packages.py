"""Makes do with the Python packages that the machine has. This file imports none of them."""

import hashlib
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Sequence
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))


def make_importable(work: Path) -> None:
    """If leadout is not installed, build this checkout into `work`, for the jobs to import."""
    if find_spec("leadout"):
        return
    paths = sorted(path for top in ("csrc", "src") for path in (ROOT / top).rglob("*"))
    sources = (path.read_bytes() for path in paths if path.is_file() and path.suffix != ".pyc")
    if not (site := work / f"site-{hashlib.sha256(b''.join(sources)).hexdigest()[:12]}").exists():
        if absent := _absent([*PYPROJECT["build-system"]["requires"], "pip"]):
            raise SystemExit(f"leadout is not installed, and cannot be built. {absent}")
        print(f"Building leadout in {site}", flush=True)
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
        command += ["--no-build-isolation", "--target", site, ROOT]
        command += ["--config-settings=cmake.define.LEADOUT_THIS_CPU=ON"]
        if subprocess.run(command, check=False).returncode:
            raise SystemExit("leadout did not build; it needs CMake and a C++20 compiler")
    search = [str(site), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(search)


def absent_packages() -> str:
    """Those of leadout, of its cuda extra and of the random weights, as advice. A job does not
    import them all, so this is only to explain a failure."""
    project = PYPROJECT["project"]
    needed = *project["dependencies"], *project["optional-dependencies"]["cuda"]
    return _absent([*needed, "ml_dtypes", "safetensors"])


def _absent(requirements: Sequence[str]) -> str:
    def name_of(requirement: str) -> str:
        return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()

    present = {name_of(package.name or "") for package in distributions()}
    absent = [f"'{each.split(';')[0]}'" for each in requirements if name_of(each) not in present]
    if not absent:
        return ""
    return (
        f"{sys.executable} lacks {' '.join(absent)}. Bring their wheels, run "
        "`pip install --no-index --no-deps --target DIR *.whl`, and set PYTHONPATH=DIR."
    )

"""A pytest plugin for the checks against other programs, which `scripts/test-full` runs.

Such a test carries the marker `oracle`, which the ordinary run deselects.
"""

import os
from pathlib import Path

import pytest

CHECKOUT_PARTS = ("convert_hf_to_gguf.py", "models", "build/bin")
NOT_APPLICABLE = "not applicable"  # in a skip's reason, says that nothing is missing


def pytest_addoption(parser):
    parser.addoption(
        "--require-oracles",
        action="store_true",
        help="fail a test marked `oracle` that would be skipped",
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    required = item.config.getoption("--require-oracles") and item.get_closest_marker("oracle")
    if required and report.skipped and not hasattr(report, "wasxfail"):
        if NOT_APPLICABLE in report.longrepr[-1]:
            return report
        report.outcome = "failed"
        report.longrepr = f"An oracle is missing. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session")
def llama_cpp_dir():
    """A checkout of llama.cpp, built in its `build` folder."""
    if not (named := os.environ.get("LLAMA_CPP_DIR")):
        pytest.skip("set LLAMA_CPP_DIR to a built checkout of llama.cpp")
    if missing := [part for part in CHECKOUT_PARTS if not Path(named, part).exists()]:
        pytest.fail(f"LLAMA_CPP_DIR is {named}, which lacks {', '.join(missing)}", pytrace=False)
    return Path(named)


@pytest.fixture(scope="session")
def llama_cpp_tools(llama_cpp_dir, tmp_path_factory):
    from tests.support.llama_cpp_tools import LlamaCpp

    return LlamaCpp(llama_cpp_dir, tmp_path_factory.mktemp("llama-cpp"))

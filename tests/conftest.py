import os
import signal

import pytest

from leadout.kernels import cuda
from leadout.kernels.cuda import emulator
from tests.support.commands import command, spawn, tiny_draft, tiny_flags, tiny_target  # noqa: F401
from tests.support.rig import Rig
from tests.support.tiny_models import write_gpt2, write_llama, write_t5

# A shell starts a background job with Ctrl-C ignored. Our child processes would inherit that, and
# the tests that interrupt one would wait forever.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The default device would be a real GPU, if there is one. scripts/test-gpu is for that.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def tiny_pairs(tmp_path_factory):
    """By architecture, the folders of a tiny model and of a draft that mostly agrees with it."""
    root = tmp_path_factory.mktemp("pairs")
    writers = {"llama": write_llama, "gpt2": write_gpt2, "t5": write_t5}
    return {
        name: (write(root / name), write(root / f"{name}-draft", noise=0.1))
        for name, write in writers.items()
    }


@pytest.fixture
def tiny_llama(tiny_pairs):
    return tiny_pairs["llama"][0]


@pytest.fixture
def rig(tiny_pairs):
    return Rig(*tiny_pairs["llama"])


@pytest.fixture
def emulated_gpu(monkeypatch):
    """Makes the emulator the machine's GPU, and gives its `Card`, which a test may change."""
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("LEADOUT_CUDA", "emulate")
    card = emulator.install()
    limits = {name: getattr(card, name) for name in emulator.SETTINGS}
    yield card
    if any(getattr(card, name) != value for name, value in limits.items()):
        cuda.open_driver.cache_clear()
    for name, value in limits.items():
        setattr(card, name, value)


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """An empty cache, and no network. Gives the folder in that cache for a repository."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))

    def snapshot(repo):
        home = tmp_path / "hub" / f"models--{repo.replace('/', '--')}"
        (home / "refs").mkdir(parents=True)
        (home / "refs/main").write_text("0" * 40)
        (folder := home / "snapshots" / ("0" * 40)).mkdir(parents=True)
        return folder

    return snapshot

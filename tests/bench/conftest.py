import pytest

from leadout.api.loading import load_target
from leadout.settings import LoadSettings
from tests.tiny_models import write_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A target, and the drafts of a sibling that often agrees with it."""
    folder = tmp_path_factory.mktemp("bench")
    target, loader = load_target(write_llama(folder / "target"), LoadSettings(threads=1))
    return target, loader.load(write_llama(folder / "draft", noise=0.1))

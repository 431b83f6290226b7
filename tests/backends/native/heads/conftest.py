import pytest

from tests.support.tiny_heads import write_every_head
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return write_qwen3_5(tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="session")
def gemma(tmp_path_factory):
    return write_gemma4(tmp_path_factory.mktemp("gemma"))


@pytest.fixture(scope="session")
def headed(deep, qwen, gemma, tmp_path_factory):
    return write_every_head(tmp_path_factory.mktemp("heads"), deep, qwen, gemma)

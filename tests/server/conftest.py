from contextlib import ExitStack

import pytest

from tests.support.dictated import Dictated
from tests.support.serving import serving
from tests.support.tiny_models import write_llama
from tests.support.tool_families import QWEN


@pytest.fixture(scope="session")
def long_llama(tmp_path_factory):
    """The tiny Llama, with so long a context that an answer can outlast any test."""
    return write_llama(tmp_path_factory.mktemp("long"), max_position_embeddings=2**18)


@pytest.fixture
def launch(long_llama):
    """Starts `leadout serve` with these flags, and ends it with the test."""
    with ExitStack() as stack:
        yield lambda *flags, model=None, key=None: stack.enter_context(
            serving(model or long_llama, *flags, key=key)
        )


@pytest.fixture(scope="module")
def dictated(tmp_path_factory):
    """A model that thinks and calls tools as Qwen does."""
    model = Dictated(QWEN.write_model(tmp_path_factory.mktemp("qwen")), QWEN.template)
    with model.http:
        yield model


@pytest.fixture(scope="session")
def served(long_llama, tiny_pairs):
    with serving(long_llama, "--draft", tiny_pairs["llama"][1], "--name", "tiny") as server:
        yield server

import pytest

from leadout.text import Tokenizer
from tests.support.tiny_tokenizer import write_tokenizer


@pytest.fixture
def folder(tmp_path):
    write_tokenizer(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("tiny")
    write_tokenizer(path)
    return Tokenizer.from_folder(path)

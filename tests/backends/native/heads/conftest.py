import pytest

from tests.support.tiny_heads import BLOCK_LAYOUTS, write_assistant, write_block_head, write_head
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
    """By the kind of head, a target and the draft to load for it."""
    root = tmp_path_factory.mktemp("heads")
    write_head(root / "eagle3")
    write_block_head(root / "dflash")
    write_block_head(root / "dspark", "DeepSpec")
    # With few candidates, a random head would hardly ever draft an accepted token.
    wide = BLOCK_LAYOUTS["DFlash2"]["dflash_config"] | {"selector_top_k": 250}
    write_block_head(root / "dflash2", "DFlash2", dflash_config=wide)
    return {
        "MTP": (qwen, "auto"),
        "assistant": (gemma, write_assistant(root / "assistant", gemma)),
        "EAGLE-3": (deep, root / "eagle3"),
        "DFlash": (deep, root / "dflash"),
        "DFlash2": (deep, root / "dflash2"),
        "DSpark": (deep, root / "dspark"),
    }

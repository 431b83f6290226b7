"""A wrong head gives the right text slowly, so its logits are compared with a reference."""

import pytest

from tests.support import head_references
from tests.support.gguf_recent_files import write_recent_gguf
from tests.support.tiny_heads import LAYER, SLIDING, write_assistant, write_block_head, write_head
from tests.support.tiny_recent_models import RECENT, wrap_as_multimodal
from tests.support.watched_heads import Watch, assert_follows, assert_same_drafts

IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_an_mtp_head_gives_transformers_logits_from_safetensors_and_gguf(tmp_path, name):
    folder = RECENT[name](tmp_path)
    reference, file = (
        head_references.mtp(folder),
        write_recent_gguf(folder, tmp_path / "model.gguf"),
    )
    wrap_as_multimodal(folder)
    watch = Watch(folder)
    assert watch.loaded.description == "its own MTP head (F32) and lookup"
    assert_follows(reference, watch)
    assert_same_drafts(Watch(folder), Watch(file))


@pytest.mark.parametrize(("name", "clustered"), [("gemma4", True), ("gemma4_moe", False)])
def test_an_assistant_gives_transformers_logits(tmp_path, name, clustered):
    folder = RECENT[name](tmp_path / "model")
    head = write_assistant(tmp_path / "head", folder, clustered)
    assert_follows(head_references.assistant(folder, head), Watch(folder, head))


@pytest.mark.parametrize(
    ("layout", "changes", "design"),
    [
        ("z-lab", {}, (1,)),
        ("z-lab", SLIDING, (1, 24)),
        ("z-lab", SLIDING | {"is_causal": False}, (1, 24, False)),
        ("DeepSpec", {}, (0,)),
        ("SpecForge", {}, (0,)),
        ("speculators", {}, (1,)),
    ],
)
def test_a_block_head_gives_the_logits_of_its_design(deep, tmp_path, layout, changes, design):
    tensors = write_block_head(tmp_path, layout, **changes)
    reference = head_references.block(deep, tensors, *design)
    assert_follows(reference, Watch(deep, tmp_path), depth=5 - design[0])


def test_dflash2_gives_the_scores_of_its_selector(deep, tmp_path):
    tensors = write_block_head(tmp_path, "DFlash2", **SLIDING, is_causal=False)
    reference = head_references.block(deep, tensors, 1, 24, False)
    # The tolerance is a share of the spread, which is small among the best candidates alone.
    assert_follows(reference, Watch(deep, tmp_path), depth=4, tolerance=0.02)


_WINDOW = {"sliding_window": 24}
_QWEN = _WINDOW | {"model_type": "qwen3", "head_dim": 16, "layer_types": ["sliding_attention"]}


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize(
    ("config", "reads", "options"),
    [
        # SpecForge trains without the window, and always feeds the bare state back.
        ({"layer": _WINDOW, "fc_norm": True, "norm_output": True}, [2, 4, 5], {"each"}),
        ({"eagle_config": {IDS: [0, 2, 6]}, "norm_output": False}, [1, 3, 7], {"bare"}),
        ({"speculators": True, IDS: [6, 0, 3], "norm_output": False}, [6, 0, 3], {"residual"}),
        (
            {"speculators": True, "layer": _QWEN, "norm_before_fc": True, "norm_output": True},
            [2, 4, 5],
            {"residual", "all", "feedback", "slides"},
        ),
    ],
)
def test_eagle3_gives_the_logits_of_its_trainer(deep, tmp_path, backend, config, reads, options):
    tensors, layer = write_head(tmp_path, **config), LAYER | config.get("layer", {})
    reference = head_references.eagle3(deep, tensors, layer, reads, options)
    assert_follows(reference, Watch(deep, tmp_path, backend=backend))

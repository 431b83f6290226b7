"""A head that the user named, and that does not fit, is an error that names the mismatch."""

import numpy as np
import pytest

import leadout
from leadout import LeadoutError
from tests.support.tiny_heads import move_mtp_head, write_assistant, write_block_head, write_head
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 96}, "width is 96, and the model's is 64"),
        ({"num_target_layers": 36}, "number of layers is 36, and the model's is 8"),
        ({"vocab_size": 151936}, "vocabulary size is 151936, and the model's is 300"),
        ({"target_layer_ids": [0, 3, 8]}, "a list of the target's layers"),
        ({"mask_token_id": 300}, "mask_token_id"),
        ({"markov_head_type": "gated"}, "markov_head_type = 'gated'"),
        ({"projector_type": "domino"}, "projector_type = 'domino'"),
        ({"conv_kernel_size": 2, "conv_group_size": 7}, "a divisor of 64"),
        ({"more": {"selector.weight": np.ones(4, np.float32)}}, "'selector.weight'"),
    ],
)
def test_a_block_head(deep, tmp_path, changes, cause):
    write_block_head(tmp_path, "DeepSpec", **changes)
    with pytest.raises(LeadoutError, match=cause):
        leadout.load(deep, tmp_path, threads=1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["PEagleDraftModel"]}, "P-EAGLE"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "rope_type = 'dynamic'"),
        ({"kv_lora_rank": 16}, "kv_lora_rank = 16"),
    ],
)
def test_an_eagle3_head_with_a_feature_that_is_missing(deep, tmp_path, changes, cause):
    write_head(tmp_path, **changes)
    with pytest.raises(LeadoutError, match=cause):
        leadout.load(deep, tmp_path, threads=1)


def test_an_assistant(deep, gemma, tmp_path):
    head = write_assistant(tmp_path / "head", gemma)
    causes = {
        deep: "not a Gemma 4",
        write_gemma4(tmp_path / "wide", hidden_size=96): "width is 64, and the model's is 96",
        write_gemma4(tmp_path / "heads", head_dim=64): "head size is 32, and the model's is 64",
    }
    for target, cause in causes.items():
        with pytest.raises(LeadoutError, match=cause):
            leadout.load(target, head, threads=1)


def test_an_mtp_head(deep, qwen, tmp_path):
    head = move_mtp_head(write_qwen3_5(tmp_path, hidden_size=96))
    for target, cause in (deep, "not a Qwen3.5"), (qwen, "width is 96, and the model's is 64"):
        with pytest.raises(LeadoutError, match=cause):
            leadout.load(target, head, threads=1)
    with pytest.raises(LeadoutError, match="pass it as the draft"):
        leadout.load(head)


def test_only_eagle3_runs_on_torch(headed):
    with pytest.raises(LeadoutError, match="needs the native backend"):
        leadout.load(*headed["DFlash"], backend="torch")

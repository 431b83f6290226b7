"""However a folder stores its experts, each is a tensor of its own."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from leadout.checkpoints import open_checkpoint
from tests.support.gguf_comparison import all_values
from tests.support.tiny_recent_models import RECENT, write_gpt_oss, write_gpt_oss_mxfp4

EXPERT = "model.layers.1.mlp.experts.4"


def stored(folder):
    return {name: values.copy() for name, values in load_file(folder / "model.safetensors").items()}


@pytest.mark.parametrize(
    ("name", "gate_up", "down"),
    [
        (
            "granitemoe",
            "block_sparse_moe.input_linear.weight",
            "block_sparse_moe.output_linear.weight",
        ),
        ("qwen3_5_moe", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
        ("gemma4_moe", "experts.gate_up_proj", "experts.down_proj"),
    ],
)
def test_a_stack_holds_gate_and_then_up(tmp_path, name, gate_up, down):
    tensors = stored(RECENT[name](tmp_path))
    checkpoint = open_checkpoint(tmp_path)
    values = all_values(checkpoint)
    gate, up = np.split(tensors[f"model.layers.1.{gate_up}"][4], 2)
    for part, expected in (
        ("gate", gate),
        ("up", up),
        ("down", tensors[f"model.layers.1.{down}"][4]),
    ):
        np.testing.assert_array_equal(values[f"{EXPERT}.{part}_proj.weight"], expected)
    assert checkpoint.stored_bytes == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("dtype", ["F32", "BF16"])
def test_gpt_oss_alternates_gate_and_up_in_columns(tmp_path, dtype):
    tensors = stored(write_gpt_oss(tmp_path, dtype=dtype))
    values, stack = all_values(open_checkpoint(tmp_path)), "model.layers.1.mlp.experts"
    for kind, suffix in (("weight", ""), ("bias", "_bias")):
        both, down = (tensors[f"{stack}.{p}_proj{suffix}"][4].T for p in ("gate_up", "down"))
        for part, expected in (("gate", both[::2]), ("up", both[1::2]), ("down", down)):
            np.testing.assert_array_equal(values[f"{EXPERT}.{part}_proj.{kind}"], expected)


def test_mxfp4_experts_have_the_values_that_transformers_gives(tmp_path):
    torch = pytest.importorskip("torch")
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors = stored(write_gpt_oss_mxfp4(tmp_path))
    checkpoint = open_checkpoint(tmp_path)
    values = all_values(checkpoint)
    for stack, parts in (("gate_up", ["gate", "up"]), ("down", ["down"])):
        name = f"model.layers.1.mlp.experts.{stack}_proj"
        packed = (torch.from_numpy(tensors[f"{name}_{kind}"]) for kind in ("blocks", "scales"))
        expected = convert_moe_packed_tensors(*packed, dtype=torch.float32)[4].T.numpy()
        for index, part in enumerate(parts):
            ours = values[f"{EXPERT}.{part}_proj.weight"]
            np.testing.assert_array_equal(ours, expected[index :: len(parts)])
    assert checkpoint.stored_bytes == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("down_proj_scales", None, ["without", "down_proj_scales"]),
        ("down_proj_scales", lambda scales: scales[:5], ["down_proj_blocks", "shape"]),
        ("down_proj_scales", lambda scales: scales.astype("f4"), ["down_proj_scales"]),
        ("gate_up_proj_bias", lambda bias: bias[:, :7].copy(), ["gate_up_proj_bias", "[6, 7]"]),
        ("gate_up_proj_bias", lambda bias: np.empty((10**9, 0), "f4"), ["gate_up_proj_bias"]),
    ],
)
def test_a_malformed_stack_is_refused_by_name(tmp_path, refused, name, change, words):
    tensors, name = stored(write_gpt_oss_mxfp4(tmp_path)), f"model.layers.0.mlp.experts.{name}"
    values = tensors.pop(name)
    save_file(tensors | ({name: change(values)} if change else {}), tmp_path / "model.safetensors")
    refused(tmp_path, *words)


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("name", ["granitemoe", "qwen3_moe", "gemma4", "gemma4_moe"])
def test_a_model_saved_by_transformers_reads_as_it_was_published(tmp_path, name, original_format):
    transformers = pytest.importorskip("transformers")
    published = open_checkpoint(RECENT[name](tmp_path / "published"))
    module = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "published")
    module.save_pretrained(tmp_path / "saved", save_original_format=original_format)
    saved = open_checkpoint(tmp_path / "saved")
    np.testing.assert_equal(all_values(saved), all_values(published))
    keys = published.config.keys() - {"rope_theta"}
    assert {key: saved.text_config[key] for key in keys} == {k: published.config[k] for k in keys}
    assert not saved.text_config.get("per_layer_config")


def test_only_gpt_oss_may_be_quantized(tmp_path, refused):
    file = write_gpt_oss_mxfp4(tmp_path) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"model_type": "llama"}))
    refused(tmp_path, "quantization_config", "mxfp4")

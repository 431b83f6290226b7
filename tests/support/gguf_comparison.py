"""Asserts that a GGUF file presents the model that it was converted from."""

import gguf
import numpy as np
import pytest

from leadout.checkpoints import open_checkpoint
from tests.support.gguf_recent_files import tiled

# Keys that say nothing about a text model's arithmetic, or that GGUF has no place for.
UNRECORDED = {"architectures", "pad_token_id", "quantization_config", "mrope_section"}
UNRECORDED |= {"mrope_interleaved", "decoder_sparse_step", "mlp_only_layers", "swiglu_limit"}


def all_values(checkpoint):
    values = {}
    for name, entry in checkpoint._entries().items():
        stored = checkpoint.tensor(name, entry.shape)
        kind = gguf.GGMLQuantizationType[stored.type]
        values[name] = gguf.quants.dequantize(stored.data, kind).reshape(stored.shape)
    return values


def flattened(config):
    """With the rotary settings at the top, wherever the config has them."""
    flat = {}
    for key, value in config.items():
        if key in ("rope_parameters", "rope_scaling"):
            flat |= value
        else:
            flat[key] = value
    return {key: value for key, value in flat.items() if key not in UNRECORDED}


def assert_same_model(file, folder):
    ours, published = open_checkpoint(file), open_checkpoint(folder)
    config, expected = flattened(ours.text_config), flattened(published.text_config)
    assert {key: config.get(key) for key in expected} == {
        key: pytest.approx(value) if isinstance(value, float) else value
        for key, value in expected.items()
    }
    tensors, wanted = all_values(ours), all_values(published)
    assert tensors.keys() == wanted.keys()
    for name, values in wanted.items():
        if config.get("linear_value_heads_tiled"):
            values = tiled(name, values, config)
        is_rounded = "norm" in name or name.endswith("A_log")  # by adding one, or by exp
        np.testing.assert_allclose(tensors[name], values, 0, 1e-6 * is_rounded, err_msg=name)

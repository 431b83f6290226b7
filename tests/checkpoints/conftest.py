import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from leadout.checkpoints import open_checkpoint
from leadout.errors import LeadoutError

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 2**-16,
    "rope_theta": 500.0,
    "rope_scaling": None,
    "max_position_embeddings": 128,
    "vocab_size": 259,
    "tie_word_embeddings": True,
    "attention_bias": True,
    "mlp_bias": False,
    "bos_token_id": 257,
    "eos_token_id": 257,
}


@pytest.fixture
def weights():
    shapes = {"model.embed_tokens.weight": (259, 32), "model.norm.weight": (32,)}
    layer = {
        "input_layernorm.weight": (32,),
        "post_attention_layernorm.weight": (32,),
        "mlp.gate_proj.weight": (64, 32),
        "mlp.up_proj.weight": (64, 32),
        "mlp.down_proj.weight": (32, 64),
    }
    for name, rows in (("q", 32), ("k", 16), ("v", 16), ("o", 32)):
        layer[f"self_attn.{name}_proj.weight"] = (rows, 32)
        layer[f"self_attn.{name}_proj.bias"] = (rows,)
    shapes |= {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


@pytest.fixture
def folder(tmp_path, weights):
    folder = tmp_path / "tiny"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(weights, folder / "model.safetensors")
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def sharded(folder, weights):
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"part{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(weight_map.values()):
        save_file({k: v for k, v in weights.items() if weight_map[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


@pytest.fixture
def refused():
    """Assert that opening a checkpoint fails with one line that holds all the given words."""

    def check(name, *words):
        with pytest.raises(LeadoutError) as caught:
            open_checkpoint(name, download=False)
        assert str(caught.value).isprintable()
        for word in words:
            assert word in str(caught.value)

    return check

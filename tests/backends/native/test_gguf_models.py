"""GGUF files run like the safetensors that they came from, and like llama.cpp runs them."""

import ctypes

import gguf
import numpy as np
import pytest

import leadout
from leadout.backends.native.weights import Weights
from leadout.checkpoints import open_checkpoint
from leadout.errors import LeadoutError
from leadout.kernels import open_cpu
from tests.support.gguf_files import write_gguf
from tests.support.gguf_recent_files import write_recent_gguf
from tests.support.one_step import run
from tests.support.passes import TOKENS, assert_same_bits, load, logits
from tests.support.tiny_models import (
    write_gemma3,
    write_llama,
    write_mistral,
    write_qwen2,
    write_qwen3,
)
from tests.support.tiny_recent_models import RECENT

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 64,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
STRETCHED = {"rope_type": "linear", "factor": 8.0}
FAMILIES = {
    "mistral": (write_mistral, {"sliding_window": None}),
    "qwen2": (write_qwen2, {"tie_word_embeddings": True}),
    "qwen3-yarn": (write_qwen3, {"rope_scaling": YARN}),
    "gemma3": (
        write_gemma3,
        {"num_hidden_layers": 7, "sliding_window_pattern": 6, "rope_scaling": STRETCHED},
    ),
    "gemma3-capped": (
        write_gemma3,
        {"final_logit_softcapping": 5.0, "rope_local_base_freq": 300.0},
    ),
}


def converted(folder, kind):
    file = folder.with_suffix(".gguf")
    write_gguf(folder, file, kind)
    return file


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_gguf_equals_its_safetensors(kind, tied, tmp_path):
    folder = write_llama(tmp_path / "model", dtype=kind, tie_word_embeddings=tied)
    assert_same_bits(logits(load(converted(folder, kind)), TOKENS), logits(load(folder), TOKENS))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_familys_gguf_equals_its_safetensors(family, tmp_path):
    write, config = FAMILIES[family]
    folder = write(tmp_path / "model", dtype="BF16", **config)
    assert_same_bits(logits(load(converted(folder, "BF16")), TOKENS), logits(load(folder), TOKENS))


@pytest.mark.parametrize("name", [name for name in RECENT if "mxfp4" not in name])
def test_each_recent_architectures_gguf_equals_its_safetensors(name, tmp_path):
    folder = RECENT[name](tmp_path / "model")
    file = write_recent_gguf(folder, tmp_path / "model.gguf")
    ours, expected = (logits(load(path, cache="f32"), TOKENS[:80]) for path in (file, folder))
    # GGUF holds settings as 32-bit floats, and sums Qwen3.5's value heads in another order.
    np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("key", "gain"), [("attn_factor", 1 + 0.1 * np.log(16)), ("yarn_attn_factor", 1)]
)
def test_yarns_attention_factor_carries_over(key, gain, tmp_path):
    write = RECENT["gpt_oss"]
    file = write_recent_gguf(
        write(tmp_path / "plain"),
        tmp_path / "model.gguf",
        lambda keys, _: keys.update({f"rope.scaling.{key}": 0.75}),
    )
    yarn = open_checkpoint(tmp_path / "plain").config["rope_scaling"]
    folder = write(tmp_path / "scaled", rope_scaling=yarn | {"attention_factor": 0.75 * gain})
    ours, expected, plain = (
        logits(load(path, cache="f32"), TOKENS[:40]) for path in (file, folder, tmp_path / "plain")
    )
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    assert abs(ours - plain).max() > 0.1


@pytest.mark.parametrize("rope", [LLAMA3_ROPE, {"type": "linear", "factor": 4}])
def test_rope_scaling_carries_over(rope, tmp_path):
    folder = write_llama(tmp_path / "model", rope_scaling=rope)
    ours, expected = (
        logits(load(name, cache="f32"), TOKENS) for name in (converted(folder, "F32"), folder)
    )
    np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_quantized_files_serve_as_target_and_draft(tmp_path):
    target = converted(write_llama(tmp_path / "target"), "Q8_0")
    draft = converted(write_llama(tmp_path / "draft", noise=0.02), "Q5_1")
    llm = leadout.load(target, draft, threads=1)
    drafted = llm.generate("hello", max_tokens=60, draft_length=3)
    assert drafted.token_ids == llm.generate("hello", max_tokens=60, speculate=False).token_ids
    assert 0 < drafted.stats.accepted < drafted.stats.drafted
    with pytest.raises(LeadoutError, match="quantized already"):
        leadout.load(target, None, threads=1, weights="int4")


@pytest.fixture(scope="module")
def llama_cpp():
    return pytest.importorskip("llama_cpp", reason="the bench extra installs llama.cpp")


@pytest.mark.oracle
@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_reads_each_familys_file_as_we_do(llama_cpp, family, tmp_path):
    write, config = FAMILIES[family]
    file = converted(write(tmp_path / "model", **config), "F32")
    peer = llama_cpp.Llama(
        str(file), n_ctx=256, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False
    )
    peer.eval(TOKENS)
    expected = peer.scores[: len(TOKENS)].copy()
    peer.close()
    assert (logits(load(file), TOKENS) - expected).std() < 0.005 * expected.std()


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide") / "model"
    return converted(write_llama(folder, hidden_size=256, intermediate_size=512), "F32")


@pytest.mark.oracle
@pytest.mark.parametrize(
    "kind",
    [
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "Q8_0",
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q3_K_M",
        "Q2_K",
        "IQ4_NL",
        "IQ4_XS",
    ],
)
def test_files_from_llama_cpps_quantizer(llama_cpp, unquantized, kind, tmp_path):
    file = tmp_path / f"{kind}.gguf"
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert not llama_cpp.llama_model_quantize(
        bytes(unquantized), bytes(file), ctypes.byref(options)
    )

    checkpoint, cpu = open_checkpoint(file), open_cpu(1)
    weights = Weights(checkpoint, cpu, None, keep_quantized=False)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name in checkpoint.tensor_names:
        tensor = stored[names.get_name(name, try_suffixes=[".weight"])]
        values = gguf.quants.dequantize(tensor.data, tensor.tensor_type)
        if ".q_proj." in name or ".k_proj." in name:  # GGUF interleaves the halves of a head
            values = values.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 2:
            matrix = weights.table(name.removesuffix(".weight"), *values.shape)
            np.testing.assert_array_equal(run(cpu, matrix), values)

    model = load(file)
    assert model.weight_format == kind.removesuffix("_M")
    assert model.weight_bytes == pytest.approx(file.stat().st_size, rel=0.05)

    peer = llama_cpp.Llama(
        str(file), n_ctx=256, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False
    )
    text = "<|im_start|>user\nthe 12 eels eat tea, café ☕ et al.<|im_end|>"
    tokens = checkpoint.tokenizer().encode(text)
    assert tokens == peer.tokenize(text.encode(), add_bos=False, special=True)
    peer.eval(tokens)
    expected, ours = peer.scores[: len(tokens)].copy(), logits(model, tokens)
    peer.close()
    # Both round activations to eight bits, but not in the same blocks.
    assert (ours - expected).std() < 0.04 * expected.std()
    assert (ours.argmax(axis=1) == expected.argmax(axis=1)).mean() > 0.85

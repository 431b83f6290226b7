"""Tiny random models through llama.cpp's own converter and quantizer, against its logits."""

import json

import numpy as np
import pytest

from tests.support.gguf_comparison import assert_same_model
from tests.support.passes import TOKENS, load, logits
from tests.support.tiny_recent_models import K_QUANT_SIZES, RECENT, WRAPPERS, wrap_as_multimodal

pytestmark = pytest.mark.oracle

FUSED = {"granitemoe": ["--fuse-qkv"], "qwen3_5_moe": ["--fuse-qkv", "--fuse-gate-up-exps"]}
FUSED["gemma4_moe"] = ["--fuse-qkv"]
# llama.cpp rounds the ends of YaRN's ramp whatever the file says, which gpt-oss's config forbids.
TRUNCATED_YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32}
TRUNCATED_YARN |= {"truncate": True}


@pytest.fixture(scope="module")
def converted(llama_cpp_tools, tmp_path_factory):
    """A folder that holds NAME, NAME.gguf and, for some, NAME-fused.gguf."""
    root, jobs = tmp_path_factory.mktemp("converted"), {}
    for name, write in RECENT.items():
        rope = {"rope_scaling": TRUNCATED_YARN} if name.startswith("gpt_oss") else {}
        folder = write(root / name, **K_QUANT_SIZES[name], **rope)
        if json.loads((folder / "config.json").read_text())["model_type"] in WRAPPERS:
            wrap_as_multimodal(folder)
        jobs[root / f"{name}.gguf"] = [folder]
        if name in FUSED:
            jobs[root / f"{name}-fused.gguf"] = [folder, *FUSED[name]]
    llama_cpp_tools.convert(jobs)
    return root


def relative_errors(ours, theirs):
    """For each token. Their median ignores the few where rounding made a router choose anew."""
    return (ours - theirs).std(axis=1) / theirs.std()


@pytest.mark.parametrize("name", [*RECENT, *(f"{name}-fused" for name in FUSED)])
def test_the_converters_file_presents_the_published_model(converted, name):
    assert_same_model(converted / f"{name}.gguf", converted / name.removesuffix("-fused"))


@pytest.mark.parametrize("name", RECENT)
def test_logits_of_the_converters_file(llama_cpp_tools, converted, name):
    file = converted / f"{name}.gguf"
    errors = relative_errors(
        logits(load(file, cache="f32"), TOKENS), llama_cpp_tools.logits(file, TOKENS)
    )
    # Products with MXFP4 round their activations, and llama.cpp's GELU is a table of halves.
    assert np.median(errors) < (0.03 if "mxfp4" in name else 2e-3 if "gemma" in name else 1e-4)


@pytest.mark.parametrize("mix", ["Q4_K_M", "IQ4_XS", "Q3_K_M"])
@pytest.mark.parametrize("name", [name for name in RECENT if "mxfp4" not in name])
def test_logits_of_the_quantizers_file(llama_cpp_tools, converted, name, mix):
    file = llama_cpp_tools.quantize(converted / f"{name}.gguf", mix)
    exact = llama_cpp_tools.logits(llama_cpp_tools.quantize(file, "F32"), TOKENS)
    # Both round activations to eight bits, in other blocks. So each is compared with llama.cpp's
    # logits for the same weights expanded to floats, and we must come about as close.
    ours, theirs = (
        np.median(relative_errors(values, exact))
        for values in (logits(load(file), TOKENS), llama_cpp_tools.logits(file, TOKENS))
    )
    assert ours < min(1.5 * theirs, 0.3)  # llama.cpp itself reaches 0.16 where routers diverge

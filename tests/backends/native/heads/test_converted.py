"""Each head through llama.cpp's own converter drafts as it does from its publisher's files."""

import pytest
from safetensors.numpy import load_file

from tests.support.tiny_heads import SLIDING, write_assistant, write_block_head, write_head
from tests.support.watched_heads import Watch, assert_same_drafts

pytestmark = pytest.mark.oracle

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_SERVED = {"speculators": True, "norm_before_fc": True}
WRITERS = {
    "eagle3": lambda folder: write_head(folder, layer={"rope_scaling": _LLAMA3}),
    "eagle3-vllm": lambda to: write_head(to, **_SERVED, eagle_aux_hidden_state_layer_ids=[6, 0, 3]),
    "dflash": write_block_head,
    "dflash-sliding": lambda folder: write_block_head(folder, **SLIDING),
    "dflash2": lambda folder: write_block_head(folder, "DFlash2"),
    "dspark": lambda folder: write_block_head(folder, "SpecForge"),
    "dspark-vllm": lambda folder: write_block_head(folder, "speculators"),
}


@pytest.fixture(scope="module")
def converted(llama_cpp_tools, tmp_path_factory, deep, qwen, gemma):
    root, jobs = tmp_path_factory.mktemp("converted"), {}
    for name, write in WRITERS.items():
        write(root / name)
    # DeepSpec's output layer is a copy of the target's, so the converter drops it.
    output = {"lm_head.weight": load_file(deep / "model.safetensors")["lm_head.weight"]}
    write_block_head(root / "dspark-deepspec", "DeepSpec", output)
    for head in [*root.iterdir()]:
        jobs[head.with_suffix(".gguf")] = [head, f"--target-model-dir={deep}"]
    # The converter drops the clusters of an assistant's output layer.
    assistant = write_assistant(root / "assistant", gemma, clustered=False)
    for name in "tokenizer.json", "tokenizer_config.json":
        (assistant / name).write_bytes((gemma / name).read_bytes())
    jobs[root / "assistant.gguf"] = [assistant]
    # In one process, --mtp and --no-mtp would each outlast its job.
    llama_cpp_tools.convert(
        jobs | {root / "whole.gguf": [qwen], root / "mtp-qwen.gguf": [qwen, "--mtp"]}
    )
    llama_cpp_tools.convert({root / "qwen.gguf": [qwen, "--no-mtp"]})
    return root


@pytest.mark.parametrize("name", [*WRITERS, "dspark-deepspec", "assistant"])
def test_a_head_in_a_file_of_its_own(converted, deep, gemma, name):
    target = gemma if name == "assistant" else deep
    assert_same_drafts(Watch(target, converted / name), Watch(target, converted / f"{name}.gguf"))


@pytest.mark.parametrize(("file", "chosen"), [("whole", "its own"), ("qwen", "mtp-qwen.gguf")])
def test_an_mtp_head_inside_its_model_or_beside_it(converted, qwen, file, chosen):
    watch = Watch(converted / f"{file}.gguf")
    assert chosen in watch.loaded.description
    assert_same_drafts(Watch(qwen), watch)

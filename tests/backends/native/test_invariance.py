"""A token's logits depend on its ancestors alone, to the last bit."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import leadout
from leadout.kernels import INSTRUCTION_SETS
from leadout.model import Span
from tests.support.passes import SOURCE, TOKENS, assert_same_bits, chain, load, logits
from tests.support.tiny_models import write_gemma3, write_gpt2, write_llama, write_mistral, write_t5
from tests.support.tiny_recent_models import RECENT

# No width is a multiple of 32, and the widest spans more than one run of blocks.
ODD_MODELS = {
    "llama": partial(
        write_llama, hidden_size=70, intermediate_size=277, num_attention_heads=6, head_dim=38
    ),
    # Between them, every step that Qwen has. One window spans pages, and one ends within a branch.
    "gemma3": partial(write_gemma3, hidden_size=70, head_dim=38, final_logit_softcapping=9),
    "mistral": partial(write_mistral, hidden_size=70, head_dim=38, sliding_window=5),
    "gpt2": partial(write_gpt2, n_embd=75, n_head=5),
    "t5": partial(write_t5, d_model=50, d_ff=277, d_kv=13, num_heads=3),
    "qwen3_5": partial(
        RECENT["qwen3_5_moe"], linear_key_head_dim=14, linear_value_head_dim=38, hidden_size=70
    ),
    "gemma4": partial(RECENT["gemma4"], hidden_size_per_layer_input=21),
    "gpt_oss": partial(RECENT["gpt_oss"], hidden_size=70, intermediate_size=45),
}
FORMATS = {
    "F32": ("F32", {"cache": "f32"}),
    "BF16": ("BF16", {}),
    "F16": ("F16", {}),
    "int8": ("BF16", {"weights": "int8"}),
    "int4": ("F32", {"weights": "int4"}),
    "q8": ("BF16", {"cache": "q8"}),
}
CASES = [f"{model}-{kind}" for model in ("llama", "gpt2", "t5") for kind in FORMATS]
CASES += ["gemma3-F32", "gemma3-int8", "mistral-BF16", "qwen3_5-int8", "gemma4-BF16"]
CASES += ["gpt_oss-int4", "gpt_oss-q8", "gemma4-q8", "mistral-q8"]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    architecture, kind = request.param.split("-")
    dtype, settings = FORMATS[kind]
    folder = ODD_MODELS[architecture](tmp_path_factory.mktemp(architecture), dtype=dtype)
    model = load(folder, **settings)
    expected = logits(model, TOKENS, rows=1)
    assert len(set(expected.argmax(axis=1))) > 20
    return SimpleNamespace(folder=folder, settings=settings, model=model, expected=expected)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_instruction_sets_and_rows_per_call(case, instruction_set, monkeypatch):
    monkeypatch.setenv("LEADOUT_ISA", instruction_set)
    model = load(case.folder, **case.settings)
    assert model.kernels.cpu.instruction_set == instruction_set
    assert_same_bits(logits(model, TOKENS), case.expected)
    cache = model.new_cache(SOURCE)
    # The portable kernels are slow, and their tiles are at most four rows high.
    for rows in (1, 2, 3, 4, 5, 25, 33) if instruction_set == "portable" else range(1, 65):
        start = min(len(cache), 29)
        cache.keep(start)
        result = model.forward([chain(cache, TOKENS[start : start + rows])])
        assert_same_bits(result, case.expected[start : start + rows])


def test_prefill_chunks(case):
    for rows in (31, 32, 33, 144, 145):
        assert_same_bits(logits(case.model, TOKENS, rows=rows), case.expected)


def test_thread_counts(case):
    for threads, rows in ((2, 7), (3, 200), (5, 40)):
        model = load(case.folder, threads, **case.settings)
        assert_same_bits(logits(model, TOKENS, rows=rows), case.expected)


def test_a_trees_node_equals_its_chain_and_can_be_kept(case):
    model, random = case.model, np.random.default_rng(0)
    tokens = TOKENS[:70]
    parents = [*range(-1, 24), *(int(random.integers(slot - 6, slot)) for slot in range(25, 70))]
    cache = model.new_cache(SOURCE)
    result = model.forward([Span(cache, tokens, parents, 70)])
    for leaf in sorted(set(range(70)) - set(parents)):
        slots = [leaf]
        while slots[0]:
            slots.insert(0, parents[slots[0]])
        path = [tokens[slot] for slot in slots]
        expected = logits(model, [*path, 7])
        assert_same_bits(result[slots], expected[:-1])
        twin = cache.fork()
        twin.keep(10, slots[10:])
        assert_same_bits(model.forward([chain(twin, [7])]), expected[-1:])


def test_spans_that_share_a_pass(case):
    model = case.model
    first, unscored, other = (model.new_cache(source) for source in (SOURCE, SOURCE, [5, 6]))
    model.forward([chain(first, TOKENS[:40])])
    spans = [
        chain(other, TOKENS[100:135]),
        Span(unscored, TOKENS[:3], [-1, 0, 1], scored=0),
        Span(first, TOKENS[40:45], range(39, 44), scored=2),
    ]
    expected = np.concatenate([logits(model, TOKENS[100:135], [5, 6]), case.expected[43:45]])
    assert_same_bits(model.forward(spans), expected)
    assert_same_bits(model.forward([chain(unscored, TOKENS[3:4])]), case.expected[3:4])


def test_flushing_of_subnormals(case):
    import torch

    torch.set_flush_denormal(True)
    try:
        result = logits(load(case.folder, 2, **case.settings), TOKENS)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(result, case.expected)


def test_sampled_tokens(case, monkeypatch):
    def sample(instruction_set, threads):
        monkeypatch.setenv("LEADOUT_ISA", instruction_set)
        llm = leadout.load(case.folder, None, threads=threads, **case.settings)
        cuts = {"temperature": 0.9, "top_p": 0.95, "min_tokens": 20, "max_tokens": 20}
        return tuple(llm.generate(TOKENS[:9], seed=1, **cuts).token_ids)

    (tokens,) = {sample(name, 1) for name in INSTRUCTION_SETS} | {sample(INSTRUCTION_SETS[0], 3)}
    assert len(set(tokens)) > 5

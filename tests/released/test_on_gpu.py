"""What was released holds on the CUDA kernels too. The emulator runs them."""

import shutil

import pytest

import leadout
from leadout import Draft
from tests.released import stored_prefixes
from tests.released.golden_models import CASES, bits_of, generate, recorded
from tests.support.rig import Scripted, assert_mixed, outcome
from tests.support.stored_prefixes import files, start

# Between them, these have every kind of layer.
IN_CI = {
    ("gguf-Q4_K", "Q4_K"),
    ("qwen3_5_moe", "bf16"),
    ("gemma4", "bf16"),
    ("gpt_oss", "bf16"),
    ("t5", "bf16"),
    ("cache-q8", "gpt_oss"),
}


def quick_or_slow(cases, quick):
    return [pytest.param(*each, marks=() if each in quick else pytest.mark.slow) for each in cases]


@pytest.mark.parametrize(
    ("name", "key"), quick_or_slow([(n, k) for n in CASES for k in CASES[n]], IN_CI)
)
def test_the_bits_are_the_released_ones(name, key, tmp_path, emulated_gpu):
    model, options = CASES[name][key](tmp_path)
    expected = recorded(name)[key]
    answer = [*map(int, expected["seeded"].split()[1:])]

    def right_twice(query):
        ahead = answer[len(query.tokens) - query.prompt_length :]
        return Draft([*ahead[: 2 - query.drafted], 0] if query.drafted < 2 else [])

    llm = leadout.load(model, Scripted(right_twice), device="cuda", threads=1, **options)
    assert bits_of(generate(llm, "greedy", speculate=False)) == expected["greedy"]
    speculative = generate(llm, "seeded", draft_length=3)
    assert bits_of(speculative) == expected["seeded"]
    assert_mixed(speculative)


@pytest.mark.parametrize(
    "name", quick_or_slow([(n,) for n in stored_prefixes.CASES], {("recurrent",)})
)
def test_a_gpu_reads_and_writes_the_cpus_prefix_store(name, tmp_path, emulated_gpu, monkeypatch):
    monkeypatch.setattr("leadout.cache.stored_threads.PATIENCE_SECONDS", 60)
    model, options = stored_prefixes.CASES[name](tmp_path)
    store = shutil.copytree(stored_prefixes.STORES / name, tmp_path / "store")
    warm = stored_prefixes.answer(start(model, store, device="cuda", **options))
    cold = stored_prefixes.answer(start(model, tmp_path / "new", device="cuda", **options))
    assert (warm.stats.cached_tokens, outcome(warm)) == (64, outcome(cold))
    on_cpu = stored_prefixes.answer(start(model, tmp_path / "cpu", device="cpu", **options))
    assert outcome(on_cpu) == outcome(cold)
    ours, theirs = (
        {path.name: path.read_bytes() for path in files(tmp_path / each)} for each in ("new", "cpu")
    )
    assert ours
    assert ours == theirs

"""What a pass costs on a GPU, counted on the emulator."""

import gc

import pytest

import leadout
from leadout.backends.native.model import NativeModel
from leadout.checkpoints import open_checkpoint
from leadout.kernels.cuda.launches import attention
from tests.support.passes import TOKENS, assert_same_bits, chain, load, logits
from tests.support.rig import assert_mixed
from tests.support.tiny_models import write_llama


def on(gpu, folder, **options):
    return NativeModel(open_checkpoint(folder), gpu, **options)


def test_a_llama_layer_takes_nine_launches(gpu, tmp_path):
    def launches(layers):
        folder = write_llama(tmp_path / str(layers), num_hidden_layers=layers, head_dim=32)
        return len(on(gpu, folder, weights="int8")._decoder.usual_launches(4, 4))

    assert launches(3) - launches(2) == 9


def test_decoding_replays_one_graph_across_pages(gpu, emulated_gpu, tiny_llama):
    model = on(gpu, tiny_llama)
    cache, expected = model.new_cache(), logits(load(tiny_llama), TOKENS[:36])
    model.forward([chain(cache, TOKENS[:29])])
    before = emulated_gpu.graph_launches
    for position in range(29, 36):
        assert_same_bits(model.forward([chain(cache, [TOKENS[position]])])[0], expected[position])
    assert emulated_gpu.graph_launches - before == 6


def test_a_long_prefill_attends_in_slices(gpu, tiny_llama, monkeypatch):
    monkeypatch.setattr(attention, "SCORE_BYTES", 1)
    assert_same_bits(
        logits(on(gpu, tiny_llama), TOKENS[:70]), logits(load(tiny_llama), TOKENS[:70])
    )


def test_logits_outlive_the_next_pass(gpu, tiny_llama):
    model = on(gpu, tiny_llama)
    first = model.forward_on_device([chain(model.new_cache(), TOKENS[:3])])
    model.forward([chain(model.new_cache(), TOKENS[5:8])])
    assert_same_bits(first.row(2), logits(load(tiny_llama), TOKENS[:3])[2])


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.3, "top_p": 0.9}], ids=str)
def test_a_step_with_lookup_waits_once_and_fetches_no_logits(emulated_gpu, tiny_llama, settings):
    options = {"max_tokens": 24, "min_tokens": 0, "seed": 2, "draft_length": 4} | settings
    prompt = [*range(3, 300), *range(3, 20)][-200:]
    expected = leadout.load(tiny_llama, None, device="cpu").generate(prompt, **options)
    prompt = [*prompt[:20], *expected.token_ids[:9], *prompt[20:]]
    llm = leadout.load(tiny_llama, "lookup")
    llm.generate(prompt[::-1], **options)  # so that every buffer has grown
    waits, fetched = emulated_gpu.waits, emulated_gpu.bytes_to_host
    out = llm.generate(prompt, **options)
    assert (
        out.token_ids
        == leadout.load(tiny_llama, None, device="cpu").generate(prompt, **options).token_ids
    )
    assert out.stats.drafted
    assert emulated_gpu.waits - waits <= out.stats.target_calls + 2
    assert emulated_gpu.bytes_to_host - fetched < 100 * out.stats.target_calls


def test_a_model_and_its_draft_give_all_their_memory_back(emulated_gpu, tiny_pairs):
    gc.collect()
    before = emulated_gpu.used
    llm = leadout.load(*tiny_pairs["llama"], draft_weights="stored")
    assert_mixed(llm.generate(TOKENS[:9], max_tokens=12, draft_length=3))
    assert emulated_gpu.used > before
    del llm
    gc.collect()
    assert emulated_gpu.used == before

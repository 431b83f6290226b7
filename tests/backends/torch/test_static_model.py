import numpy as np
import pytest
import torch
import transformers

from leadout import LeadoutError
from leadout.backends.torch import static_cache, static_passes
from leadout.backends.torch.model import TorchModel
from leadout.backends.torch.orders import Chain, Choice, Order
from leadout.backends.torch.static_model import StaticModel, static_model
from leadout.cache.cached_tokens import CachedTokens, score_together
from leadout.model import Span
from tests.gpu_stand_in import Recorder

SHAPE = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma3_text": MIXED,
    "gemma2": MIXED | {"attn_implementation": "eager"},
    "qwen3": {},
    "gpt2": {},
}


def build(kind="llama", **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE | config)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(static_cache, "LEAST_CELLS", 32)
    monkeypatch.setattr(static_passes, "LEAST_WIDTH", 32)


def check(model, work):
    """Score each (cache, text, paths) in one pass, and compare with transformers' own."""
    jobs = [cache.score(text, paths) for cache, text, paths in work]
    for (_, text, paths), rows in zip(work, score_together(model, jobs), strict=True):
        for path, row in zip(paths, rows, strict=True):
            with torch.inference_mode():
                ids = torch.tensor([[*text, *path]], device=model.device)
                expected = model.module(ids).logits[0, -1].cpu()
            np.testing.assert_allclose(row, expected, atol=1e-3)


def write_side_by_side(model):
    random = np.random.default_rng(0)
    texts = [random.integers(3, 100, size).tolist() for size in (1, 9, 40)]
    caches = [CachedTokens(model, ()) for _ in texts]
    for step in range(6):
        a, b, c = random.integers(3, 100, 3).tolist()
        paths = [[()], [(), (a,), (b,), (b, c)], [(), (b,), (b, c)]]
        check(model, list(zip(caches, texts, paths, strict=True)))
        for text in texts:
            text += [b, c, a] if step % 2 else [a, c]


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_replayed_trees_in_a_batch_equal_transformers_as_the_pool_grows(kind):
    model = static_model(TorchModel(build(kind, **ARCHITECTURES[kind])), recorder := Recorder())
    capacity = model.passes.pool.capacity
    write_side_by_side(model)
    assert recorder.replays > len(recorder.graphs) > 1
    assert model.passes.pool.capacity > capacity


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_cuda_graphs_equal_transformers(kind, caplog):
    model = static_model(TorchModel(build(kind, **ARCHITECTURES[kind]).cuda()))
    write_side_by_side(model)
    assert len(model.passes.graphs) > 0
    assert "more slowly" not in caplog.text


def test_a_fork_shares_cells_and_outlives_its_original():
    model, text = static_model(TorchModel(build()), Recorder()), list(range(10, 30))
    original = CachedTokens(model, ())
    check(model, [(original, text, [()])])
    fork = original.fork()
    check(model, [(original, [*text[:5], 7, 8], [()]), (fork, [*text, 9], [()])])
    del original
    for _ in range(30):  # cells that are let go are used again
        model.forward([CachedTokens(model, ()).prefill([5] * 13)])
    assert fork.missing([*text, 9, 4]) == 0
    check(model, [(fork, [*text, 9, 4], [()])])
    assert model.passes.pool.capacity <= 64


def test_one_sequences_nan_reaches_no_other():
    module = build()
    module.get_input_embeddings().weight.data[99] = torch.nan
    model = static_model(TorchModel(module), Recorder())
    for _ in range(12):
        spans = [Span(model.new_cache(()), t, range(-1, len(t) - 1), 1) for t in ([99] * 3, [4])]
        assert np.isnan(model.forward(spans)).any(axis=1).tolist() == [True, False]


def test_a_pool_that_cannot_grow_is_one_error_and_loses_nothing(monkeypatch):
    model, text = static_model(TorchModel(build()), Recorder()), [4, 5, 6]
    check(model, [(cache := CachedTokens(model, ()), text, [()])])
    new_zeros, calls = torch.Tensor.new_zeros, iter(range(9))

    def running_out(tensor, shape):
        if next(calls) == 2:
            raise torch.OutOfMemoryError
        return new_zeros(tensor, shape)

    monkeypatch.setattr(torch.Tensor, "new_zeros", running_out)
    with pytest.raises(LeadoutError, match="no room for a cache of 192 tokens"):
        model.forward([CachedTokens(model, ()).prefill([5] * 100)])
    check(model, [(cache, text + [7] * 40, [()])])


def test_until_its_one_read_a_step_needs_no_value_and_no_tensor_on_the_host(monkeypatch):
    """The meta device holds no values, and refuses to compute with the CPU's tensors."""
    general = TorchModel(build("gemma3_text", **MIXED))
    general.caller.device = general.module.to("meta").device
    target, draft = StaticModel(general, None), StaticModel(general, None)

    def read(tensors):
        assert all(tensor.is_meta for tensor in tensors)
        return [np.zeros(tensor.shape, np.float32) for tensor in tensors]

    def order(choice):
        spans = [Span(model.new_cache(()), [4, 5], [-1, 0], 1) for model in (target, draft)]
        return Order(spans[0], Chain(spans[1], [choice] * 2), [choice] * 3)

    monkeypatch.setattr("leadout.backends.torch.static_model._read", read)
    step = target.run([order(Choice(0, 0, 1, 0, 1)), order(Choice(1, 5, 0.9, 0.1, 1))], draft)
    assert [(len(each.drafts), len(each.rows)) for each in step.outcomes] == [(2, 3)] * 2


def counts_slots(module):
    """As a model does that asks its cache where it is."""

    def hook(_, args, kwargs):
        for value in kwargs.values():
            if type(value).__name__ == "PoolView":
                value.get_seq_length()

    module.register_forward_pre_hook(hook, with_kwargs=True)
    return module


def minds_padding(module):
    """As a model does whose tokens meet outside attention."""

    def hook(_, args, output):
        return output.roll(1, 1) if output.shape[1] == 8 else output

    module.get_input_embeddings().register_forward_hook(hook)
    return module


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: build(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "rotary"),
        (lambda: build("bloom"), "positions and a mask"),
        (lambda: counts_slots(build()), "a trial failed"),
        (lambda: minds_padding(build()), "other logits"),
    ],
)
def test_a_model_that_cannot_take_a_static_cache_is_left_with_a_note(make, reason, caplog):
    assert static_model(TorchModel(make())) is None
    assert reason in caplog.text

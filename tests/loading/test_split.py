"""A model that is split between the emulated GPU and the CPU."""

import gc
import logging
import math
from dataclasses import replace

import pytest

import leadout
from leadout.backends.native.survey import survey
from leadout.checkpoints import open_checkpoint
from leadout.kernels import Matrix, open_cpu
from leadout.kernels.cuda import placement, speeds
from leadout.kernels.cuda.placement import Kind
from leadout.kernels.cuda.weights import gpu_bytes
from leadout.loading import devices
from leadout.loading.load import load_target
from leadout.settings import MEGABYTE, LoadSettings
from tests.released.golden_models import CASES, bits_of, generate, recorded
from tests.support.rig import assert_mixed, outcome
from tests.support.tiny_heads import write_head
from tests.support.tiny_models import write_llama
from tests.support.watched_heads import LONG_PROMPT, Watch

# A desktop's. Tiny models would gain nothing if a round trip took as long as a real one.
DESKTOP = speeds.Speeds(50e9, 500e9, 900e9, 25e9, round_trip=1e-9)
WIDE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4}


@pytest.fixture(autouse=True)
def desktop(emulated_gpu, monkeypatch):
    monkeypatch.setattr(speeds, "measure", lambda gpu: DESKTOP)


@pytest.fixture
def leave(monkeypatch):
    """Makes the GPU just too small for the parts that `choose(parts)` counts."""
    place = placement.place

    def arrange(choose):
        def cramped(operations, room):
            parts = placement.parts_of(operations)
            whole = place(operations, math.inf)
            left = replace(whole, left=choose(parts))
            streamed = (each for part in parts[: left.left] for each in part.operations)
            sizes = map(placement.staging_bytes, filter(placement.can_stream, streamed))
            return replace(left, staging_bytes=max(sizes, default=0))

        monkeypatch.setattr(devices, "PADDING", math.inf)
        monkeypatch.setattr(placement, "place", cramped)

    return arrange


def through(kind, fewer=0):
    return lambda parts: sum(part.kind <= kind for part in parts) - fewer


SPLITS = {
    "embeddings": lambda parts: 1,
    "some experts": through(Kind.EXPERTS, 1),
    "experts": through(Kind.EXPERTS),
    "some layers": through(Kind.FEED_FORWARD, 1),
    "feed-forward": through(Kind.FEED_FORWARD),
    "some attention": through(Kind.OTHER, 3),
    "all": len,
}
IN_CI = {("gguf-Q4_K", "feed-forward"), ("qwen3_5_moe", "experts"), ("qwen3_5_moe", "all")}
MODELS = "gguf-Q4_K", "llama", "gpt2", "t5", "gpt_oss", "gemma4", "qwen3_5", "qwen3_5_moe"
MODELS += ("cache-q8",)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        pytest.param(name, split, marks=() if (name, split) in IN_CI else pytest.mark.slow)
        for name in MODELS
        for split in SPLITS
    ],
)
def test_every_split_gives_the_released_bits(name, split, leave, tmp_path):
    key = {"gguf-Q4_K": "Q4_K", "cache-q8": "gemma4"}.get(name, "bf16")
    model, options = CASES[name][key](tmp_path)
    leave(lambda parts: max(SPLITS[split](parts), 1))
    llm = leadout.load(model, "lookup", device="cuda", threads=1, **options)
    assert llm._target.model.is_split
    assert bits_of(generate(llm, "seeded")) == recorded(name)[key]["seeded"]
    if streamer := llm._target.model.kernels.streamer:
        streamer.rows = 20
        llm.clear_cache()
        assert bits_of(generate(llm, "greedy")) == recorded(name)[key]["greedy"]


@pytest.mark.parametrize(
    "name",
    ["qwen3_5_moe", *(pytest.param(n, marks=pytest.mark.slow) for n in ("llama", "qwen3_5"))],
)
def test_a_head_on_the_gpu_drafts_for_a_split_model(name, leave, tmp_path):
    if name == "llama":
        write_head(draft := tmp_path / "head")
        model = write_llama(tmp_path / "model", num_hidden_layers=8)
    else:
        model, draft = CASES[name]["bf16"](tmp_path)[0], "auto"
    expected = Watch(model, draft, device="cpu").teach(LONG_PROMPT[:20], max_tokens=8)
    leave(through(Kind.FEED_FORWARD))
    out = Watch(model, draft, device="cuda").same(LONG_PROMPT[:20], max_tokens=8, draft_length=3)
    assert out.token_ids == expected
    assert_mixed(out)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("wide"), dtype="BF16", **WIDE)


def test_a_cap_is_kept_and_each_side_holds_only_its_own_weights(wide, emulated_gpu, caplog):
    caplog.set_level(logging.INFO, "leadout")
    settings = {"max_tokens": 2, "logprobs": 1}
    on_cpu = leadout.load(wide, None, device="cpu", threads=1)
    expected = outcome(on_cpu.generate(LONG_PROMPT[:8], **settings))
    del on_cpu
    gc.collect()
    before = emulated_gpu.most_used = emulated_gpu.used

    llm = leadout.load(wide, None, gpu_memory=12, threads=1, context=128)
    assert "the CPU has" in caplog.text
    assert "of 4 feed-forward blocks" in caplog.text
    assert outcome(llm.generate(LONG_PROMPT[:8], **settings)) == expected
    assert 4 * MEGABYTE < emulated_gpu.most_used - before <= 12 * MEGABYTE

    gc.collect()
    operations = llm._target.model._decoder.computation.operations
    held = {matrix for each in operations for matrix in each.matrices}
    on_host = {matrix for matrix in held if isinstance(matrix, Matrix)}
    assert on_host < held
    # The garbage collector does not list the kernels' objects, but it lists what refers to them.
    alive = {x for x in gc.get_referents(*gc.get_objects()) if type(x) is Matrix}
    assert {matrix for matrix in alive if matrix.inputs == WIDE["intermediate_size"]} <= on_host


def test_decoding_moves_only_activations_and_a_long_prefill_moves_weights(
    tiny_llama, leave, emulated_gpu
):
    leave(through(Kind.FEED_FORWARD))
    llm = leadout.load(tiny_llama, None, device="cuda", threads=1)
    model = llm._target.model
    rows = model.kernels.streamer.rows = 40
    llm.generate(LONG_PROMPT[: rows - 1], max_tokens=1)

    def crossing(prompt):
        llm.clear_cache()
        sent, waits = emulated_gpu.bytes_to_gpu, emulated_gpu.waits
        llm.generate(prompt, max_tokens=1)
        return emulated_gpu.bytes_to_gpu - sent, emulated_gpu.waits - waits

    (one, waits), (_, streamed_waits) = crossing([5]), crossing(LONG_PROMPT[:rows])
    assert one < model.weight_bytes / 50
    # One for each feed-forward block, and one for the token. A prefill's last block has one row.
    assert (waits, streamed_waits) == (model.layers + 1, 2)


def test_the_default_splits_only_if_that_is_faster(wide, monkeypatch, caplog):
    def device_of(**settings):
        loading = LoadSettings(threads=1, gpu_memory=12, context=128, **settings)
        return load_target(wide, loading, draft=None)[0].model.device

    monkeypatch.setattr(speeds, "measure", lambda gpu: replace(DESKTOP, gpu_bytes=40e9))
    assert device_of() == "cpu"
    assert "too little to be faster" in caplog.text
    assert device_of(device="cuda") == "cuda"


def test_routed_experts_leave_first_and_what_stays_fits(tmp_path):
    checkpoint = open_checkpoint(CASES["qwen3_5_moe"]["bf16"](tmp_path)[0])
    operations = survey(checkpoint, None, open_cpu(1))
    total = sum(map(gpu_bytes, {matrix for each in operations for matrix in each.matrices}))
    kinds = []
    for room in range(total, -1, -total // 50):
        placed = placement.place(operations, room)
        assert total - placed.host_bytes + 2 * placed.staging_bytes <= room
        kinds.append(max((part.kind for part in placed.parts[: placed.left]), default=-1))
    assert (kinds[0], kinds[-1]) == (-1, Kind.OTHER)
    assert Kind.EXPERTS in kinds


def test_the_speeds_can_be_measured(monkeypatch):
    monkeypatch.undo()
    monkeypatch.setenv("LEADOUT_CUDA", "emulate")
    monkeypatch.setattr(speeds, "HOST_PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(speeds, "GPU_PROBE_BYTES", 1 << 20)
    measured = speeds.measure(leadout.kernels.cuda.open_gpu(open_cpu(1)))
    assert all(0 < value < math.inf for value in vars(measured).values())

"""Steps as a GPU runs them, with the CPU standing in."""

import warnings
from dataclasses import replace
from itertools import product

import pytest
import torch

import leadout
from leadout import Draft, LeadoutError
from leadout.settings import Settings
from tests.engine.rig import PROMPT, Rig, Scripted, assert_mixed, reciting
from tests.gpu_stand_in import DeviceRig, HostReads, open_module
from tests.tiny_models import write_llama

SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.95, "min_p": 0.01}
ON_DEVICE = [{}, {"temperature": 1.0}, SAMPLED]
LOGITS_COME_BACK = [{"logprobs": 2}, {"min_tokens": 20, "temperature": 0.7}]
DRAFTS_WAIT_TOO = [
    {"repetition_penalty": 1.3},
    {"frequency_penalty": 0.5, "temperature": 0.5},
    {"logit_bias": {40: 3.0}},
    {"logits_processors": [lambda tokens, logits: logits - logits[::-1] / 4]},
    {"regex": "[a-m ]+"},
    {"num_beams": 2},
    {"rule": "rejection", "temperature": 0.8},
    {"rule": "block", "temperature": 0.8},
]


@pytest.fixture(scope="module")
def device(tiny_pairs):
    return DeviceRig(*tiny_pairs["llama"])


@pytest.fixture(scope="module")
def native(tiny_pairs):
    return Rig(*tiny_pairs["llama"], cache="f32")


@pytest.fixture(autouse=True)
def cold(device):
    device.clear_cache()
    device.target.orders.clear()


def chain_lengths(rig):
    return [len(order.chain.choices) if order.chain else 0 for (order,) in rig.target.orders]


@pytest.mark.parametrize(
    ("settings", "length"),
    [*product(ON_DEVICE + LOGITS_COME_BACK, [3]), ({}, None), (SAMPLED, None)],
)
def test_a_step_waits_once_and_writes_the_native_backends_text(device, native, settings, length):
    settings = settings | {"max_tokens": 24, "seed": 1}
    replays = device.target.recorder.replays, device.drafter.recorder.replays
    with HostReads() as reads:
        out = device.generate(PROMPT, draft_length=length, **settings)
    assert out.token_ids == native.generate(PROMPT, speculate=False, **settings).token_ids
    assert_mixed(out)
    assert reads.count == 1 + out.stats.target_calls
    assert max(chain_lengths(device)) > 1
    assert device.target.recorder.replays > replays[0]
    assert device.drafter.recorder.replays > replays[1]
    stay = "logprobs" not in settings and "min_tokens" not in settings
    assert all(order.choices for (order,) in device.target.orders) == stay


@pytest.mark.parametrize("settings", DRAFTS_WAIT_TOO, ids=lambda settings: next(iter(settings)))
def test_what_the_device_cannot_do_is_done_on_the_host(device, native, settings):
    settings = settings | {"max_tokens": 16, "seed": 1, "draft_length": 2}
    out = device.generate(PROMPT, **settings)
    expected = native.generate(PROMPT, **settings)
    assert_mixed(out)
    assert not any(order.chain or order.choices for (order,) in device.target.orders)
    if "rule" not in settings:  # whose text depends on the rounding of the draft's weights
        assert out.token_ids == expected.token_ids


def test_logprobs_are_the_targets(device, native):
    out, expected = (rig.generate(PROMPT, max_tokens=12, logprobs=1) for rig in (device, native))
    values = [entry.logprob for entry in expected.logprobs]
    assert [entry.logprob for entry in out.logprobs] == pytest.approx(values, abs=1e-3)


def test_a_batch_of_unlike_requests_shares_one_wait_a_step(device, native):
    base = Settings(max_tokens=24, seed=2, draft_length=2)
    work = [
        (PROMPT, replace(base, draft_length=4)),
        ("a", replace(base, **SAMPLED)),
        (PROMPT * 7, replace(base, logprobs=1, draft_length=3)),
        ("the sun", replace(base, speculate=False, temperature=1.0, max_tokens=5)),
        ("the south", replace(base, draft_length=None)),
    ]
    engine = device.engine()
    requests = [engine.submit(prompt, **vars(settings)) for prompt, settings in work]
    while engine.busy:
        with HostReads() as reads:
            engine.advance()
        assert reads.count <= 1
    for request, (prompt, settings) in zip(requests, work, strict=True):
        expected = native.generate(prompt, **vars(replace(settings, speculate=False)))
        assert request.output.completion().token_ids == expected.token_ids
    assert_mixed(*(request.output.completion() for request in requests))
    assert max(sum(bool(order.chain) for order in step) for step in device.target.orders) >= 3


@pytest.mark.parametrize("settings", [{}, SAMPLED], ids=str)
def test_the_target_as_its_own_draft_is_always_right_and_reads_nothing_twice(tiny_llama, settings):
    rig = DeviceRig(tiny_llama, tiny_llama)
    out = rig.generate(PROMPT, max_tokens=21, draft_length=4, seed=0, **settings)
    assert (out.stats.accepted, out.stats.drafted) == (16, 16)
    rows = [(len(o.span.tokens), len(o.chain.span.tokens)) for (o,) in rig.target.orders[2:]]
    assert rows == [(1, 2)] * 3


def test_an_answer_ends_inside_a_chain_as_it_would_without(tiny_llama, tmp_path):
    rig = DeviceRig(tiny_llama, tiny_llama)
    whole = rig.generate(PROMPT, max_tokens=12, speculate=False).token_ids
    for count in range(1, 8):
        assert rig.generate(PROMPT, max_tokens=count, draft_length=4).token_ids == whole[:count]
    ending = write_llama(tmp_path, eos_token_id=whole[3])
    out = DeviceRig(ending, ending).generate(PROMPT, draft_length=6)
    assert (out.token_ids, out.finish_reason, out.stats.drafted) == (whole[:4], "stop", 3)


@pytest.mark.parametrize("draft", [{"vocab_size": 320}, {"max_position_embeddings": 12}], ids=str)
@pytest.mark.parametrize("length", [None, 4])
def test_a_draft_may_have_more_padding_or_less_context(native, tiny_llama, tmp_path, draft, length):
    rig = DeviceRig(tiny_llama, write_llama(tmp_path, **draft))
    settings = {"max_tokens": 16, "temperature": 2.0, "seed": 0}
    out = rig.generate([5, 6], draft_length=length, **settings)
    assert out.token_ids == native.generate([5, 6], **settings).token_ids
    chains = [order.chain for (order,) in rig.target.orders if order.chain]
    assert max(len(chain.span.cache) for chain in chains) <= rig.drafter.context_length


def test_the_planner_fixes_long_chains_for_a_good_draft_and_none_for_a_bad(tiny_llama, tmp_path):
    silent = Scripted(lambda query: Draft())
    good = DeviceRig(tiny_llama, tiny_llama, 0.03, silent)
    bad = DeviceRig(tiny_llama, write_llama(tmp_path, seed=5), 0.4, silent)
    for rig in (good, bad):
        assert len(rig.generate(PROMPT, max_tokens=64).token_ids) == 64
    assert sorted(chain_lengths(good))[-3] >= 6
    assert 0 < sum(chain_lengths(bad)[-30:]) <= 3  # a probe now and then


def test_a_cheaper_drafter_that_knows_the_answer_spares_the_draft_model(tiny_pairs, native):
    answer = native.generate(PROMPT, max_tokens=60).token_ids
    rig = DeviceRig(*tiny_pairs["llama"], draft_seconds=0.2, first=reciting(answer))
    out = rig.generate(PROMPT, max_tokens=60)
    assert out.token_ids == answer
    assert out.stats.accepted > 40
    assert chain_lengths(rig)[-2:] == [0, 0]


def test_logits_that_are_not_finite_are_an_error_for_the_target_alone(tiny_pairs, native):
    rig = DeviceRig(*tiny_pairs["llama"])
    rig.drafter.module.lm_head.weight.data.fill_(torch.nan)
    out = rig.generate(PROMPT, max_tokens=5, draft_length=2)
    assert out.token_ids == native.generate(PROMPT, max_tokens=5).token_ids
    rig.target.module.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(LeadoutError, match="no token can be chosen"):
        rig.generate(PROMPT, max_tokens=5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("settings", ON_DEVICE + LOGITS_COME_BACK, ids=str)
def test_on_cuda_a_step_synchronizes_once(tiny_pairs, native, settings, caplog):
    folder, draft = tiny_pairs["llama"]
    llm = leadout.load(open_module(folder).cuda(), open_module(draft).cuda(), tokenizer=folder)
    settings = settings | {"max_tokens": 24, "seed": 1, "draft_length": 3}
    for mode in ("default", "default", "warn"):  # by the third time every shape is recorded
        llm.clear_cache()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode(mode)
            try:
                out = llm.generate(PROMPT, **settings)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert out.token_ids == native.generate(PROMPT, **settings).token_ids
    assert_mixed(out)
    waits = [w for w in caught if "called a synchronizing" in str(w.message)]
    assert len(waits) == 1 + out.stats.target_calls
    assert "more slowly" not in caplog.text


def test_the_cache_budget_comes_from_the_devices_memory(device, monkeypatch):
    monkeypatch.setattr(device.target.general, "device", "cuda:0")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (600, 10**9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 900)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 500)
    assert device.engine(prefix_memory=0).scheduler._budget == pytest.approx(700)

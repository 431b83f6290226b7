"""Which device a model gets, and what happens when the GPU lets it down."""

import gc
import logging

import pytest

import leadout
from leadout.backends.native import self_check
from leadout.errors import LeadoutError
from leadout.kernels import cuda
from leadout.kernels.cuda import ranking
from leadout.kernels.cuda.sources import struct
from leadout.loading import devices
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from tests.support.passes import TOKENS
from tests.support.rig import Driver, outcome
from tests.support.tiny_models import write_llama


@pytest.fixture
def unchecked(tmp_path, monkeypatch):
    """No GPU has passed the self-check yet."""
    monkeypatch.setattr(self_check, "cache_folder", lambda name: tmp_path / name)


def device_of(model, **settings):
    return load_target(model, LoadSettings(threads=1, **settings))[0].model.device


def test_the_default_takes_the_gpu_checks_it_once_and_says_so(
    emulated_gpu, unchecked, tiny_llama, caplog
):
    caplog.set_level(logging.INFO, "leadout")
    assert [device_of(tiny_llama), device_of(tiny_llama, backend="native")] == ["cuda"] * 2
    assert caplog.text.count("running on cuda, an emulated GPU") == 2
    assert caplog.text.count("comparing the GPU's bits") == 1
    assert device_of(tiny_llama, device="cpu") == "cpu"

    emulated_gpu.driver_version += 10
    cuda.open_driver.cache_clear()
    device_of(tiny_llama)
    assert caplog.text.count("comparing the GPU's bits") == 2


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"flips_bits": 1}, "differ from the CPU's"),
        ({"fails": 1}, "driver failed with CUDA_ERROR_LAUNCH_FAILED"),
        ({"driver_version": 12040}, "CUDA 12.4.* upgrade it to 580"),
        ({"capability": 75}, "capability 7.5.* use backend=torch"),
        ({"devices": 0}, "sees no GPU"),
        ({"memory": 1000}, "of GPU memory.* ask for a shorter context"),
    ],
    ids=str,
)
def test_a_gpu_that_cannot_be_trusted_is_a_note_or_if_asked_for_an_error(
    emulated_gpu, unchecked, tiny_llama, fault, message, caplog
):
    cuda.open_driver.cache_clear()
    for name, value in fault.items():
        setattr(emulated_gpu, name, value)
    assert device_of(tiny_llama) == "cpu"
    (note,) = caplog.messages
    with pytest.raises(LeadoutError, match=f"^[^\n]*{message}[^\n]*, or use device=cpu$") as error:
        device_of(tiny_llama, device="cuda")
    assert note.startswith(f"running on the CPU: {str(error.value)[:20]}")
    del error
    gc.collect()


@pytest.mark.parametrize("broken", ["RANK", "FILL"])
def test_a_gpu_that_chooses_other_tokens_is_not_trusted(
    emulated_gpu, unchecked, tiny_llama, broken, monkeypatch
):
    def miswired(name, **members):
        if name.upper().startswith(broken) and name.endswith("Arguments"):
            members |= {"tokens": 1}
        return struct(name, **members)

    monkeypatch.setattr(ranking, "struct", miswired)
    with pytest.raises(LeadoutError, match="tokens differ from the CPU's"):
        device_of(tiny_llama, device="cuda")


@pytest.mark.parametrize(
    ("device", "message"), [("cuda:1", "last one is cuda:0"), ("cuda:x", "as cuda:1")]
)
def test_a_gpu_that_does_not_exist_is_named(emulated_gpu, tiny_llama, device, message):
    with pytest.raises(LeadoutError, match=message):
        device_of(tiny_llama, device=device)


def test_a_draft_that_does_not_fit_beside_its_target_drafts_on_the_cpu(
    emulated_gpu, tiny_pairs, caplog
):
    target, loader = load_target(tiny_pairs["llama"][0], LoadSettings(threads=1))
    emulated_gpu.memory = emulated_gpu.used
    assert loader.load(tiny_pairs["llama"][1]).drafters[-1].model.device == "cpu"
    assert (target.model.device, caplog.messages[0][:20]) == ("cuda", "drafting on the CPU:")


def test_memory_that_runs_out_in_mid_answer_costs_a_preemption(emulated_gpu, tmp_path):
    folder = write_llama(tmp_path, num_hidden_layers=1)
    prompts, settings = (
        [TOKENS[:60], TOKENS[60:120]],
        {"max_tokens": 12, "min_tokens": 12, "logprobs": 1},
    )
    llm = leadout.load(folder, None, threads=1)
    expected = [outcome(out) for out in llm.generate_many(prompts, **settings)]
    llm.clear_cache()

    engine = Driver(llm._target, llm._drafts, leadout.settings.BatchLimits())
    sequences = [engine.submit(prompt, **settings) for prompt in prompts]
    engine.advance()
    # Another program takes all that is left, just before both sequences need a third page.
    for pool in llm._target.model.kernels.pools:
        pool.trim()
    emulated_gpu.memory, running = emulated_gpu.used, []
    while engine.busy:
        running.append(len(engine.advance()))
    assert [outcome(sequence.output.completion()) for sequence in sequences] == expected
    assert (running[0], running[-1]) == (2, 1)


def test_without_the_extra_a_gpu_is_mentioned_and_what_needs_it_names_it(
    tiny_llama, monkeypatch, caplog
):
    monkeypatch.setattr(cuda, "is_installed", lambda: False)
    monkeypatch.setattr(devices, "visible_gpu", lambda: "nvidia")
    assert device_of(tiny_llama) == "cpu"
    assert "pip install '.[cuda]'" in caplog.text
    for settings in {"backend": "native"}, {"weights": "int8"}, {"cache": "q8"}:
        with pytest.raises(LeadoutError, match=r"pip install '.\[cuda\]'"):
            device_of(tiny_llama, device="cuda", **settings)


def test_another_makers_gpu_is_mentioned_where_torch_could_use_it(
    tiny_llama, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(devices.platform, "system", lambda: "Linux")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    (tmp_path / "dev").mkdir()
    for mark, kind in ("null", None), ("kfd", "amd"), ("nvidia3", "nvidia"):
        (tmp_path / "dev" / mark).touch()
        assert devices.visible_gpu(tmp_path) == kind
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.visible_gpu(tmp_path) is None

    monkeypatch.setattr(devices, "visible_gpu", lambda: "amd")
    device_of(tiny_llama, backend="native")
    assert not caplog.text
    device_of(tiny_llama)
    assert "--device cuda would use the GPU, through torch" in caplog.text


def test_a_misspelt_mode_is_refused(tiny_llama, monkeypatch):
    monkeypatch.setenv("LEADOUT_CUDA", "emulator")
    with pytest.raises(LeadoutError, match="set it to emulate or overlap"):
        device_of(tiny_llama)


def test_the_kernels_refuse_a_device_that_only_torch_has(tiny_llama):
    with pytest.raises(LeadoutError, match=r"backend=native runs on .* not on mps"):
        device_of(tiny_llama, backend="native", device="mps")

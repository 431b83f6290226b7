"""Packing a checkpoint's tensors: chosen rows, slices and progress."""

import sys
from pathlib import Path

import numpy as np
import pytest

from leadout.backends.native import load_progress, weights
from leadout.backends.native.weights import Weights
from leadout.checkpoints import StoredTensor, open_checkpoint
from leadout.kernels import open_cpu
from tests.support.one_step import run
from tests.support.tiny_models import write_llama

VALUES = np.random.default_rng(0).standard_normal((3, 50, 64), np.float32)
EXPERTS = StoredTensor(
    "experts", Path("m"), "F32", VALUES.shape, VALUES.reshape(150, 64).view("u1")
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return open_checkpoint(write_llama(tmp_path_factory.mktemp("model")))


@pytest.mark.parametrize("quantized", [None, "int4"])
@pytest.mark.parametrize("rows", [range(50, 100), range(1, 150, 2), np.arange(150)[::-1]], ids=len)
def test_chosen_rows_packed_in_slices_equal_the_whole(checkpoint, monkeypatch, rows, quantized):
    cpu = open_cpu(1)
    whole = run(cpu, Weights(checkpoint, cpu, quantized, False).pack(EXPERTS))
    np.testing.assert_allclose(whole, VALUES.reshape(150, 64), atol=0.5 if quantized else 0)
    monkeypatch.setattr(weights, "MAX_SLICE_BYTES", 1)
    chosen = Weights(checkpoint, cpu, quantized, False).pack(EXPERTS, rows)
    np.testing.assert_array_equal(run(cpu, chosen), whole[rows])


@pytest.mark.parametrize(("terminal", "wait"), [(True, 0), (True, 1000), (False, 0)])
def test_only_a_long_load_on_a_terminal_shows_progress(
    checkpoint, monkeypatch, capsys, terminal, wait
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(load_progress, "QUIET_SECONDS", wait)
    loaded = Weights(checkpoint, open_cpu(1), None, False)
    loaded.pack(EXPERTS)
    loaded.finish()
    line = f"loading: {100 * VALUES.nbytes // checkpoint.stored_bytes}%"
    shown = f"{line}\r{' ' * len(line)}\r"
    assert capsys.readouterr().err == (shown if terminal and not wait else "")

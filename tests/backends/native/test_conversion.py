"""GGUF types without a kernel load as the nearest format that has one."""

import gguf
import numpy as np
import pytest

import leadout
from leadout.backends.native import packed_store
from leadout.backends.native.conversion import CONVERTED
from leadout.backends.native.weights import Weights, estimate_bytes
from leadout.checkpoints import StoredTensor, open_checkpoint
from leadout.checkpoints.tensors import BLOCKS
from leadout.errors import LeadoutError
from leadout.kernels import Format, open_cpu
from tests.released.golden_models import CASES
from tests.support.gguf_files import write_bare
from tests.support.one_step import run

Type = gguf.GGMLQuantizationType
# The root mean square error that a format adds, over that of the weights.
ERRORS = {Format.Q4_0: 0.11, Format.Q5_0: 0.055, Format.Q6_0: 0.03}


def write_table(path, kind, rows):
    return open_checkpoint(write_bare(path, {"token_embd.weight": (rows, Type[kind])}))


def random_rows(kind):
    values, size = BLOCKS[kind]
    rows = np.random.default_rng(0).integers(256, size=(400, 256 // values * size), dtype="u1")
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(rows, Type[kind])).max(axis=1)
    return rows[(peaks > 1e-2) & (peaks < 1e4)][:64]


def test_every_type_that_gguf_can_dequantize_loads():
    for kind in Type:
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), "u1"), kind)
        except NotImplementedError:
            continue
        assert BLOCKS[kind.name] == gguf.GGML_QUANT_SIZES[kind]
        assert (kind.name in CONVERTED) != (kind.name in Format.__members__)


@pytest.mark.parametrize("kind", CONVERTED)
def test_values_stay_close_and_the_note_gives_the_cost(kind, tmp_path, caplog):
    rows, cpu = random_rows(kind), open_cpu(1)
    checkpoint = write_table(tmp_path / "m.gguf", kind, rows)
    matrix = Weights(checkpoint, cpu, None, False).table("model.embed_tokens", 64, 256)
    values = gguf.dequantize(rows, Type[kind])
    errors = np.linalg.norm(run(cpu, matrix) - values, axis=1) / np.linalg.norm(values, axis=1)
    # IQ3_S's levels are among Q5_0's, so only its scales are rounded.
    assert errors.mean() < (0.001 if kind == "IQ3_S" else ERRORS[CONVERTED[kind]])
    assert estimate_bytes(checkpoint, None) == matrix.nbytes
    assert f"{kind} to {CONVERTED[kind].name}" in caplog.text
    assert f"({matrix.nbytes / rows.nbytes - 1:.0%}) more memory" in caplog.text


def test_values_that_are_not_finite_are_refused(tmp_path):
    rows = random_rows("IQ3_S")
    rows[-1, :2] = np.float16([np.inf]).view("u1")
    weights = Weights(write_table(tmp_path / "m.gguf", "IQ3_S", rows), open_cpu(1), None, False)
    with pytest.raises(LeadoutError, match="NaN or infinite"):
        weights.table("model.embed_tokens", 64, 256)


def test_a_second_start_does_not_convert_again(tmp_path, monkeypatch):
    monkeypatch.setenv("LEADOUT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(packed_store, "MIN_STORED_BYTES", 0)
    file, _ = CASES["gguf-IQ3_S"]["IQ3_S"](tmp_path)

    def answer():
        return leadout.load(file, None, threads=1).generate([5], max_tokens=4, logprobs=2).logprobs

    first = answer()
    monkeypatch.setattr(StoredTensor, "release", lambda tensor: pytest.fail(tensor.name))
    assert answer() == first

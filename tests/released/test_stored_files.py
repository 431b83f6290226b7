"""What users stored with a release still opens, whole."""

import json
import shutil

import pytest

import leadout
from tests.released.stored_files import (
    COMMANDS,
    STORED,
    TEXTS,
    inputs_as_recorded,
    run,
    write_inputs,
)
from tests.released.surface import json_paths
from tests.support.rig import assert_mixed


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    write_inputs(folder := tmp_path_factory.mktemp("inputs"))
    return folder


@pytest.fixture(autouse=True)
def _as_recorded(inputs):
    with inputs_as_recorded(inputs):
        yield


@pytest.mark.parametrize("name", [name for name in COMMANDS if name.startswith("batch")])
def test_a_half_finished_batch_resumes_to_the_released_rows(name, tmp_path):
    lines, out = (STORED / name).read_text().splitlines(keepends=True), tmp_path / name
    out.write_text(lines[0] + lines[1][:80])
    assert run(name, out) == 0
    assert out.read_text().startswith(lines[0])
    for old, new in zip(lines, out.read_text().splitlines(), strict=True):
        old, new = json.loads(old), json.loads(new)
        assert {*json_paths(old)} <= {*json_paths(new)}
        free = {"stats", "earlier_answers", "error"}
        free |= set() if "--seed" in COMMANDS[name] else {"seed"}
        free |= {"id"} if "error" in old else set()  # format 1 lost the id of a bad row
        for field in old.keys() - free:
            assert new[field] == old[field], field


def test_a_batch_that_began_on_torch_finishes_there(tmp_path, monkeypatch, capsys):
    import torch

    monkeypatch.setattr("leadout.backends.torch.opening.open_device", lambda _: torch.device("cpu"))
    lines = (STORED / "begun-on-cuda.jsonl").read_text().splitlines(keepends=True)
    (out := tmp_path / "out").write_text("".join(lines[:4]))
    assert run("begun-on-cuda.jsonl", out) == 0
    assert "began on torch, and finishes there" in capsys.readouterr().err
    old, new = json.loads(lines[4]), json.loads(out.read_text().splitlines()[4])
    assert (new["job"], new["token_ids"]) == (old["job"], old["token_ids"])


def test_receipts_still_verify():
    batch, reply = (
        leadout.verify(STORED / name, "stored.gguf", threads=1)
        for name in ("batch-receipts.jsonl", "reply.json")
    )
    assert [*map(bool, batch.answers)] == [True, False, True, True, True]  # one row is an error
    assert reply


def test_a_bench_report_keeps_its_version_and_fields(tmp_path):
    assert run("bench.json", tmp_path / "bench.json") == 0
    old, new = (json.loads((folder / "bench.json").read_text()) for folder in (STORED, tmp_path))
    assert (new["format"], new["version"]) == (old["format"], old["version"])
    assert sorted({*json_paths(old)} - {*json_paths(new)}) == []


def test_an_ngram_table_drafts():
    llm = leadout.load("model", STORED / "table.ngram", threads=1)
    digits = dict.fromkeys(llm.encode("1234"), 50)
    settings = {"logit_bias": digits, "frequency_penalty": 0.5, "max_tokens": 40}
    out = llm.generate("12", draft_length=2, **settings)
    assert "3-gram table" in llm.draft
    assert out.token_ids == llm.generate("12", speculate=False, **settings).token_ids
    assert_mixed(out)


def test_a_trained_head_drafts_for_its_target(caplog):
    llm = leadout.load("model", STORED / "head", threads=1)
    outs = llm.generate_many(TEXTS, max_tokens=8, draft_length=2)
    plain = llm.generate_many(TEXTS, max_tokens=8, speculate=False)
    assert [out.token_ids for out in outs] == [out.token_ids for out in plain]
    assert_mixed(*outs)
    assert "was trained for" not in caplog.text


def test_interrupted_training_resumes(tmp_path):
    out = shutil.copytree(STORED / "head-interrupted", tmp_path / "head")
    assert run("head-interrupted", out) == 0
    old, new = (
        json.loads((folder / "training/journal.json").read_text())
        for folder in (STORED / "head-interrupted", out)
    )
    assert (old["finished"], new["finished"]) == (False, True)
    assert (old["format_version"], new["format_version"]) == (1, 2)
    assert new["curve"][:2] == old["curve"]
    for example in (STORED / "head-interrupted/training/examples").iterdir():
        assert (out / "training/examples" / example.name).read_bytes() == example.read_bytes()
    leadout.load("model", out, threads=1)

import json
from pathlib import Path

import numpy as np
import pytest

import leadout
from leadout import LeadoutError
from leadout.checkpoints import open_checkpoint
from leadout.loading import drafts, families, memory
from leadout.loading.families import Family, sibling_for
from leadout.text import Tokenizer
from tests.support.edited_models import edit_config, edit_tensor, renumbered
from tests.support.gguf_files import write_gguf
from tests.support.rig import PROMPT, Rig, assert_mixed, outcome
from tests.support.tiny_models import write_llama


def halve(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


DAMAGE = {
    "up_proj.*NaN": lambda f: edit_tensor(f, "model.layers.1.mlp.up_proj.weight", np.nan),
    "embed_tokens.*NaN": lambda f: edit_tensor(f, "model.embed_tokens.weight", np.inf),
    "model.norm.*NaN": lambda f: edit_tensor(f, "model.norm.weight", np.nan),
    "tokenizer": lambda f: (f / "tokenizer.json").unlink(),
    "model.safetensors": lambda f: halve(f / "model.safetensors"),
    "shape": lambda f: edit_config(f, intermediate_size=256),
    "no tensor model.layers.2": lambda f: edit_config(f, num_hidden_layers=3),
    "model_type.*unheard": lambda f: edit_config(f, model_type="unheard"),
    "eos_token_id": lambda f: edit_config(f, eos_token_id="end"),
    "pickle": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_model_is_refused_in_one_line(tmp_path_factory, cause):
    DAMAGE[cause](folder := write_llama(tmp_path_factory.mktemp("damaged")))
    with pytest.raises(LeadoutError, match=cause) as error:
        leadout.load(folder, threads=1)
    assert str(folder) in str(error.value)
    assert "\n" not in str(error.value)


def test_code_in_a_checkpoint_is_not_run(tmp_path):
    write_llama(tmp_path, auto_map={"AutoModelForCausalLM": "own.Model"})
    (tmp_path / "own.py").write_text("raise SystemExit")
    with pytest.raises(LeadoutError, match="remote code"):
        leadout.load(tmp_path, threads=1)


def test_a_looping_chat_template_is_refused(tiny_llama):
    template = "{% for a in range(99999) %}{% for b in range(99999) %}xxxx{% endfor %}{% endfor %}"
    with pytest.raises(LeadoutError, match="template"):
        Rig(tiny_llama).chat([{"role": "user", "content": "hi"}], chat_template=template)


@pytest.mark.parametrize(
    "option", [{"model": 5}, {"draft": 5}, {"draft": dict}, {"tokenizer": 5}, {"context": 513}]
)
def test_a_bad_argument_is_refused_by_name(tiny_pairs, option):
    with pytest.raises(LeadoutError, match=next(iter(option))):
        leadout.load(**{"model": tiny_pairs["gpt2"][0], "threads": 1} | option)


def test_a_draft_must_be_of_the_targets_kind(tiny_pairs):
    with pytest.raises(LeadoutError, match="encoder-decoder"):
        leadout.load(tiny_pairs["llama"][0], tiny_pairs["t5"][0], threads=1)


def test_a_model_of_the_users_own_needs_a_tokenizer(rig, tiny_llama):
    with pytest.raises(LeadoutError, match="tokenizer="):
        leadout.load(rig.target)
    own = leadout.load(rig.target, rig.drafter, tokenizer=tiny_llama, threads=1)
    out = own.generate(PROMPT, max_tokens=20, draft_length=3)
    assert outcome(out) == outcome(rig.generate(PROMPT, max_tokens=20))
    assert_mixed(out)


def test_a_model_too_large_is_refused_with_both_numbers_and_what_fits(tiny_llama, monkeypatch):
    monkeypatch.setattr(memory, "WORKING_BYTES", 0)
    monkeypatch.setattr(memory, "available_memory", lambda: 200_000)
    with pytest.raises(LeadoutError, match=r"needs 4\d\d.*but \d+.*weights=int8 would fit"):
        leadout.load(tiny_llama, threads=1)
    assert leadout.load(tiny_llama, weights="int8", threads=1).generate([5], max_tokens=1)


def test_a_quantized_file_that_does_not_fit_is_not_told_to_quantize(tmp_path, monkeypatch):
    write_gguf(write_llama(tmp_path), file := tmp_path / "m.gguf", "Q8_0")
    monkeypatch.setattr(memory, "WORKING_BYTES", 0)
    monkeypatch.setattr(memory, "available_memory", lambda: 100_000)
    with pytest.raises(LeadoutError, match="choose a model of under 100"):
        leadout.load(file, threads=1)


FREE = "token recycling and lookup"


@pytest.fixture
def sibling(tiny_pairs, monkeypatch):
    folder = str(tiny_pairs["llama"][1])
    monkeypatch.setattr(families, "FAMILIES", [Family({"vocab_size": 300}, folder, 1)])
    return folder


def test_the_automatic_draft_is_the_sibling_until_memory_is_short(
    tiny_llama, sibling, monkeypatch, caplog
):
    assert sibling in leadout.load(tiny_llama, threads=1).draft
    readings = iter([2**40, 0] * 2)
    monkeypatch.setattr(memory, "available_memory", lambda: next(readings))
    assert leadout.load(tiny_llama, threads=1).draft == FREE
    assert "of memory" in caplog.text
    with pytest.raises(LeadoutError, match="of memory"):
        leadout.load(tiny_llama, Path(sibling), threads=1)


def test_a_local_model_downloads_no_draft_and_names_the_flag(tiny_llama, monkeypatch, caplog):
    def opening(name, download=True):
        assert not download
        return open_checkpoint(name, download=download)

    monkeypatch.setattr(families, "FAMILIES", [Family({}, "example/not-cached", 1)])
    monkeypatch.setattr(drafts, "open_checkpoint", opening)
    assert leadout.load(tiny_llama, threads=1).draft == FREE
    assert "--draft example/not-cached" in caplog.text


def test_a_small_model_of_no_known_family_needs_no_draft_model(tiny_llama, caplog):
    assert leadout.load(tiny_llama, threads=1).draft == FREE
    assert not caplog.text
    leadout.load(tiny_llama, threads=1, draft_weights="int4")
    assert "draft_weights" in caplog.text


def test_a_large_one_gets_the_general_model_except_where_drafts_decide_the_text(
    tiny_llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        families, "GENERAL_DRAFT", str(renumbered(write_llama(tmp_path, noise=0.05)))
    )
    monkeypatch.setattr(families, "GENERAL_FROM_PARAMETERS", 1)
    llm, lookup = (leadout.load(tiny_llama, draft, threads=1) for draft in ("auto", "lookup"))
    assert "through text" in llm.draft
    asked = {"prompt": "the rain, the rain", "max_tokens": 40, "temperature": 1, "seed": 0}
    ours, theirs = (each.generate(draft_length=2, **asked) for each in (llm, lookup))
    assert ours.token_ids == theirs.token_ids
    assert ours.stats.accepted > theirs.stats.accepted
    ours, theirs = (each.generate(draft_length=2, rule="block", **asked) for each in (llm, lookup))
    assert (ours.token_ids, ours.stats.drafted) == (theirs.token_ids, theirs.stats.drafted)


@pytest.mark.parametrize(
    ("config", "millions", "expected"),
    [
        (("llama", 49152), 1711, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        (("llama", 49152), 135, None),
        (("llama", 32000), 7000, None),
        (("gpt2", 50257), 774, "distilbert/distilgpt2"),
        (("gpt2", 50257), 82, None),
        (("t5", 32128, "gated-gelu"), 783, "google/flan-t5-small"),
        (("t5", 32128, "gated-gelu"), 77, None),
        (("t5", 32128, "relu"), 223, "google-t5/t5-small"),
    ],
)
def test_a_sibling_is_a_much_smaller_relative(config, millions, expected):
    values = dict(zip(("model_type", "vocab_size", "feed_forward_proj"), config, strict=False))
    assert sibling_for(values, millions * 10**6, millions * 2 * 10**6) == expected


@pytest.mark.parametrize(
    ("options", "held"),
    [
        ({}, "Q8_0"),
        ({"weights": "int8"}, "Q8_0"),
        ({"weights": "int4"}, "Q4_0"),
        ({"weights": "int4", "draft_weights": "int8"}, "Q8_0"),
    ],
)
def test_a_draft_is_int8_unless_its_target_has_four_bits(tiny_pairs, options, held):
    assert f"({held})" in leadout.load(*tiny_pairs["llama"], threads=1, **options).draft


def test_an_end_token_that_only_the_tokenizer_names_ends_the_answer(tmp_path):
    folder = write_llama(tmp_path, eos_token_id=0)
    whole = leadout.load(folder, None, threads=1).generate("hello", max_tokens=8).token_ids
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["eos_token"] = Tokenizer.from_folder(folder).vocabulary.tokens[whole[5]]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    result = leadout.load(folder, None, threads=1).generate("hello", max_tokens=8)
    assert result.finish_reason == "stop"
    assert result.token_ids == whole[: len(result.token_ids)]
    assert len(result.token_ids) <= 6

import json
import subprocess
import sys

import pytest
import torch
import transformers

import leadout
from leadout import LeadoutError
from leadout.backends.native.model import NativeModel
from leadout.loading import families, memory
from leadout.loading.families import Family
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from tests.support.edited_models import edit_config, edit_tensor
from tests.support.rig import PROMPT, assert_mixed
from tests.support.tiny_models import write_llama
from tests.support.torch_models import build, disturbed, greedy, save


@pytest.fixture
def neox(tmp_path_factory):
    return save(build("gpt_neox"), tmp_path_factory.mktemp("neox"))


def opened(model, **settings):
    return load_target(model, LoadSettings(threads=1, **settings))[0].model


def test_auto_takes_torch_only_where_native_cannot_and_says_so(tiny_llama, neox, caplog):
    assert opened(tiny_llama, device="cpu").backend == "native"
    assert not caplog.text
    model = opened(neox)
    assert (model.backend, model.weight_format) == ("torch", "F32")
    assert "vary by rounding" in caplog.text


@pytest.mark.parametrize("kind", ["llama", "gpt2", "t5"])
def test_a_native_draft_serves_a_torch_target_on_the_cpu(tiny_pairs, kind):
    target, loader = load_target(tiny_pairs[kind][0], LoadSettings(backend="torch", threads=1))
    drafts = loader.load(tiny_pairs[kind][1])
    assert isinstance(drafts.drafters[-1].model, NativeModel)
    out = leadout.LLM(target, drafts).generate(PROMPT, max_tokens=20, draft_length=3)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    oracle = auto.from_pretrained(tiny_pairs[kind][0])
    assert out.token_ids == greedy(oracle, target.tokenizer.encode(PROMPT), 20)
    assert_mixed(out)


def test_a_torch_draft_serves_a_native_target_unless_native_is_asked_for(tiny_llama, neox):
    out = leadout.load(tiny_llama, neox, threads=1).generate(PROMPT, max_tokens=8, draft_length=2)
    assert out.text == leadout.load(tiny_llama, threads=1).generate(PROMPT, max_tokens=8).text
    assert out.stats.drafted
    with pytest.raises(LeadoutError, match="gpt_neox"):
        leadout.load(tiny_llama, neox, backend="native", threads=1)


def test_weights_stay_as_stored_unless_the_cache_is_f32(tmp_path):
    folder = write_llama(tmp_path, dtype="BF16")
    model = opened(folder, backend="torch")
    assert (model.weight_format, model.trees) == ("BF16", True)
    assert opened(folder, backend="torch", cache="f32").weight_format == "F32"


def test_models_and_a_tokenizer_in_memory_are_taken_as_they_are(neox):
    model, tokenizer = build("gpt_neox"), transformers.AutoTokenizer.from_pretrained(neox)
    llm = leadout.load(model, disturbed(model), tokenizer=tokenizer, threads=1)
    messages = [{"role": "user", "content": "the rain"}]
    out = llm.chat(messages, max_tokens=16, draft_length=3)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert out.token_ids == greedy(model, prompt, 16)
    assert_mixed(out)
    with pytest.raises(LeadoutError, match="tokenizer="):
        leadout.load(model)
    stored = transformers.AutoModelForCausalLM.from_pretrained(neox)
    assert leadout.load(stored).chat(messages, max_tokens=16).text == out.text


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("gpt_neox", {"backend": "native"}),
        ("weights=int8", {"weights": "int8"}),
        ("cache=q8 needs the native", {"cache": "q8"}),
        ("draft_weights=int4", {"draft_weights": "int4"}),
        ("device 'cuda:99'", {"device": "cuda:99"}),
        ("device 'toaster'", {"device": "toaster"}),
        ("device 'cpu:x'", {"device": "cpu:x"}),
    ],
)
def test_an_option_that_the_backend_cannot_honour_is_refused(neox, cause, options):
    with pytest.raises(LeadoutError, match=cause) as error:
        leadout.load(neox, neox, threads=1, **options)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("cause", "change", "options"),
    [
        ("backend=native", lambda model: model, {"backend": "native"}),
        ("weights=int4", lambda model: model, {"weights": "int4"}),
        ("cache=q8 needs the native", lambda model: model, {"cache": "q8"}),
        ("context is 600", lambda model: model, {"context": 600}),
        ("cache=f32", lambda model: model.bfloat16(), {"cache": "f32"}),
        (r"eval\(\)", lambda model: model.train(), {}),
        ("does not write text", lambda model: model.model, {}),
    ],
)
def test_a_model_in_memory_is_refused_rather_than_changed(tiny_llama, cause, change, options):
    with pytest.raises(LeadoutError, match=cause):
        leadout.load(change(build("opt")), tokenizer=tiny_llama, **options)


DAMAGE = {
    "NaN": lambda f: edit_tensor(f, "gpt_neox.final_layer_norm.weight", torch.nan),
    "no tensor gpt_neox.layers.2": lambda f: edit_config(f, num_hidden_layers=3),
    "shape": lambda f: edit_config(f, intermediate_size=65),
    "count of layers": lambda f: edit_config(f, num_hidden_layers=10**7),
    "weights, not the": lambda f: edit_config(f, vocab_size=10**10),
    "cannot load": lambda f: edit_config(f, hidden_size="wide"),
    "does not write text": lambda f: edit_config(f, model_type="vit"),
    "remote code": lambda f: edit_config(f, auto_map={"AutoModel": "own.Model"}),
    "pickle": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_model_is_refused_in_one_line_on_torch(neox, cause):
    DAMAGE[cause](neox)
    with pytest.raises(LeadoutError, match=cause) as error:
        opened(neox)
    assert "\n" not in str(error.value)


def test_a_checkpoint_cannot_point_transformers_at_code_or_other_files(neox):
    edit_config(neox, attn_implementation="own/kernel", transformers_weights="adapter_model.bin")
    (neox / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "."}))
    (neox / "custom_generate").mkdir()
    (neox / "custom_generate/generate.py").write_text("raise SystemExit")
    assert opened(neox).module.config._attn_implementation == "sdpa"


def test_a_model_too_large_for_torch_is_refused_with_both_numbers(neox, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 1000)
    with pytest.raises(LeadoutError, match=r"needs 2\d\d.*but 1.*choose a model"):
        opened(neox)


def test_an_automatic_draft_with_other_tokens_gives_way_to_lookup(
    tiny_llama, tmp_path, monkeypatch, caplog
):
    other = write_llama(tmp_path, vocab_size=280)
    monkeypatch.setattr(families, "FAMILIES", [Family({}, str(other), 1)])
    assert leadout.load(tiny_llama, threads=1).draft == "token recycling and lookup"
    assert "other tokens" in caplog.text
    assert "through text" in leadout.load(tiny_llama, other, threads=1).draft


def test_without_torch_native_runs_and_the_rest_names_the_extra(tiny_llama, neox):
    script = """if True:
        import sys
        sys.modules.update(torch=None, transformers=None)
        import leadout
        leadout.custom_generate
        leadout.load(sys.argv[1], threads=1).generate("a", max_tokens=1)
        for model, device in ((sys.argv[2], None), (sys.argv[1], "mps")):
            try:
                leadout.load(model, device=device)
            except leadout.LeadoutError as error:
                print(error)
    """
    command = [sys.executable, "-c", script, tiny_llama, neox]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [line.endswith("pip install '.[torch]'") for line in lines] == [True, True]

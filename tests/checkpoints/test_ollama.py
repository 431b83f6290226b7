import json

import pytest

import leadout
from leadout.checkpoints import open_checkpoint
from leadout.checkpoints.ollama import installed_ollama_models
from leadout.text import Tokenizer
from leadout.text.gguf_repairs import completed_metadata
from tests.support.gguf_files import write_gguf
from tests.support.gguf_recent_files import write_recent_gguf
from tests.support.ollama_store import Store, manifest
from tests.support.text_samples import trained_sentencepiece
from tests.support.tiny_recent_models import write_granite


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "models"))
    return Store(tmp_path / "models")


@pytest.fixture
def model(store, folder):
    write_gguf(folder, folder / "tiny.gguf")
    return manifest(store.blob((folder / "tiny.gguf").read_bytes()))


@pytest.mark.parametrize(
    ("place", "names"),
    [
        ("manifests/registry.ollama.ai/library/tiny/latest", ["tiny", "tiny:latest", "Tiny"]),
        ("manifests/registry.ollama.ai/me/tiny/1b-q4_K_M", ["me/tiny:1b-q4_k_m"]),
        (
            "manifests-v2/ollama.com/library/tiny/1b",
            ["tiny:1B", "registry.ollama.ai/library/tiny:1b"],
        ),
        ("manifests-v2/hf.co/Me/Tiny-GGUF/Q8_0", ["hf.co/me/tiny-gguf:q8_0"]),
    ],
)
def test_a_model_is_found_in_either_layout_and_any_case(store, model, place, names):
    store.tag(place, model)
    (listed,) = installed_ollama_models()
    assert "library" not in listed
    for name in [*names, listed]:
        assert open_checkpoint(f"ollama:{name}").config["hidden_size"] == 32


def test_of_a_list_of_manifests_the_installed_gguf_is_taken(store, model):
    variants = [
        {"format": "safetensors", "digest": store.blob(b"{}")},
        {"format": "gguf", "digest": "sha256:" + "0" * 64},
        {"format": "gguf", "digest": store.blob(json.dumps(model).encode())},
    ]
    store.tag("manifests-v2/ollama.com/library/tiny/latest", {"manifests": variants})
    store.tag("manifests/registry.ollama.ai/library/tiny/latest", manifest("sha256:" + "0" * 64))
    assert open_checkpoint("ollama:tiny").config["hidden_size"] == 32


def test_bad_names_and_manifests_are_refused(store, refused):
    store.tag("manifests/registry.ollama.ai/library/bad/latest", manifest("sha256:../../elsewhere"))
    refused("ollama:bad:7b", "ollama pull bad:7b")
    refused("ollama:bad", "digest")
    refused("ollama:../tiny", "not an ollama model")


def test_gemma_3_gets_its_chat_template_and_no_stray_spaces():
    oracle, converted = trained_sentencepiece(False)
    converted = converted | {"general.architecture": "gemma3"}
    assert completed_metadata(converted) == converted
    ollamas = {key: value for key, value in converted.items() if "add_space_prefix" not in key}
    tokenizer = Tokenizer.from_gguf(ollamas, "blob")
    assert tokenizer.encode("the cat") == oracle.encode("the cat", add_bos=True)
    roles = {"system": "Be brief.", "user": "Hi ", "assistant": "Hello"}
    messages = [{"role": role, "content": text} for role, text in [*roles.items(), ("user", "Bye")]]
    assert tokenizer.render_chat(messages) == (
        "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n"
        "<start_of_turn>model\nHello<end_of_turn>\n"
        "<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )


@pytest.mark.parametrize(
    ("architecture", "key", "written", "meant"),
    [
        ("gptoss", "pre", "default", "gpt-4o"),
        ("mistral3", "pre", "default", "tekken"),
        ("gemma4", "model", "llama", "gemma4"),
        ("qwen2", "pre", "", "qwen2"),
        ("qwen2", "pre", "deepseek-r1-qwen", "deepseek-r1-qwen"),
        ("llama", "pre", "default", "default"),
    ],
)
def test_a_tokenizer_that_ollama_misnames_is_corrected(architecture, key, written, meant):
    key = f"tokenizer.ggml.{key}"
    assert completed_metadata({"general.architecture": architecture, key: written})[key] == meant


def test_ollamas_parameters_outrank_the_files_own_recommendation(store, model):
    store.tag("manifests/registry.ollama.ai/library/tiny/latest", model)
    assert open_checkpoint("ollama:tiny").sampling_config == {}
    digest = store.blob(b'{"temperature": 0.7, "repeat_penalty": 1.1, "stop": ["x"]}')
    model["layers"].append({"mediaType": "application/vnd.ollama.image.params", "digest": digest})
    store.tag("manifests/registry.ollama.ai/library/tiny/latest", model)
    checkpoint = open_checkpoint("ollama:tiny")
    checkpoint.metadata |= {"general.sampling.temp": 1.0, "general.sampling.top_p": 0.949999988}
    expected = {"temperature": 0.7, "top_p": 0.95, "repetition_penalty": 1.1}
    assert checkpoint.sampling_config == expected


@pytest.fixture
def install(store, tmp_path):
    """Installs a tiny model that has no chat template, with these parts of a Modelfile."""
    file = write_recent_gguf(write_granite(tmp_path / "granite"), tmp_path / "granite.gguf")
    untemplated = file.read_bytes().replace(b"tokenizer.chat_template", b"tokenizer.unused_value_")

    def run(renderer=None, **layers):
        document = manifest(store.blob(untemplated))
        document["config"] = {"digest": store.blob(json.dumps({"renderer": renderer}).encode())}
        for kind, value in layers.items():
            if not isinstance(value, bytes):
                value = (value if isinstance(value, str) else json.dumps(value)).encode()
            kind = f"application/vnd.ollama.image.{kind}"
            document["layers"].append({"mediaType": kind, "digest": store.blob(value)})
        store.tag("manifests/registry.ollama.ai/library/tiny/latest", document)
        return "ollama:tiny"

    return run


HELLO = [{"role": "user", "content": "Hi"}]
TURNS = "{{ range .Messages }}[{{ .Role }}: {{ .Content }}]{{ end }}"


def test_a_modelfiles_template_system_prompt_and_messages_make_the_prompt(install):
    examples = [{"role": "user", "content": "1"}, {"role": "assistant", "content": "2"}]
    name = install(template=TURNS, system="Be {{ brief }}", messages=examples)
    render = open_checkpoint(name).tokenizer().render_chat
    assert render(HELLO) == "[system: Be {{ brief }}][user: 1][assistant: 2][user: Hi]"
    own = [{"role": "system", "content": "Sing"}, *HELLO]
    assert render(own) == "[system: Sing][user: 1][assistant: 2][user: Hi]"
    assert render(HELLO, chat_template="{{ messages[0].content }}") == "Be {{ brief }}"


def test_the_library_chats_with_the_modelfiles_prompt(install):
    llm = leadout.load(install(template=TURNS, system="Be brief"), None, threads=1)
    raw = llm.generate("[system: Be brief][user: Hi]", max_tokens=8)
    assert llm.chat(HELLO, max_tokens=8).token_ids == raw.token_ids


def test_a_base_models_template_counts_as_none(install):
    assert open_checkpoint(install(template="{{ .Prompt }}")).tokenizer().chat_template is None


@pytest.mark.parametrize(
    ("parts", "cause"),
    [({"renderer": "cogito"}, "cogito, exists only in"), ({"template": "{{ if"}, "not closed")],
)
def test_a_chat_format_that_cannot_be_built_is_an_error_and_never_raw(install, parts, cause):
    tokenizer = open_checkpoint(install(**parts)).tokenizer()
    with pytest.raises(leadout.LeadoutError, match=f"{cause}.*--chat-template"):
        tokenizer.render_chat(HELLO)


def test_a_modelfiles_stop_strings_end_the_answer(install):
    llm = leadout.load(install(), None, threads=1)
    letters = {"logit_bias": dict.fromkeys(llm.encode("abcd"), 50), "max_tokens": 30}
    settings = letters | {"temperature": 2, "seed": 1}
    whole = llm.generate("x", **settings).text
    llm = leadout.load(install(params={"stop": [whole[9:12]]}), None, threads=1)
    cut = llm.generate("x", **settings)
    assert (cut.text, cut.finish_reason) == (whole[: whole.index(whole[9:12])], "stop")
    assert llm.generate("x", ignore_eos=True, **settings).text == whole
    assert llm.generate("x", regex=whole).text == whole


def test_every_part_of_a_modelfile_changes_the_digest(install):
    parts = {"template": TURNS, "system": "a", "messages": HELLO, "params": {}, "renderer": "b"}
    variants = [{}, *({name: value} for name, value in parts.items())]
    assert len({open_checkpoint(install(**each)).digest for each in variants}) == len(variants)


def test_a_modelfiles_draft_drafts(install, tmp_path):
    name = install(draft=(tmp_path / "granite.gguf").read_bytes())
    llm = leadout.load(name, threads=1)
    assert "sha256-" in llm.draft
    assert llm.generate("x", max_tokens=12, draft_length=2).stats.accepted > 0


def test_damaged_messages_are_refused(install, refused):
    refused(install(messages="[1]"), "not a list of messages")


@pytest.mark.parametrize("name", ["tiny", "tiny:latest"])
def test_a_name_without_the_prefix_is_told_to_add_it(install, refused, name):
    install()
    refused(name, f"has installed; write ollama:{name}")
    refused("absent:7b", "`ollama pull absent:7b` and write ollama:absent:7b")

import hashlib
import json

import pytest

from leadout.checkpoints import open_checkpoint
from leadout.checkpoints.ollama import completed_metadata, installed_ollama_models
from leadout.text import Tokenizer
from tests.gguf_files import write_gguf
from tests.text.samples import trained_sentencepiece


class Store:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir(parents=True)

    def blob(self, data):
        digest = hashlib.sha256(data).hexdigest()
        (self.root / "blobs" / f"sha256-{digest}").write_bytes(data)
        return f"sha256:{digest}"

    def tag(self, place, document):
        (self.root / place).parent.mkdir(parents=True, exist_ok=True)
        (self.root / place).write_text(json.dumps(document))


def manifest(digest):
    return {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": digest}]}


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
    tokenizer = Tokenizer.from_gguf(completed_metadata(ollamas), "blob")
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
    checkpoint._metadata |= {"general.sampling.temp": 1.0, "general.sampling.top_p": 0.949999988}
    expected = {"temperature": 0.7, "top_p": 0.95, "repetition_penalty": 1.1}
    assert checkpoint.sampling_config == expected

import pytest
import tokenizers
from hypothesis import given, settings
from tokenizers import decoders
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from leadout.errors import LeadoutError
from leadout.text import Tokenizer
from tests.support.text_samples import (
    FLAN,
    GPT2,
    SMOLLM,
    T5,
    edit_json,
    hub_folder,
    marked_texts,
    texts,
    trained_sentencepiece,
)

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("name", [SMOLLM, GPT2, T5, FLAN])
def test_ids_and_text_equal_transformers(name):
    ours = Tokenizer.from_folder(hub_folder(name))
    # AutoTokenizer rebuilds SmolLM2 as GPT-2 and loses the digit splitting in its tokenizer.json.
    reader = PreTrainedTokenizerFast if name == SMOLLM else AutoTokenizer
    oracle = reader.from_pretrained(hub_folder(name))
    assert ours.size == len(oracle)
    assert (ours.bos_id, ours.eos_id) == (oracle.bos_token_id, oracle.eos_token_id)

    @settings(derandomize=True, deadline=None, max_examples=150)
    @given(marked_texts)
    def check(text):
        for special in (False, True):
            ids = ours.encode(text, special_tokens=special)
            assert ids == oracle.encode(text, add_special_tokens=special)
        assert ours.decode(ids) == oracle.backend_tokenizer.decode(ids)

    check()


def test_llama_style_decoder_restores_the_text(tmp_path):
    oracle, metadata = trained_sentencepiece()
    vocabulary = {token: n for n, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.save(str(tmp_path / "tokenizer.json"))
    ours = Tokenizer.from_folder(tmp_path)

    @settings(derandomize=True, deadline=None)
    @given(texts)
    def check(text):
        assert ours.decode(oracle.encode(text)) == text

    check()


def test_stored_truncation_and_padding_are_ignored(folder, tiny):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.enable_truncation(4)
    backend.enable_padding(length=64)
    backend.save(str(folder / "tokenizer.json"))
    assert Tokenizer.from_folder(folder).encode("1234567") == tiny.encode("1234567")


def test_tokens_listed_only_in_the_config_are_added(folder):
    listed = {"300": {"content": "<think>", "special": False}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=listed, eos_token="<end>")
    tokenizer = Tokenizer.from_folder(folder)
    assert tokenizer.encode("<think><end>") == [300, 301]
    assert (tokenizer.eos_id, tokenizer.decode([300, 301])) == (301, "<think>")


def test_special_tokens_map_names_the_end_token(folder):
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "<|endoftext|>"}}')
    assert Tokenizer.from_folder(folder).eos_id == 0


def test_template_files_are_found(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    assert Tokenizer.from_folder(folder).chat_template is None
    (folder / "chat_template.json").write_text('{"chat_template": "json"}')
    assert Tokenizer.from_folder(folder).chat_template == "json"
    (folder / "chat_template.jinja").write_text("jinja")
    assert Tokenizer.from_folder(folder).chat_template == "jinja"


def test_named_templates_are_chosen_by_tools_or_by_name(folder):
    named = {"default": "plain", "tool_use": "{{ tools | length }}", "rag": "documents"}
    listed = [{"name": name, "template": text} for name, text in named.items()]
    edit_json(folder / "tokenizer_config.json", chat_template=listed)
    tokenizer = Tokenizer.from_folder(folder)
    assert tokenizer.render_chat(HELLO) == "plain"
    assert tokenizer.render_chat(HELLO, tools=[{}]) == "1"
    assert tokenizer.render_chat(HELLO, chat_template="rag") == "documents"


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer.json", None, "missing"),
        ("tokenizer.json", b'{"version": "1.', "damaged"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("tokenizer_config.json", b"[]", "damaged"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"x": 1}}', "damaged"),
        ("tokenizer_config.json", b'{"chat_template": [1]}', "damaged"),
        ("special_tokens_map.json", b"{", "damaged"),
        ("chat_template.jinja", b"\xff", "UTF-8"),
    ],
)
def test_a_bad_file_is_named_in_one_line(folder, file, content, cause):
    (folder / file).unlink(missing_ok=True)
    if content is not None:
        (folder / file).write_bytes(content)
    with pytest.raises(LeadoutError, match=rf"\A.*{file} .*{cause}.*\Z"):
        Tokenizer.from_folder(folder)


def test_other_decoders_are_refused_by_name(folder):
    decoder = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    edit_json(folder / "tokenizer.json", decoder=decoder)
    with pytest.raises(LeadoutError, match="WordPiece"):
        Tokenizer.from_folder(folder)

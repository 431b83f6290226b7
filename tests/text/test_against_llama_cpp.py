"""Real vocabularies and chat templates, from llama.cpp's checkout."""

import json
import random

import gguf
import pytest

from leadout.checkpoints.gguf_header import read_header
from leadout.text import Tokenizer
from leadout.text.gguf_pre_tokenizers import PRE_TOKENIZERS

pytestmark = pytest.mark.oracle

VOCABULARIES = ["gemma-4", "gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35"]
VOCABULARIES += ["refact", "starcoder"]
SEPARATOR = "\n__ggml_vocab_test__\n"
PIECES = [*" \n\t\r/.,'_-()é7", "  ", "\n\n", "2015", "the", "Java", "HTTP", "'s", "'RE", "'ll"]
PIECES += ["e\u0301", "नमस्ते", "สวัสดี", "Привет", "中文", "🦙", "²", "\u00a0", "</s>", "<div>"]
TEMPLATES = [
    "HuggingFaceTB-SmolLM3-3B",
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3-Coder",
    "Qwen3.5-4B",
    "google-gemma-4-31B-it",
    "ibm-granite-granite-3.3-2B-Instruct",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "openai-gpt-oss-120b",
]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Où <?>"}}}
FUNCTION = {"name": "weather", "description": "Today's weather", "parameters": PARAMETERS}
CALL = {"name": "weather", "arguments": {"city": "Zürich"}}
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hello\n"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Is it raining in Zürich?"},
]
TOOL_TURNS = [
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "call12345", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "call12345", "name": "weather", "content": json.dumps([1])},
]
CHATS = {
    "one message": (TALK[1:2], None),
    "several turns": (TALK, None),
    "a tool call": (TALK + TOOL_TURNS, [{"type": "function", "function": FUNCTION}]),
}


def tokenizer_of(file):
    return Tokenizer.from_gguf(read_header(file).metadata, str(file))


def mixed_texts():
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=rng.randint(1, 12))) for _ in range(1000)]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_a_vocabulary_gives_the_expected_ids(llama_cpp_tools, name):
    file = llama_cpp_tools.checkout / f"models/ggml-vocab-{name}.gguf"
    tokenizer = tokenizer_of(file)
    inputs = file.with_suffix(".gguf.inp").read_bytes().decode()
    texts = inputs.removesuffix(SEPARATOR).split(SEPARATOR)
    lines = file.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    for text, line in zip(texts, lines, strict=True):
        ids = tokenizer.encode(text, special_tokens=False)
        assert ids == [*map(int, line.split())], text
    texts = mixed_texts()
    for text, expected in zip(texts, llama_cpp_tools.tokenize(file, texts), strict=True):
        assert tokenizer.encode(text) == expected, text


@pytest.mark.parametrize("pre", PRE_TOKENIZERS)
def test_a_pre_tokenizer_splits_as_llama_cpps_does(llama_cpp_tools, pre, tmp_path):
    """On Llama 3's vocabulary, as the checkout has none of their own for most."""
    source = read_header(llama_cpp_tools.checkout / "models/ggml-vocab-llama-bpe.gguf").metadata
    writer = gguf.GGUFWriter(file := tmp_path / "vocabulary.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_bos_token_id(source["tokenizer.ggml.bos_token_id"])
    for key in ("tokens", "merges", "token_type"):
        writer.add_array(f"tokenizer.ggml.{key}", source[f"tokenizer.ggml.{key}"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    tokenizer, texts = tokenizer_of(file), mixed_texts()
    for text, expected in zip(texts, llama_cpp_tools.tokenize(file, texts), strict=True):
        assert tokenizer.encode(text) == expected, text


@pytest.mark.parametrize("chat", CHATS)
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_template_renders_as_in_transformers(llama_cpp_dir, folder, tiny, name, chat):
    transformers = pytest.importorskip("transformers")
    template = (llama_cpp_dir / f"models/templates/{name}.jinja").read_text()
    messages, tools = CHATS[chat]
    if "SmolLM3" in name:
        tools = None  # this early version of its template never reads them, which we refuse
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=True
    )
    assert tiny.render_chat(messages, tools=tools, chat_template=template) == expected

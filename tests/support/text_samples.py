"""Tokenizers and awkward texts for the text tests."""

import functools
import io
import json
import random
from pathlib import Path

import sentencepiece
from huggingface_hub import hf_hub_download
from hypothesis import strategies as st

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"
FLAN = "google/flan-t5-small"

FRAGMENTS = [
    *(
        "the",
        " cat",
        "Hello",
        "I'm",
        "DON'T",
        "a",
        "b",
        "ab",
        "aaa",
        "1",
        "2024",
        "3.14",
        "?!",
        ".",
    ),
    *(
        " ",
        "  ",
        "    ",
        "\n",
        "\n\n",
        "\t",
        "\r\n",
        "\xa0",
        "é",
        "e\u0301",
        "ﬁ",
        "日本語",
        "🙂",
        "👩‍👩‍👧",
    ),
]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
marked_texts = st.lists(
    st.sampled_from([*FRAGMENTS, "<|endoftext|>", "<|im_end|>", "</s>", "<extra_id_0>"]),
    max_size=12,
).map("".join)


@functools.cache
def hub_folder(name: str) -> Path:
    for file in ("config.json", "tokenizer_config.json"):
        hf_hub_download(name, file)
    return Path(hf_hub_download(name, "tokenizer.json")).parent


def byte_level_metadata(folder: Path, pre: str) -> dict:
    """The GGUF keys that a converter writes for this folder."""
    stored = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary = stored["model"]["vocab"]
    special = {token["id"] for token in stored["added_tokens"]}
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": sorted(vocabulary, key=vocabulary.get),
        "token_type": [3 if n in special else 1 for n in range(len(vocabulary))],
        "merges": [m if isinstance(m, str) else " ".join(m) for m in stored["model"]["merges"]],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@functools.cache
def trained_sentencepiece(space_prefix: bool = True):
    """A small BPE model with byte fallback, set up as Llama's is, and its GGUF keys."""
    words = [fragment for fragment in FRAGMENTS if fragment.isascii() and fragment.isprintable()]
    rng = random.Random(0)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=("".join(rng.choices(words, k=10)) for _ in range(300)),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        num_threads=1,
        minloglevel=2,
    )
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(oracle.vocab_size())
    keys = {
        "model": "llama",
        "tokens": [oracle.id_to_piece(n) for n in ids],
        "scores": [oracle.get_score(n) for n in ids],
        "token_type": [2, 3, 3] + [6 if oracle.is_byte(n) else 1 for n in ids[3:]],
        "add_space_prefix": space_prefix,
    }
    return oracle, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))

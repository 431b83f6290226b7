"""A small byte-level BPE tokenizer, to go with tiny random models."""

import itertools
import json
import random
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for turn in messages %}"
    "<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path, size: int = 300, shuffle_seed: int | None = None) -> None:
    """Save a tokenizer of exactly `size` tokens. `shuffle_seed` permutes the ordinary ids."""
    if size < 260:
        raise ValueError("size must be at least 260: the special tokens, 256 bytes and a merge")
    letters = "etaoinshrdlucmfwypvbgkqjxz"
    words = (
        "".join(word) for n in itertools.count(1) for word in itertools.product(letters, repeat=n)
    )
    pairs = ((word, letter) for word in words for letter in letters)
    merges = list(itertools.islice(pairs, size - 256 - len(SPECIAL_TOKENS)))
    ordinary = sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in merges]
    if shuffle_seed is not None:
        random.Random(shuffle_seed).shuffle(ordinary)

    vocabulary = {token: id_ for id_, token in enumerate(SPECIAL_TOKENS + ordinary)}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config), encoding="utf-8")

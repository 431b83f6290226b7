import json
import random
from dataclasses import replace

import pytest

from leadout.errors import PromptTooLongError
from leadout.text import Tokenizer, segments
from tests.support.text_samples import FRAGMENTS, SMOLLM, T5, hub_folder, trained_sentencepiece

MARKERS = ["<|im_start|>", "<|im_end|>", "<s>", "</s>", "<extra_id_0>"]


def counting(tokenizer):
    """A copy, and the list of the texts that it tokenizes."""
    texts, parts = [], tokenizer._parts

    def encode(text, special_tokens):
        texts.append(text)
        return parts.encode(text, special_tokens)

    return Tokenizer(replace(parts, encode=encode)), texts


def conversation(turns):
    return "".join(f"<|im_start|>user\n{n} {'rain ' * 60}<|im_end|>\n" for n in range(turns))


def assert_exact(tokenizer, monkeypatch):
    monkeypatch.setattr(segments, "MIN_CHARS", 1)
    rng, words = random.Random(0), [*FRAGMENTS, *MARKERS * 6, *"\u0338x< " * 3]
    for _ in range(400):
        text = "".join(rng.choices(words, k=8))
        with tokenizer.segments.reusing(None):
            found = tokenizer.encode(text, special_tokens=False)
        assert found == tokenizer.encode(text, special_tokens=False), text


@pytest.mark.parametrize("name", [SMOLLM, T5, "gguf"])
def test_segments_give_the_ids_of_the_whole_text(name, monkeypatch):
    if name == "gguf":
        tokenizer = Tokenizer.from_gguf(trained_sentencepiece()[1], name)
    else:
        tokenizer = Tokenizer.from_folder(hub_folder(name))
    assert_exact(tokenizer, monkeypatch)
    assert any(
        text.startswith("<") and "<" not in text[1:] for _, text in tokenizer.segments._entries
    )


@pytest.mark.parametrize(
    ("flags", "other"),
    [
        ({"lstrip": True}, None),
        ({"rstrip": True}, None),
        ({"single_word": True}, None),
        ({"normalized": True}, None),
        ({}, "x<|im"),
        ({}, "x<|im_end|> "),
    ],
    ids=str,
)
def test_tokens_that_depend_on_their_neighbours_change_no_id(folder, monkeypatch, flags, other):
    path = folder / "tokenizer.json"
    stored = json.loads(path.read_text(encoding="utf-8"))
    added = [token | flags for token in stored["added_tokens"]]
    added += [added[0] | {"id": 300, "content": other, "special": False}] if other else []
    vocabulary, merges = stored["model"]["vocab"], stored["model"]["merges"]
    vocabulary["Ġ<"] = vocabulary.pop("".join(merges.pop()))  # a merge that a wrong cut would undo
    merges.append(["Ġ", "<"])
    path.write_text(json.dumps(stored | {"added_tokens": added, "normalizer": {"type": "NFC"}}))
    assert_exact(Tokenizer.from_folder(folder), monkeypatch)


def test_only_new_messages_are_tokenized_and_only_the_same_salt_shares_them(tiny):
    tokenizer, texts = counting(tiny)

    def characters(text, salt):
        texts.clear()
        with tokenizer.segments.reusing(salt):
            ids = tokenizer.encode(text, special_tokens=False, limit=2**16)
        assert ids == tiny.encode(text, special_tokens=False)
        return sum(map(len, texts))

    assert len(conversation(300)) <= characters(conversation(300), "a") < len(conversation(310))
    assert characters(conversation(301), "a") < len(conversation(2))
    assert characters(conversation(301), "b") == len(conversation(301))


def test_a_conversation_far_over_the_limit_is_not_tokenized_to_its_end(tiny):
    (tokenizer, texts), text = counting(tiny), conversation(2000)
    with tokenizer.segments.reusing(None), pytest.raises(PromptTooLongError):
        tokenizer.encode(text, special_tokens=False, limit=512)
    assert sum(map(len, texts)) < len(text) / 4


def test_the_least_recently_used_segments_make_room(tiny, monkeypatch):
    monkeypatch.setattr(segments, "MAX_BYTES", 4000)
    tokenizer, texts = counting(tiny)
    first, second, third = (letter * 300 for letter in "123")
    with tokenizer.segments.reusing(None):
        for text in first, second, first, third, first, second:
            tokenizer.encode(text, special_tokens=False)
    assert texts == [first, second, third, second]

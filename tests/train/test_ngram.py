import random
from collections import Counter

import numpy as np
import pytest

from leadout import LeadoutError
from leadout.checkpoints import open_checkpoint
from leadout.speculation.drafters.ngram import load_table
from leadout.train import ngram
from leadout.train.ngram import train_ngram
from tests.support.tiny_models import write_llama

TEXT = " ".join(random.Random(0).choices(["tea", "at", "ten", "é", "to\n"], k=300)) + "!"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"))


def train(model, folder, text=TEXT, encoding="utf-8", **options):
    (folder / "text").write_text(text, encoding)
    return train_ngram(str(model), folder / "text", folder / "table", **options)


@pytest.mark.parametrize("text", [TEXT, "a?"], ids=["long", "shorter than the order"])
@pytest.mark.parametrize("order", [1, 2, 3, 8])
def test_counts_are_those_after_the_longest_known_context(model, tmp_path, order, text):
    summary = train(model, tmp_path, text, order=order)
    tokenizer = open_checkpoint(model).tokenizer()
    tokens = tokenizer.encode(text, special_tokens=False)
    followers = {}
    for end, token in enumerate(tokens):
        for length in range(min(order, end + 1)):
            followers.setdefault(tuple(tokens[end - length : end]), Counter())[token] += 1
    assert (summary.tokens, summary.contexts) == (len(tokens), len(followers))
    assert summary.bytes == (tmp_path / "table").stat().st_size

    table, rng = load_table(tmp_path / "table", tokenizer), random.Random(1)
    seen = [tokens[:end] for end in range(0, len(tokens), 7)]
    for context in [*seen, tokens, [299, 5000], *(rng.choices(tokens, k=9) for _ in range(50))]:
        ends = (tuple(context[start:]) for start in range(len(context) + 1))
        expected = next(followers[end] for end in ends if end in followers)
        counts = np.exp(table.log_counts(context)).round()
        assert {token: counts[token] for token in counts.nonzero()[0]} == expected


def test_pieces_and_encodings_leave_the_table_the_same(model, tmp_path, monkeypatch):
    train(model, tmp_path)
    whole = (tmp_path / "table").read_bytes()
    monkeypatch.setattr(ngram, "PIECE_CHARS", 16)
    train(model, tmp_path, TEXT.replace("\n", "\r\n"), "utf-16")
    assert (tmp_path / "table").read_bytes() == whole


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"order": order}, "from 1 to 8") for order in (0, 9, 2.0, True)),
        ({"text": ""}, "no text"),
        ({"text": " \n"}, "no text"),
        ({"text": "a" * 5001}, "limit of 5,000"),
    ],
)
def test_bad_input_is_refused_and_the_old_table_kept(model, tmp_path, monkeypatch, options, cause):
    monkeypatch.setattr(ngram, "MAX_TEXT_BYTES", 5000)
    (tmp_path / "table").write_text("old")
    with pytest.raises(LeadoutError, match=cause):
        train(model, tmp_path, **options)
    assert (tmp_path / "table").read_text() == "old"


def test_the_table_never_overwrites_its_text(model, tmp_path):
    (path := tmp_path / "text").write_text("tea")
    with pytest.raises(LeadoutError, match="overwrite"):
        train_ngram(str(model), path, path)
    assert path.read_text() == "tea"

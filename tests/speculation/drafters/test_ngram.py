import zlib
from pathlib import Path

import numpy as np
import pytest

import leadout
from leadout.speculation.drafters.ngram import load_table
from leadout.text import Tokenizer
from leadout.train.ngram import train_ngram
from tests.support.tiny_models import write_llama
from tests.support.tiny_tokenizer import write_tokenizer

# Order 3, from the text "1213124". Never write it anew: users have such files.
VERSION_1 = Path(__file__).with_name("version-1.ngram")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_folder(model)


def test_a_version_1_table_opens(tokenizer):
    table = load_table(VERSION_1, tokenizer)

    def after(text):
        counts = np.exp(table.log_counts(tokenizer.encode(text))).round()
        return {tokenizer.decode([token]): counts[token] for token in counts.nonzero()[0]}

    assert after("31") == {"2": 1}
    assert after("91") == {"2": 2, "3": 1}
    assert after("24") == {"1": 3, "2": 2, "3": 1, "4": 1}


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_table_drafts_and_leaves_the_text_the_same(model, tmp_path, temperature):
    letters = leadout.load(model, None, threads=1).encode("1234")
    settings = {"logit_bias": dict.fromkeys(letters, 50), "temperature": temperature, "seed": 1}
    settings |= {"max_tokens": 60, "frequency_penalty": 0.5}
    plain = leadout.load(model, None, threads=1).generate("12", **settings)
    (tmp_path / "text").write_text(plain.text)
    train_ngram(str(model), tmp_path / "text", tmp_path / "any name")
    llm = leadout.load(model, str(tmp_path / "any name"), threads=1)
    out = llm.generate("12", draft_length=3, **settings)
    assert "2-gram table" in llm.draft
    assert out.token_ids == plain.token_ids
    assert 0 < out.stats.accepted < out.stats.drafted


def test_every_cut_and_every_changed_byte_is_refused(tokenizer, tmp_path):
    data, path = VERSION_1.read_bytes(), tmp_path / "table"
    for at in range(len(data)):
        for broken in data[:at], data[:at] + bytes([data[at] ^ 0x81]) + data[at + 1 :]:
            path.write_bytes(broken)
            with pytest.raises(leadout.LeadoutError, match=r"damaged|format version"):
                load_table(path, tokenizer)


@pytest.mark.parametrize(
    ("at", "value", "cause"),
    [(16, 2, "version 2; upgrade"), (20, 9, "damaged"), (122, 9, "damaged")],
)
def test_a_right_checksum_excuses_no_version_order_or_token(model, tmp_path, at, value, cause):
    data = bytearray(VERSION_1.read_bytes()[:-4])
    data[at] = value
    (tmp_path / "table").write_bytes(data + zlib.crc32(data).to_bytes(4, "little"))
    with pytest.raises(leadout.LeadoutError, match=cause):
        leadout.load(model, tmp_path / "table", threads=1)


def test_a_table_of_another_tokenizer_is_refused(tmp_path):
    write_tokenizer(tmp_path, shuffle_seed=1)
    with pytest.raises(leadout.LeadoutError, match="another tokenizer"):
        load_table(VERSION_1, Tokenizer.from_folder(tmp_path))

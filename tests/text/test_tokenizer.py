import pytest

from leadout.errors import LeadoutError
from leadout.text import Tokenizer
from tests.support.text_samples import edit_json
from tests.support.tiny_tokenizer import write_tokenizer


@pytest.mark.parametrize("length", [10**8, 200_000])
def test_a_text_that_cannot_fit_is_refused_with_the_limit(tiny, length):
    with pytest.raises(LeadoutError, match=f"{length:,} characters.*512 tokens"):
        tiny.encode("x" * length, limit=512)


def test_a_long_text_that_just_fits_is_tokenized_whole(tiny):
    text = "a" + "ee" * 70_000
    ids = tiny.encode(text)
    assert tiny.encode(text, limit=len(ids)) == ids


def test_a_lone_surrogate_is_refused(tiny):
    with pytest.raises(LeadoutError, match=r"surrogate \(U\+D83D\) at character 2"):
        tiny.encode("ab\ud83d")


def test_special_and_unknown_ids_decode_to_nothing(tiny):
    assert tiny.decode([1, *tiny.encode("hi"), -1, 300, 2**70, 2]) == "hi"
    assert [tiny.token_text(n) for n in (2, *tiny.encode(" "), 300)] == ["<|im_end|>", " ", ""]


@pytest.mark.parametrize("options", [{"shuffle_seed": 1}, {"size": 301}])
def test_different_ordinary_tokens_are_detected(tiny, tmp_path, options):
    write_tokenizer(tmp_path, **options)
    other = Tokenizer.from_folder(tmp_path)
    assert not tiny.same_tokens(other)
    assert not other.same_tokens(tiny)
    assert tiny.fingerprint != other.fingerprint


@pytest.mark.parametrize(("count", "same"), [(0, True), (4, True), (1000, False)])
def test_only_a_few_added_tokens_may_be_unshared(tiny, folder, count, same):
    added = [f"<extra {n}>" for n in range(count)]
    edit_json(folder / "tokenizer_config.json", additional_special_tokens=added)
    other = Tokenizer.from_folder(folder)
    assert other.size == 300 + count
    assert tiny.same_tokens(other) == other.same_tokens(tiny) == same

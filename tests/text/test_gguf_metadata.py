import pytest
from hypothesis import given, settings

from leadout.errors import LeadoutError
from leadout.text import Tokenizer
from leadout.text.sentencepiece_bpe import merge_by_score
from tests.support.text_samples import (
    GPT2,
    SMOLLM,
    byte_level_metadata,
    hub_folder,
    marked_texts,
    texts,
    trained_sentencepiece,
)


def load(metadata, **changes):
    changed = metadata | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    return Tokenizer.from_gguf(changed, "model.gguf")


@pytest.mark.parametrize(("name", "pre"), [(SMOLLM, "smollm"), (GPT2, "gpt-2")])
def test_byte_level_equals_the_folder_form(name, pre):
    oracle = Tokenizer.from_folder(hub_folder(name))
    ours = load(byte_level_metadata(hub_folder(name), pre))
    assert ours.same_tokens(oracle)
    assert ours.fingerprint == oracle.fingerprint

    @settings(derandomize=True, deadline=None, max_examples=200)
    @given(marked_texts)
    def check(text):
        ids = ours.encode(text)
        assert ids == oracle.encode(text)
        assert ours.decode(ids) == oracle.decode(ids)

    check()


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", ["2015", "Java", "Script", " 1"]),
        ("default", ["201", "5", "Java", "Script", " ", "1"]),
        ("llama-bpe", ["201", "5", "Java", "Script", " ", "1"]),
        ("qwen2", [*"2015", "Java", "Script", " ", "1"]),
        ("tekken", [*"2015", "Java", "Script", " ", "1"]),
        ("pixtral", [*"2015", "Java", "Script", " ", "1"]),
        ("qwen35", [*"2015", "Java", "Script", " ", "1"]),
        ("smaug-bpe", ["201", "5", "Java", "Script", " ", "1"]),
        ("falcon3", ["201", "5", "Java", "Script", " ", "1"]),
        ("gpt-4o", ["201", "5", "Java", "Script", " ", "1"]),
    ],
)
def test_each_pre_tokenizer_groups_digits_its_own_way(pre, pieces):
    tokenizer = load(byte_level_metadata(hub_folder(GPT2), pre))
    ids = tokenizer.encode("2015JavaScript 1", special_tokens=False)
    assert [tokenizer.token_text(n) for n in ids] == pieces


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_equals_the_original(space_prefix):
    oracle, metadata = trained_sentencepiece(space_prefix)
    ours = load(metadata)

    @settings(derandomize=True, deadline=None, max_examples=200)
    @given(texts)
    def check(text):
        ids = ours.encode(text)
        assert ids == oracle.encode(text, add_bos=True)
        assert ours.decode(ids) == text

    check()


def test_a_file_that_names_no_pre_tokenizer_is_refused(folder):
    metadata = byte_level_metadata(folder, "default")
    del metadata["tokenizer.ggml.pre"]
    with pytest.raises(LeadoutError, match=r"model\.gguf is too old to name its pre-tokenizer"):
        load(metadata)


@pytest.mark.parametrize("written", [{}, {"tokenizer.ggml.pre": "default"}])
def test_an_old_llama_3_file_is_split_as_llama_3(folder, written):
    metadata = byte_level_metadata(folder, "llama-bpe") | {"general.architecture": "llama"}
    metadata["tokenizer.ggml.tokens"] = [
        *metadata["tokenizer.ggml.tokens"],
        "<|begin_of_text|>",
        "<|eot_id|>",
    ]
    metadata["tokenizer.ggml.bos_token_id"] = len(metadata["tokenizer.ggml.tokens"]) - 2
    metadata.pop("tokenizer.ggml.token_type", None)
    metadata.pop("tokenizer.ggml.add_bos_token", None)
    expected = load(metadata).encode("it's 2015")
    del metadata["tokenizer.ggml.pre"]
    assert load(metadata | written).encode("it's 2015") == expected
    other = metadata | {"tokenizer.ggml.pre": "default", "general.architecture": "granite"}
    assert load(other).encode("it's 2015") != expected


def test_gemma_4_merges_across_words_but_not_lines():
    tokens = ["<bos>", "a", "▁", "\n", "\n\n", "a▁", "a▁a", "a\n", "<0xC3>", "<0xA9>"]
    merges = ["a \n", "a ▁", "a▁ a"]
    tokenizer = load(
        {}, model="gemma4", tokens=tokens, merges=merges, bos_token_id=0, add_bos_token=False
    )
    assert tokenizer.encode("a a\n\né") == [0, 6, 4, 8, 9]
    assert tokenizer.decode([2, 6, 4, 8, 9]) == " a a\n\né"


@pytest.mark.parametrize("adds", [True, False])
def test_a_prompt_with_its_own_start_token_gets_no_second(adds):
    oracle, metadata = trained_sentencepiece()
    tokenizer = load(metadata, add_bos_token=adds)
    assert tokenizer.encode("<s>the") == [1, *oracle.encode("the")]
    for special_tokens in (True, False):  # what the text itself repeats is kept
        assert tokenizer.encode("<s><s>", special_tokens=special_tokens) == [1, 1]


def test_renamed_reserved_tokens_leave_two_tokenizers_the_same(folder):
    def ending_in(*added):
        metadata = byte_level_metadata(folder, "gpt-2")
        metadata["tokenizer.ggml.tokens"] += added
        metadata["tokenizer.ggml.token_type"] += [3] * len(added)
        return load(metadata)

    older = ending_in("<|reserved_special_token_0|>", "<|reserved_special_token_1|>", "<|eot_id|>")
    newer = ending_in("<|python_tag|>", "<|reserved_special_token_0|>", "<|eot_id|>")
    assert older.same_tokens(newer)
    assert newer.same_tokens(older)
    assert not newer.same_tokens(ending_in("<|eot_id|>", "<|image|>", "<|python_tag|>"))


def test_equal_scores_merge_from_the_left():
    assert list(merge_by_score("abc", {"bc": -1.0, "ab": -1.0})) == ["ab", "c"]
    assert list(merge_by_score("abc", {"bc": 0.0, "ab": -1.0})) == ["a", "bc"]


def test_text_after_a_control_token_gets_its_own_space():
    oracle, metadata = trained_sentencepiece()
    ids = load(metadata, add_bos_token=False, add_eos_token=True).encode("<s>the</s>cat")
    assert ids == [1, *oracle.encode("the"), 2, *oracle.encode("cat"), 2]


def test_gemmas_turn_markers_stay_whole_when_a_converter_calls_them_plain():
    oracle, trained = trained_sentencepiece(False)
    extra = {
        "tokens": ["<start_of_turn>", "<end_of_turn>"],
        "scores": [0.0] * 2,
        "token_type": [1] * 2,
    }
    tokenizer = load(
        trained, **{k: [*trained[f"tokenizer.ggml.{k}"], *v] for k, v in extra.items()}
    )
    ids = tokenizer.encode("<start_of_turn>the<end_of_turn>", special_tokens=False)
    assert ids == [tokenizer.size - 2, *oracle.encode("the"), tokenizer.size - 1]
    assert tokenizer.decode(ids) == "the"


def test_padding_entries_are_not_tokens(folder, tiny):
    metadata = byte_level_metadata(folder, "gpt-2") | {"tokenizer.chat_template": "{{ 1 }}"}
    metadata["tokenizer.ggml.tokens"] += [f"[PAD{n}]" for n in range(300, 320)]
    metadata["tokenizer.ggml.token_type"] += [5] * 20
    padded = load(metadata)
    assert (padded.size, padded.decode([310]), padded.chat_template) == (300, "", "{{ 1 }}")
    assert padded.same_tokens(tiny)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model": "bert"}, "'bert'"),
        ({"pre": "falcon"}, "'falcon'"),
        ({"tokens": None}, "tokens"),
        ({"tokens": [1]}, "tokens"),
        ({"token_type": [1]}, "token_type"),
        ({"merges": ["no such"]}, "merges"),
        ({"add_bos_token": True, "bos_token_id": 999}, "bos_token_id"),
    ],
)
def test_bad_metadata_is_refused_by_name(folder, changes, named):
    with pytest.raises(LeadoutError, match=f"model.gguf.*{named}"):
        load(byte_level_metadata(folder, "gpt-2"), **changes)

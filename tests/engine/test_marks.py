import pytest

from leadout import Chunk
from leadout.engine.marks import Marker
from leadout.text import Tokenizer


@pytest.fixture
def tokenizer(tiny_llama):
    return Tokenizer.from_folder(tiny_llama)  # it spells an emoji as four tokens


def test_a_rejected_emoji_is_whole(tokenizer):
    chunk = Chunk("A", tokenizer.encode("A"), rejected_ids=tuple(tokenizer.encode("😀")))
    assert Marker(tokenizer).add(chunk) == [("rejected", "😀"), ("corrected", "A")]


def test_drafts_that_part_from_the_answer_inside_an_emoji_show_both_characters(tokenizer):
    written, drafted, marker = tokenizer.encode("😀"), tokenizer.encode("😎"), Marker(tokenizer)
    assert marker.add(Chunk("", written[:2], accepted=1)) == []
    last = Chunk("😀", written[2:], accepted=1, rejected_ids=tuple(drafted[3:]))
    assert marker.add(last) == [("rejected", "😎"), ("corrected", "😀")]


def test_drafts_that_end_inside_a_character_end_in_an_ellipsis(tokenizer):
    chunk = Chunk("A", tokenizer.encode("A"), rejected_ids=tuple(tokenizer.encode("B😀")[:-1]))
    assert Marker(tokenizer).add(chunk)[0] == ("rejected", "B…")


@pytest.mark.parametrize("shown", ["<|im_start|>", ""])
def test_marks_stay_in_place_whether_or_not_the_text_shows_a_special_token(tokenizer, shown):
    chunk = Chunk(f"{shown}AB", tokenizer.encode("<|im_start|>AB"), accepted=2)
    assert Marker(tokenizer).add(chunk) == [("accepted", f"{shown}A"), ("plain", "B")]


@pytest.mark.parametrize("cluster", ["🇫🇷", "👨\u200d👩\u200d👧", "👍🏽", "e\u0301"])
def test_no_mark_splits_a_grapheme_cluster(tokenizer, cluster):
    marker, first, wrong = Marker(tokenizer), tokenizer.encode(cluster[0]), tokenizer.encode("X")
    pieces = marker.add(Chunk(cluster[0], first, accepted=len(first)))
    for point in cluster[1:] + cluster[0]:
        pieces += marker.add(Chunk(point, tokenizer.encode(point), rejected_ids=tuple(wrong)))
    assert pieces[: len(cluster)] == [("accepted", point) for point in cluster]
    assert [text for _, text in pieces[len(cluster) :]] == ["X" * len(cluster), cluster[0]]

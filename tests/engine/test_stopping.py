import json

import pytest

from leadout import LeadoutError
from tests.support.rig import PROMPT, Rig, assert_mixed, forcing, reciting
from tests.support.tiny_models import write_llama

LENGTHS = pytest.mark.parametrize("draft_length", [1, 4, None])


def dictated(folder, text, **settings):
    """Stream `text` as the answer, in blocks of accepted drafts."""
    tokens = [*Rig(folder).encode(text), 2]
    llm = Rig(folder, reciting(tokens))
    settings["logits_processors"] = [forcing(tokens, 1)]
    llm.same([5], **settings)
    stream = llm.generate([5], stream=True, **settings)
    return list(stream), stream.result()


@LENGTHS
def test_any_end_token_in_an_accepted_block_ends_the_answer(tmp_path, draft_length):
    answer = Rig(write_llama(tmp_path)).generate(PROMPT, max_tokens=12).token_ids
    for place in range(3, 10):
        config = {"eos_token_id": [2, answer[place]]}
        (tmp_path / "generation_config.json").write_text(json.dumps(config))
        llm = Rig(tmp_path, reciting(answer))
        out = llm.same(draft_length=draft_length)
        assert out.token_ids == answer[: answer.index(answer[place]) + 1]
        assert (out.finish_reason, out.text) == ("stop", llm.decode(out.token_ids[:-1]))
    assert out.stats.accepted > 0


@LENGTHS
def test_max_tokens_is_never_passed(rig, draft_length):
    outs = [rig.same(max_tokens=n, draft_length=draft_length) for n in range(1, 20)]
    assert [len(out.token_ids) for out in outs] == list(range(1, 20))
    assert {out.finish_reason for out in outs} == {"length"}
    assert_mixed(*outs)


@LENGTHS
def test_min_tokens_may_end_inside_a_block(rig, draft_length):
    outs = [
        rig.same(min_tokens=n, logit_bias={2: 99}, draft_length=draft_length) for n in range(16)
    ]
    assert [out.token_ids.index(2) for out in outs] == list(range(16))
    assert_mixed(*outs)


@pytest.mark.parametrize("draft_length", [1, 2, 3, 7, None])
@pytest.mark.parametrize("stop", ["END OF IT", "e", "D O", "N, EN", " then"])
def test_no_part_of_a_stop_string_is_streamed(tiny_llama, draft_length, stop):
    text = "A, B, EN, END then END OF IT and on"
    chunks, out = dictated(tiny_llama, text, stop=[stop, "never"], draft_length=draft_length)
    assert "".join(chunk.text for chunk in chunks) == out.text == text[: text.index(stop)]
    assert out.finish_reason == "stop"
    assert out.stats.accepted > 0


def test_a_stop_string_before_min_tokens_is_text(tiny_llama):
    _, out = dictated(tiny_llama, "A.B.C.D.E", stop=".", min_tokens=5, draft_length=3)
    assert out.text == "A.B.C"


@pytest.mark.parametrize("draft_length", [1, 2, 3, 4, None])
def test_characters_split_between_blocks_stream_whole(tiny_llama, draft_length):
    text = "A🙂日本語👩‍👩‍👧é🙂"
    chunks, out = dictated(tiny_llama, text, draft_length=draft_length)
    assert "".join(chunk.text for chunk in chunks) == out.text == text
    assert [token for chunk in chunks for token in chunk.token_ids] == out.token_ids
    assert sum(chunk.accepted for chunk in chunks) == out.stats.accepted > 0


@LENGTHS
def test_one_token_is_a_prompt_and_an_empty_one_is_the_start_token(rig, draft_length):
    outs = [rig.same(p, max_tokens=30, draft_length=draft_length) for p in ([1], "", [])]
    assert outs[0].token_ids == outs[1].token_ids == outs[2].token_ids
    assert_mixed(*outs)


def test_an_empty_prompt_needs_a_start_token(tmp_path):
    write_llama(tmp_path, bos_token_id=None)
    (tmp_path / "tokenizer_config.json").write_text("{}")
    with pytest.raises(LeadoutError, match="empty"):
        Rig(tmp_path).generate("")


@LENGTHS
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_answer_fills_the_context_exactly(tiny_pairs, family, draft_length):
    llm = Rig(*tiny_pairs[family])
    prompt = [3 + n * n % 290 for n in range(512)]
    outs = [llm.same(prompt[:n], draft_length=draft_length, max_tokens=99) for n in (480, 511)]
    assert [(len(o.token_ids), o.finish_reason) for o in outs] == [(32, "length"), (1, "length")]
    assert_mixed(*outs)
    with pytest.raises(LeadoutError, match=r"600 tokens.* 512"):
        llm.generate([5] * 600)
    with pytest.raises(LeadoutError, match=r"512 tokens.* 512"):
        llm.generate(prompt)
    with pytest.raises(LeadoutError, match=r"min_tokens is 9.* 2"):
        llm.generate(prompt[:510], min_tokens=9)


def test_a_draft_with_a_shorter_context_stops_drafting(tmp_path, tiny_llama):
    llm = Rig(tiny_llama, write_llama(tmp_path, noise=0.1, max_position_embeddings=24))
    assert_mixed(llm.same([5, 6], max_tokens=60, draft_length=4))
    assert llm.drafter.longest == 24

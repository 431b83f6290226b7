import pytest

from leadout import Draft
from tests.support.rig import PROMPT, Rig, Scripted, assert_mixed


@pytest.mark.parametrize("family", ["llama", "t5"])
@pytest.mark.parametrize("draft_length", [1, 3, None])
def test_drafts_save_passes_and_leave_the_search_alone(tiny_pairs, family, draft_length):
    llm = Rig(*tiny_pairs[family])
    cases = [
        {"num_beams": 2},
        {"num_beams": 3, "repetition_penalty": 1.3, "logprobs": 2},
        {"num_beams": 5, "length_penalty": 2.0, "logit_bias": {2: 4.0}, "min_tokens": 9},
    ]
    outs = [llm.same(max_tokens=40, draft_length=draft_length, **case) for case in cases]
    assert outs[0].stats.target_calls == 39 - outs[0].stats.accepted < 39
    assert [entry.token_id for entry in outs[1].logprobs] == outs[1].token_ids
    assert_mixed(*outs)


@pytest.mark.parametrize("draft", ["lookup", Scripted(lambda query: Draft([300, 2, 7]))])
@pytest.mark.parametrize("draft_length", [3, None])
def test_any_drafter_may_serve_beam_search(tiny_llama, draft, draft_length):
    out = Rig(tiny_llama, draft).same(max_tokens=30, num_beams=2, draft_length=draft_length)
    assert len(out.token_ids) == 30


def test_a_search_streams_its_answer_at_the_end_and_leaves_a_sound_cache(rig):
    stream = rig.generate(PROMPT, max_tokens=20, num_beams=3, stream=True)
    *early, last = stream
    out = stream.result()
    assert not any(chunk.text or chunk.token_ids for chunk in early)
    assert (last.text, last.token_ids) == (out.text, out.token_ids)
    assert rig.same(rig.encode(PROMPT) + out.token_ids, max_tokens=9).stats.cached_tokens > 0


def test_dead_beams_leave_the_cache(rig):
    rig.generate([5], max_tokens=200, min_tokens=200, num_beams=4, draft_length=3)
    assert max(rig.target.longest, rig.drafter.longest) < 600

import pytest

from leadout import LeadoutError
from tests.support.rig import Rig, forcing

PROMPT = [5 + 7 * n % 290 for n in range(200)]  # more than one chunk of a prefill


@pytest.fixture(scope="module")
def rig(tiny_pairs):
    return Rig(*tiny_pairs["llama"])


def test_they_are_the_bits_that_generating_the_prompt_reports(rig):
    dictated = [forcing(PROMPT[1:], 1)]
    written = rig.generate(
        PROMPT[:1], max_tokens=199, logits_processors=dictated, logprobs=2, ignore_eos=True
    )
    assert written.token_ids == PROMPT[1:]
    out = rig.generate(PROMPT, max_tokens=8, prompt_logprobs=2)  # though the prompt is cached
    assert (out.prompt_logprobs, out.stats.cached_tokens) == (written.logprobs, 0)
    plain = rig.generate(PROMPT, max_tokens=8)
    assert (plain.token_ids, plain.prompt_logprobs) == (out.token_ids, None)


def test_prompts_can_be_scored_together_and_without_an_answer(rig):
    prompts = [PROMPT, PROMPT[:40], PROMPT[:1]]
    long, short, single = rig.generate_many(prompts, max_tokens=0, prompt_logprobs=0)
    assert (long.token_ids, long.text, long.finish_reason) == ([], "", "length")
    assert (len(long.prompt_logprobs), single.prompt_logprobs) == (199, [])
    assert short.prompt_logprobs == long.prompt_logprobs[:39]
    with pytest.raises(LeadoutError, match="max_tokens must be"):
        rig.generate(PROMPT, max_tokens=0)


def test_a_preempted_prefill_scores_each_token_once(rig):
    engine = rig.engine()
    sequence = engine.submit(PROMPT, max_tokens=1, prompt_logprobs=1)
    engine.advance()
    assert 0 < len(sequence.output.prompt_logprobs) < 199
    engine.scheduler.drop_caches(sequence)
    assert engine.drain() == {}
    expected = rig.generate(PROMPT, max_tokens=0, prompt_logprobs=1).prompt_logprobs
    assert sequence.output.completion().prompt_logprobs == expected


def test_an_encoders_prompt_has_none(tiny_pairs):
    with pytest.raises(LeadoutError, match="leave out prompt_logprobs"):
        Rig(tiny_pairs["t5"][0]).generate("a", prompt_logprobs=0)


def test_ignore_eos_writes_on_past_the_end_token(rig):
    settings = {"max_tokens": 3, "logit_bias": {2: 100}}
    assert rig.generate("a", **settings).token_ids == [2]
    out = rig.generate("a", ignore_eos=True, **settings)
    assert (out.token_ids, out.finish_reason) == ([2, 2, 2], "length")

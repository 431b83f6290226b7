import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import leadout
from leadout import LeadoutError
from leadout.kernels import PAGE_SLOTS
from tests.support.rig import PROMPT, Rig, assert_mixed, forcing, outcome


@pytest.mark.parametrize("draft_length", [4, None])
@pytest.mark.parametrize("ending", ["length", "stop", "cancelled"])
def test_a_second_turn_reuses_the_cache_and_equals_a_cold_run(rig, ending, draft_length):
    first = rig.generate(PROMPT, max_tokens=30, draft_length=draft_length)
    stop = first.text[12:15] if ending == "stop" else None
    for kept in (3, 30):
        stream = rig.generate(
            PROMPT, max_tokens=30, stop=stop, draft_length=draft_length, stream=True
        )
        tokens = next(stream).token_ids + next(stream).token_ids
        if ending != "cancelled":
            tokens = stream.result().token_ids
            assert stream.result().finish_reason == ending
        stream.close()
        prompt = rig.encode(PROMPT) + tokens[:kept]
        out = rig.same([*prompt, 9, 8], max_tokens=20, draft_length=draft_length, logprobs=1)
        assert out.stats.cached_tokens >= len(prompt) - 1
        assert_mixed(out)


def test_an_encoders_cache_serves_only_its_own_prompt(tiny_pairs):
    llm = Rig(*tiny_pairs["t5"])
    outs = [llm.same(prompt, max_tokens=20) for prompt in ("one", "two", "two")]
    assert outs[0].token_ids != outs[1].token_ids == outs[2].token_ids


def test_dropped_streams_leave_one_cache_and_clearing_leaves_none(rig):
    streams = [rig.generate(PROMPT, draft_length=3, stream=True) for _ in range(4)]
    assert all(next(stream).token_ids for stream in streams * 3)
    assert (len(rig.target.caches), len(rig.drafter.caches)) == (4, 4)
    closed = streams[0]
    closed.close()
    del streams
    assert (len(rig.target.caches), len(rig.drafter.caches)) == (1, 1)
    rig.clear_cache()
    assert (len(rig.target.caches), len(rig.drafter.caches)) == (0, 0)
    with pytest.raises(LeadoutError, match="ended early"):
        closed.result()


@pytest.mark.parametrize("model", ["target", "drafter"])
@pytest.mark.parametrize(
    ("failure", "seen"), [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, LeadoutError)]
)
def test_an_interrupted_pass_frees_its_caches_and_spoils_nothing(rig, model, failure, seen):
    stream = rig.generate(PROMPT, draft_length=3, stream=True)
    next(stream), next(stream)
    getattr(rig, model).failure = failure
    with pytest.raises(seen):
        next(stream)
    assert (len(rig.target.caches), len(rig.drafter.caches)) == (0, 0)
    assert_mixed(rig.same(max_tokens=20))


def test_a_long_prompt_reports_progress_and_can_be_interrupted(rig):
    def interrupt(read, total):
        raise KeyboardInterrupt

    stream = rig.generate([5] * 400, progress=interrupt, stream=True)
    with pytest.raises(KeyboardInterrupt):
        next(stream)
    assert len(rig.target.caches) == 1  # what was read is kept
    rig.clear_cache()
    calls = []
    rig.generate([5] * 400, max_tokens=1, progress=lambda *call: calls.append(call))
    assert len(calls) > 1
    assert calls == sorted(set(calls))
    assert all(0 < read < total == 400 for read, total in calls)


def test_memory_does_not_creep_over_a_long_answer(rig):
    stream = rig.generate([5], min_tokens=500, temperature=1, seed=0, stream=True)
    held, written = [], 0
    for chunk in stream:
        written += len(chunk.token_ids)
        for cache in (*rig.target.caches, *rig.drafter.caches):
            assert len(cache.states[0].pages) <= (written + 128) // PAGE_SLOTS + 3
        if written > (100, 450, 999)[len(held)]:
            gc.collect()
            held.append(sys.getallocatedblocks())
    assert held[1] - held[0] < 350 * 3  # a token's id and its text stay
    assert_mixed(stream.result())


def test_threads_may_share_a_model(rig):
    def write(seed):
        return outcome(rig.generate([5 + seed], max_tokens=30, temperature=1, seed=seed))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            together = list(pool.map(write, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert together == [write(seed) for seed in range(6)]


def test_a_processor_may_call_the_model(rig):
    def nested(tokens, logits):
        logits[rig.generate(tokens, max_tokens=1).token_ids] = -np.inf
        return logits

    out = rig.generate([5], max_tokens=6, logits_processors=[nested], logprobs=2)
    assert out.token_ids == [entry.top[1][0] for entry in out.logprobs]


@pytest.mark.parametrize("draft_length", [8, None])
@pytest.mark.parametrize("edit", ["none", "insertion", "deletion", "change"])
def test_a_prediction_finds_its_place_again_after_an_edit(tiny_llama, edit, draft_length):
    llm = Rig(tiny_llama)
    text = "".join(np.random.default_rng(0).choice(list("ABCDEFGHIJKLMNOPQRSTUVWXYZ"), 200))
    middle = {"none": text[90:100], "insertion": f"12345{text[90:100]}", "change": "12345"}
    answer = text[:90] + middle.get(edit, "") + text[100:]
    processors = [forcing([*llm.encode(answer), 2], 1)]
    out = llm.same([5], prediction=text, logits_processors=processors, draft_length=draft_length)
    assert out.text == answer
    assert out.stats.target_calls <= 200 // 9 + (2 if edit == "none" else 11)


def test_chat_is_generate_through_the_template(rig):
    rendered = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    out = rig.chat([{"role": "user", "content": "hi"}], max_tokens=20)
    assert outcome(out) == outcome(rig.generate(rendered, max_tokens=20))


@pytest.mark.parametrize(
    "prompt", [None, 5, b"a", bytearray(b"a"), {5}, [300], [-1], [1.0], ["a"], [[5]], np.array(5)]
)
def test_a_bad_prompt_is_refused(rig, prompt):
    with pytest.raises(LeadoutError, match="the prompt"):
        rig.generate(prompt, stream=True)
    with pytest.raises(LeadoutError, match="to decode"):
        rig.decode(prompt)


@pytest.mark.parametrize(
    "option",
    [{"logit_bias": {300: 1}}, {"progress": 1}, {"stream": "no"}, {"prediction": "\ud800"}],
)
def test_a_bad_option_is_refused_by_name(rig, option):
    with pytest.raises(LeadoutError, match=next(iter(option))):
        rig.generate(np.array([5, 6]), **option)


def test_a_huge_prompt_is_refused_before_it_is_tokenized(rig):
    huge = "a" * 100_000_000
    with pytest.raises(LeadoutError, match=r"100,000,000 characters.* 512"):
        rig.generate(huge)
    with pytest.raises(LeadoutError, match=r"characters"):
        rig.chat([{"role": "user", "content": huge}])


def test_smollm2_answers_the_same_with_and_without_drafts():
    llm = leadout.load("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1)
    line = "The quick brown fox jumps over the lazy dog."
    guess = line.replace("jumps", "walks")
    messages = [{"role": "user", "content": f"Repeat this sentence exactly: {line}"}]
    out = llm.chat(messages, max_tokens=24, draft_length=4, logprobs=1, prediction=guess)
    assert outcome(out) == outcome(llm.chat(messages, max_tokens=24, speculate=False, logprobs=1))
    assert llm.draft == "token recycling and lookup"
    assert "quick brown fox" in out.text
    assert_mixed(out)


SAMPLED = {"max_tokens": 12, "temperature": 1}
HELLO = [{"role": "user", "content": "Hello"}]


def test_each_item_of_a_list_has_its_own_seed_which_repeats_it_alone(rig):
    prompts = ["a", "a", [7] * 200]
    outs = rig.generate_many(prompts, seed=4, **SAMPLED)
    assert rig.target.widest == 3
    assert [out.seed for out in outs] == [7371883281496007, 2265955165980694, 4073454589266819]
    for prompt, out in zip(prompts, outs, strict=True):
        assert outcome(out) == outcome(rig.generate(prompt, seed=out.seed, **SAMPLED))
    chats = rig.chat_many([HELLO] * 4, seed=4, **SAMPLED)
    assert len({out.text for out in chats}) == 4
    assert outcome(chats[1]) == outcome(rig.chat(HELLO, seed=outs[1].seed, **SAMPLED))
    assert rig.generate_many([]) == []


def test_a_list_of_seeds_is_used_as_it_is(rig):
    alone = [outcome(rig.generate("a", seed=seed, **SAMPLED)) for seed in (3, 1)]
    assert [*map(outcome, rig.generate_many(["a"] * 2, seed=np.array([3, 1]), **SAMPLED))] == alone
    assert [*map(outcome, rig.generate("a", n=2, seed=[3, 1], **SAMPLED))] == alone


def test_n_answers_share_a_seed_and_their_choice_repeats_each(rig):
    outs = rig.chat(HELLO, n=3, seed=5, **SAMPLED)
    assert [(out.seed, out.choice) for out in outs] == [(5, 0), (5, 1), (5, 2)]
    assert len({out.text for out in outs}) == 3
    assert outcome(outs[2]) == outcome(rig.chat(HELLO, seed=5, choice=2, **SAMPLED))
    first, second = rig.chat_many([HELLO] * 2, n=3, seed=[6, 5], **SAMPLED)
    assert [*map(outcome, second)] == [*map(outcome, outs)] != [*map(outcome, first)]


@pytest.mark.parametrize(
    ("prompts", "settings", "cause"),
    [
        ("one prompt", {}, "pass a list"),
        (["a", [-1]], {}, "item 1: "),
        (["a"], {"seed": [1, 2]}, "2 seeds for 1 prompts"),
        (["a"], {"seed": ["x"]}, "seed must be"),
        (["a"], {"n": 0}, "n must be"),
        (["a"], {"n": 2, "num_beams": 2}, "one answer"),
    ],
)
def test_a_bad_list_is_refused(rig, prompts, settings, cause):
    with pytest.raises(LeadoutError, match=cause):
        rig.generate_many(prompts, **settings)


@pytest.mark.parametrize(
    ("settings", "cause"), [({"seed": [1, 2]}, "add n=2"), ({"n": 2, "stream": True}, "one answer")]
)
def test_several_answers_are_asked_for_with_n_alone(rig, settings, cause):
    with pytest.raises(LeadoutError, match=cause):
        rig.generate("a", **settings)


def test_a_rollouts_log_probabilities_are_the_bits_of_scoring_it_again(rig):
    prompt = rig.encode(PROMPT)
    shaping = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.1, "ignore_eos": True}
    outs = rig.generate(prompt, n=3, seed=1, max_tokens=40, logprobs=2, draft_length=3, **shaping)
    texts = [prompt + out.token_ids for out in outs]
    scored = rig.generate_many(texts, max_tokens=0, prompt_logprobs=2)
    assert [out.prompt_logprobs[len(prompt) - 1 :] for out in scored] == [o.logprobs for o in outs]
    assert_mixed(*outs)

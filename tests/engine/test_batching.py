"""Requests that share an engine get the texts that they would get alone."""

import threading

import pytest

from leadout import Draft
from leadout.engine.cache_manager import PrefixReuse
from leadout.model import Abilities
from tests.support.rig import Rig, Scripted, assert_mixed, outcome


def assert_as_alone(rig, request):
    rig.clear_cache()
    settings = {**vars(request.sampler.settings), "speculate": False}
    alone = rig.generate(request.tokens[: request.sampler.prompt_length], **settings)
    assert outcome(request.output.completion()) == outcome(alone)


def test_requests_past_the_batch_wait_and_join_as_others_leave(rig):
    engine = rig.engine(max_batch=3)
    requests = [engine.submit([9 + n], max_tokens=5 + 6 * n, temperature=n / 5) for n in range(6)]
    engine.advance()
    assert (engine.scheduler.running, engine.scheduler.waiting) == (3, 3)
    assert not engine.drain()
    assert rig.target.widest == 3
    for request in requests:
        assert_as_alone(rig, request)
    assert_mixed(*(request.output.completion() for request in requests))


def test_a_stream_keeps_moving_while_a_long_prompt_is_prefilled(rig):
    engine = rig.engine()
    stream = engine.submit(min_tokens=60, max_tokens=60)
    engine.advance()
    late = engine.submit([7] * 300, max_tokens=4)
    while not late.output.started:
        unread = late.unprefilled
        assert stream in engine.advance()
        assert unread - late.unprefilled <= Abilities.prefill_rows // 3 + 1
    engine.drain()
    assert_as_alone(rig, stream)
    assert_as_alone(rig, late)


def test_a_short_prompt_need_not_wait_for_a_long_one(rig):
    engine = rig.engine()
    long, short = engine.submit([7] * 450, max_tokens=2), engine.submit([8] * 9, max_tokens=2)
    engine.advance(), engine.advance()
    assert short.output.started
    assert not long.output.started


def tight_engine(rig, slots):
    rig.target.cache_bytes_per_token, rig.drafter.cache_bytes_per_token = 10**6, 0
    return rig.engine(cache_memory=slots, prefix_memory=0)


def test_memory_admits_and_evicts_without_changing_a_text(rig):
    engine = tight_engine(rig, 760)
    settings = {"min_tokens": 330, "max_tokens": 330, "temperature": 1, "draft_length": 1}
    requests = [engine.submit([9 + n] * 3, **settings) for n in range(3)]
    evicted = False
    while engine.scheduler.busy:
        engine.advance()
        assert engine.scheduler.running <= 2
        assert sum(map(len, rig.target.caches)) <= 760
        evicted |= any(
            r.generated and r.unprefilled and not r.output.finish_reason for r in requests
        )
    assert evicted
    assert not rig.target.caches
    for request in requests:
        assert_as_alone(rig, request)


def test_a_request_that_can_never_fit_is_refused_and_the_next_runs(rig):
    engine = tight_engine(rig, 150)
    large, small = engine.submit([7] * 200), engine.submit([8], max_tokens=5)
    assert "cache_memory is 150 MB" in str(engine.drain()[large])
    assert small.output.finish_reason


def test_a_paused_request_stands_still_and_gives_way(rig):
    engine = rig.engine(max_batch=1)
    slow = engine.submit(min_tokens=20, max_tokens=20)
    engine.advance()
    engine.scheduler.pause(slow)
    other = engine.submit("b", max_tokens=9)
    engine.drain()
    assert (slow.generated, bool(other.output.finish_reason)) == (1, True)
    engine.scheduler.resume(slow)
    engine.drain()
    assert_as_alone(rig, slow)


def test_cancelling_during_the_prefill_frees_everything(rig):
    engine = rig.engine(prefix_memory=0)
    request = engine.submit([7] * 400)
    engine.advance()
    engine.abort(request)
    assert (engine.scheduler.running, engine.scheduler.busy, len(rig.target.caches)) == (0, 0, 0)


@pytest.mark.parametrize("speculate", [True, False], ids=["in a draft", "in the verdict"])
def test_a_failing_request_leaves_its_neighbours_alone(rig, speculate):
    def failing(tokens, logits):
        return logits if len(tokens) < 8 else 1 / 0

    engine = rig.engine()
    good = [engine.submit([9 + n], min_tokens=25, max_tokens=25) for n in range(2)]
    bad = engine.submit([5], min_tokens=25, logits_processors=[failing], speculate=speculate)
    errors = engine.drain()
    assert list(errors) == [bad]
    assert isinstance(errors[bad], ZeroDivisionError)
    for request in good:
        assert_as_alone(rig, request)


def test_choices_of_one_seed_differ_repeat_and_read_the_prompt_once(rig):
    def choices():
        engine, prompt = rig.engine(), [*range(5, 205)]
        requests = [engine.submit(prompt, n, max_tokens=12, temperature=1) for n in range(4)]
        engine.drain()
        assert all(request.output.stats.cached_tokens >= 144 for request in requests[1:])
        return [tuple(request.tokens) for request in requests]

    assert len(set(first := choices())) == 4
    assert choices() == first


def test_prefixes_serve_many_requests_within_their_budget(rig):
    rig.target.cache_bytes_per_token, rig.drafter.cache_bytes_per_token = 10**4, 0
    engine, system = rig.engine(prefix_memory=7), [*range(5, 105)]

    def answer(prompt):
        request = engine.submit(prompt, max_tokens=10, temperature=0.8)
        engine.drain()
        assert 0 < engine.caches.prefixes.nbytes <= 7 * 10**6
        assert_as_alone(rig, request)
        return request

    first = answer(system + [200] * 60)
    assert answer(system + [201] * 60).output.stats.cached_tokens == len(system)
    assert answer([*first.tokens, 9]).output.stats.cached_tokens >= len(first.tokens) - 1
    answer([202] * 160), answer([203] * 160)
    assert 0 < answer([*first.tokens, 9]).output.stats.cached_tokens < 100  # its start is left
    answer([204] * 160), answer([205] * 160), answer([206] * 160)
    assert answer([*first.tokens, 9]).output.stats.cached_tokens == 0


def test_a_drafter_keeps_no_note_of_another_request(tiny_llama):
    seen = []

    def noting(query):
        seen.append(query.state.setdefault("first", query.tokens[: query.prompt_length]))
        return Draft()

    engine = Rig(tiny_llama, Scripted(noting)).engine()
    for last in (7, 8):
        engine.submit([5] * 40 + [last], min_tokens=4, max_tokens=4, draft_length=1)
        engine.drain()
    assert seen[-1][-1] == 8


@pytest.mark.parametrize("share_text", [False, True])
def test_other_answers_are_drafted_from_only_when_that_is_allowed(tiny_llama, share_text):
    engine = Rig(tiny_llama, "lookup").engine(share_text=share_text)
    calls = []
    for _ in range(2):
        request = engine.submit(min_tokens=60, max_tokens=60, temperature=2)
        engine.drain()
        calls.append(request.output.stats.target_calls)
    assert (calls[1] < calls[0] / 2) == share_text


def test_drafts_thin_out_as_the_batch_grows(rig):
    def rows_per_step(requests):
        engine = rig.engine(max_batch=32)
        forward = rig.target._model.forward

        def compute_bound(spans):  # eight rows are free, and the rest cost in full
            rig.target._clock.now += max(1, sum(len(span.tokens) for span in spans) / 8)
            return forward(spans)

        rig.target.forward = compute_bound
        batch = [engine.submit([9 + n], min_tokens=80, max_tokens=80) for n in range(requests)]
        engine.drain()
        return sum(r.output.stats.drafted for r in batch) / sum(
            r.output.stats.target_calls for r in batch
        )

    alone, pair, crowd = map(rows_per_step, (1, 2, 32))
    assert alone > pair > 1
    assert crowd < 0.1


def test_threads_share_passes(rig):
    outs, ready = {}, threading.Barrier(4)

    def write(n):
        stream = rig.generate([9 + n], min_tokens=40, max_tokens=40, stream=True)
        chunks = [next(stream)]
        ready.wait()
        outs[n] = [token for chunk in [*chunks, *stream] for token in chunk.token_ids]

    threads = [threading.Thread(target=write, args=[n]) for n in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert rig.target.widest > 1
    for n in range(4):
        assert outs[n] == rig.generate([9 + n], min_tokens=40, max_tokens=40).token_ids


def test_reuse_can_be_held_to_whole_pages_and_to_one_salt(rig):
    engine, secret = rig.engine(PrefixReuse(page=32)), [*range(5, 105)]

    def ask(prompt, salt=None):
        sequence = engine.submit(prompt, max_tokens=4)
        sequence.caches.salt = salt
        assert engine.drain() == {}
        stats = sequence.output.stats
        return stats.cached_tokens, round(stats.prefill_seconds, 6), sequence.output.token_ids

    cold = ask(secret)
    right, wrong = ask([*secret[:70], 200]), ask([*secret[:69], 201, 200])
    assert right[:2] == wrong[:2]  # neither the count nor the time tells a right guess
    assert right[0] == 64
    assert ask(secret, "mine") == cold
    assert ask(secret, "mine")[::2] == ask(secret)[::2] == (96, cold[2])

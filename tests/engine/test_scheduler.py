import threading

import pytest

from leadout import Draft, LeadoutError
from leadout.engine.loop import ROWS_BESIDE_STREAMS
from leadout.settings import Settings
from tests.engine.rig import PROMPT, Rig, Scripted, assert_mixed, outcome


def submit(writer, prompt=PROMPT, choice=0, **settings):
    request = writer.requests.for_text(prompt, Settings(**{"seed": 1} | settings), choice)
    writer.scheduler.add(request)
    return request


def drain(writer):
    """The errors, by request."""
    errors = {}
    while writer.scheduler.busy:
        errors |= {r: out for r, out in writer.scheduler.step() if isinstance(out, Exception)}
    return errors


def assert_as_alone(rig, request):
    rig.clear_cache()
    settings = {**vars(request.settings), "speculate": False}
    alone = rig.generate(request.tokens[: request.sampler.prompt_length], **settings)
    assert outcome(request.completion()) == outcome(alone)


def test_requests_past_the_batch_wait_and_join_as_others_leave(rig):
    writer = rig.writer(max_batch=3)
    requests = [submit(writer, [9 + n], max_tokens=5 + 6 * n, temperature=n / 5) for n in range(6)]
    writer.scheduler.step()
    assert (writer.scheduler.running, writer.scheduler.waiting) == (3, 3)
    assert not drain(writer)
    assert rig.target.widest == 3
    for request in requests:
        assert_as_alone(rig, request)
    assert_mixed(*(request.completion() for request in requests))


def test_a_stream_keeps_moving_while_a_long_prompt_is_read(rig):
    writer = rig.writer()
    stream = submit(writer, min_tokens=60, max_tokens=60)
    writer.scheduler.step()
    reader = submit(writer, [7] * 300, max_tokens=4)
    while not reader.prefilled:
        unread = reader.unread
        assert stream in dict(writer.scheduler.step())
        assert unread - reader.unread <= ROWS_BESIDE_STREAMS + 1
    drain(writer)
    assert_as_alone(rig, stream)
    assert_as_alone(rig, reader)


def test_a_short_prompt_need_not_wait_for_a_long_one(rig):
    writer = rig.writer()
    long, short = submit(writer, [7] * 450, max_tokens=2), submit(writer, [8] * 9, max_tokens=2)
    writer.scheduler.step(), writer.scheduler.step()
    assert short.prefilled
    assert not long.prefilled


def tight_writer(rig, slots):
    rig.target.cache_bytes_per_token, rig.drafter.cache_bytes_per_token = 10**6, 0
    return rig.writer(cache_memory=slots, prefix_memory=0)


def test_memory_admits_and_evicts_without_changing_a_text(rig):
    writer = tight_writer(rig, 760)
    settings = {"min_tokens": 330, "max_tokens": 330, "temperature": 1, "draft_length": 1}
    requests = [submit(writer, [9 + n] * 3, **settings) for n in range(3)]
    evicted = False
    while writer.scheduler.busy:
        writer.scheduler.step()
        assert writer.scheduler.running <= 2
        assert sum(map(len, rig.target.caches)) <= 760
        evicted |= any(r.written and r.unread and not r.finish_reason for r in requests)
    assert evicted
    assert not rig.target.caches
    for request in requests:
        assert_as_alone(rig, request)


def test_a_request_that_can_never_fit_is_refused_and_the_next_runs(rig):
    writer = tight_writer(rig, 150)
    large, small = submit(writer, [7] * 200), submit(writer, [8], max_tokens=5)
    assert "cache_memory is 150 MB" in str(drain(writer)[large])
    assert small.finish_reason


def test_a_paused_request_stands_still_and_gives_way(rig):
    writer = rig.writer(max_batch=1)
    slow = submit(writer, min_tokens=20, max_tokens=20)
    writer.scheduler.step()
    writer.scheduler.pause(slow)
    other = submit(writer, "b", max_tokens=9)
    drain(writer)
    assert (slow.written, bool(other.finish_reason)) == (1, True)
    writer.scheduler.resume(slow)
    drain(writer)
    assert_as_alone(rig, slow)


def test_cancelling_during_the_prefill_frees_everything(rig):
    writer = rig.writer(prefix_memory=0)
    request = submit(writer, [7] * 400)
    writer.scheduler.step()
    writer.scheduler.cancel(request)
    assert (writer.scheduler.running, writer.scheduler.busy, len(rig.target.caches)) == (0, 0, 0)


@pytest.mark.parametrize("speculate", [True, False], ids=["in a draft", "in the verdict"])
def test_a_failing_request_leaves_its_neighbours_alone(rig, speculate):
    def failing(tokens, logits):
        return logits if len(tokens) < 8 else 1 / 0

    writer = rig.writer()
    good = [submit(writer, [9 + n], min_tokens=25, max_tokens=25) for n in range(2)]
    bad = submit(writer, [5], min_tokens=25, logits_processors=[failing], speculate=speculate)
    errors = drain(writer)
    assert list(errors) == [bad]
    assert isinstance(errors[bad], ZeroDivisionError)
    for request in good:
        assert_as_alone(rig, request)


def test_choices_of_one_seed_differ_repeat_and_read_the_prompt_once(rig):
    def choices():
        writer, prompt = rig.writer(), [*range(5, 205)]
        requests = [submit(writer, prompt, n, max_tokens=12, temperature=1) for n in range(4)]
        drain(writer)
        assert all(request.stats.cached_tokens >= 144 for request in requests[1:])
        return [tuple(request.tokens) for request in requests]

    assert len(set(first := choices())) == 4
    assert choices() == first


def test_prefixes_serve_many_requests_within_their_budget(rig):
    rig.target.cache_bytes_per_token, rig.drafter.cache_bytes_per_token = 10**4, 0
    writer, system = rig.writer(prefix_memory=7), [*range(5, 105)]

    def answer(prompt):
        request = submit(writer, prompt, max_tokens=10, temperature=0.8)
        drain(writer)
        assert 0 < writer.scheduler.prefix_bytes <= 7 * 10**6
        assert_as_alone(rig, request)
        return request

    first = answer(system + [200] * 60)
    assert answer(system + [201] * 60).stats.cached_tokens == len(system)
    assert answer([*first.tokens, 9]).stats.cached_tokens >= len(first.tokens) - 1
    answer([202] * 160), answer([203] * 160)
    assert answer([*first.tokens, 9]).stats.cached_tokens == 0


def test_a_drafter_keeps_no_note_of_another_request(tiny_llama):
    seen = []

    def noting(query):
        seen.append(query.state.setdefault("first", query.tokens[: query.prompt_length]))
        return Draft()

    writer = Rig(tiny_llama, Scripted(noting)).writer()
    for last in (7, 8):
        submit(writer, [5] * 40 + [last], min_tokens=4, max_tokens=4, draft_length=1)
        drain(writer)
    assert seen[-1][-1] == 8


@pytest.mark.parametrize("share_text", [False, True])
def test_other_answers_are_drafted_from_only_when_that_is_allowed(tiny_llama, share_text):
    writer = Rig(tiny_llama, "lookup").writer(share_text=share_text)
    calls = []
    for _ in range(2):
        request = submit(writer, min_tokens=60, max_tokens=60, temperature=2)
        drain(writer)
        calls.append(request.stats.target_calls)
    assert (calls[1] < calls[0] / 2) == share_text


def test_drafts_thin_out_as_the_batch_grows(rig):
    def rows_per_step(requests):
        writer = rig.writer(max_batch=32)
        forward = rig.target._model.forward

        def compute_bound(spans):  # eight rows are free, and the rest cost in full
            rig.target._clock.now += max(1, sum(len(span.tokens) for span in spans) / 8)
            return forward(spans)

        rig.target.forward = compute_bound
        batch = [submit(writer, [9 + n], min_tokens=80, max_tokens=80) for n in range(requests)]
        drain(writer)
        return sum(r.stats.drafted for r in batch) / sum(r.stats.target_calls for r in batch)

    alone, pair, crowd = map(rows_per_step, (1, 2, 32))
    assert alone > pair > 1
    assert crowd < 0.1


def test_the_list_form_equals_single_calls(rig):
    prompts, settings = ["a", PROMPT, [7] * 200], {"max_tokens": 20, "temperature": 1, "seed": 4}
    outs = rig.generate_many(prompts, **settings)
    assert rig.target.widest == 3
    assert [*map(outcome, outs)] == [outcome(rig.generate(p, **settings)) for p in prompts]
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    assert [*map(outcome, rig.chat_many(chats, **settings))] == [
        outcome(rig.chat(chat, **settings)) for chat in chats
    ]
    assert rig.generate_many([]) == []
    with pytest.raises(LeadoutError, match="pass a list"):
        rig.generate_many("one prompt")
    with pytest.raises(LeadoutError, match="item 1: "):
        rig.generate_many(["a", [-1]])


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

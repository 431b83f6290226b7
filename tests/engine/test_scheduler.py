"""The scheduler alone, with integers for sequences and caches. A token takes one byte."""

from types import SimpleNamespace

import pytest

from leadout.engine.scheduler import HEADROOM, STEADY_STEPS, Scheduler


class Request:
    def __init__(self, prompt, answer=1000):
        self.tokens, self.most, self.unprefilled = range(prompt), prompt + answer, prompt - 1
        self.error, self.output = None, SimpleNamespace(scores_prompt=False)


class Caches:
    def __init__(self, budget):
        self.budget, self.spare, self.loading = budget, 0, set()
        self.prepared, self.dropped = 0, []

    def nbytes(self, request, headroom=0):
        return min(len(request.tokens) + headroom, request.most)

    def prepare(self, request, excluded):
        self.prepared += 1
        return request not in self.loading

    def next_check(self, request):
        return len(request.tokens) + 32

    def wait(self):
        self.loading.clear()

    def make_room(self):
        pass

    def free_spare_memory(self):
        self.spare -= 1
        return self.spare >= 0

    def release(self, request, keep_prefix):
        pass

    def drop(self, request, cause):
        self.dropped.append(request)
        request.unprefilled = len(request.tokens) - 1


def start(*requests, budget=10**6, max_batch=16):
    scheduler = Scheduler(caches := Caches(budget), max_batch, prefill_rows=144)
    for request in requests:
        scheduler.add(request)
    return scheduler, caches


def step(scheduler, tokens=1):
    batch = scheduler.schedule()
    for request, rows in batch.prefilling.items():
        request.unprefilled -= rows
    for request in batch.decoding:
        request.tokens = range(len(request.tokens) + tokens)
    return batch


def test_requests_join_oldest_first_as_places_come_free():
    scheduler, _ = start(*(requests := [Request(1) for _ in range(4)]), max_batch=2)
    assert step(scheduler).decoding == requests[:2]
    assert (scheduler.running, scheduler.waiting) == (2, 2)
    scheduler.remove(requests[0], keep_prefix=True)
    assert step(scheduler).decoding == requests[1:3]


def test_a_prefill_takes_smaller_chunks_beside_a_decode():
    scheduler, _ = start(long := Request(401))
    assert step(scheduler).prefilling == {long: 144}
    scheduler.add(short := Request(1))
    batch = step(scheduler)
    assert (batch.prefilling, batch.decoding) == ({long: 48}, [short])


def test_the_oldest_and_the_shortest_prompt_go_first_by_turns():
    scheduler, _ = start(long := Request(2001), short := Request(501))
    assert [[*step(scheduler).prefilling] for _ in range(4)] == [[short], [long]] * 2


def test_the_end_of_a_prefill_decodes_in_the_same_pass():
    scheduler, _ = start(request := Request(150))
    assert [step(scheduler).decoding for _ in range(2)] == [[], [request]]


def test_a_large_request_is_not_starved_by_small_ones():
    requests = Request(100), Request(700), Request(1, answer=1)
    scheduler, _ = start(*requests, budget=800 + 2 * HEADROOM - 1)
    assert step(scheduler).sequences == [requests[0]]
    scheduler.remove(requests[0], keep_prefix=True)
    assert step(scheduler).sequences == [*requests[1:]]


def test_the_youngest_is_preempted_when_the_budget_is_used_up():
    scheduler, caches = start(old := Request(1), young := Request(1), budget=600)
    while not caches.dropped:
        step(scheduler, tokens=8)
    assert caches.dropped == [young]
    assert 300 < len(young.tokens) <= 300 + 32
    assert step(scheduler).sequences == [old]


def test_a_paused_request_gives_up_its_place_and_then_its_memory():
    scheduler, caches = start(paused := Request(300), max_batch=1, budget=600)
    step(scheduler)
    scheduler.pause(paused)
    assert not scheduler.busy
    scheduler.add(other := Request(1))
    assert (step(scheduler).sequences, caches.dropped) == ([other], [])
    while not caches.dropped:
        step(scheduler)
    assert caches.dropped == [paused]


def test_a_memory_error_costs_spare_memory_then_the_youngest_and_last_the_answer():
    scheduler, caches = start(*(requests := [Request(1) for _ in range(3)]))
    step(scheduler)
    caches.spare = 2
    assert [scheduler.free_memory(requests[:1], ()) for _ in range(5)] == [True] * 4 + [False]
    assert caches.dropped == [requests[2], requests[1]]
    assert step(scheduler).sequences == requests[:1]  # though the budget has room for all three
    scheduler.remove(requests[0], keep_prefix=True)
    assert step(scheduler).sequences == requests[1:]


def test_a_loading_request_sits_out_and_is_waited_for_only_when_it_is_alone():
    scheduler, caches = start(loading := Request(1), other := Request(1))
    caches.loading = {loading}
    assert [step(scheduler).sequences for _ in range(2)] == [[other]] * 2
    scheduler.remove(other, keep_prefix=True)
    assert step(scheduler).sequences == [loading]


def test_suspects_run_alone():
    scheduler, _ = start(*(requests := [Request(1) for _ in range(3)]))
    step(scheduler)
    scheduler.suspects.update(requests[1:])
    assert step(scheduler).sequences == [requests[1]]


@pytest.mark.parametrize(("tokens", "steps"), [(1, STEADY_STEPS + 1), (8, 4)])
def test_decoding_steps_reuse_the_last_choice(tokens, steps):
    scheduler, caches = start(request := Request(1))
    for _ in range(3 * steps):
        scheduler.resume(request)
        assert step(scheduler, tokens).decoding == [request]
    assert caches.prepared == 3

"""What one sequence, thread or process does must not harm the others."""

import os
import signal
import threading
import tracemalloc

import pytest

from leadout import Draft, LeadoutError
from leadout.cache.cached_tokens import PREFILL_ROWS
from leadout.cache.paged import PagedCache
from leadout.speculation.drafters.protocol import DeclaredDrafter
from tests.support.rig import PROMPT, Rig, Scripted, assert_mixed, outcome
from tests.support.tiny_models import write_mistral

LONG = {"min_tokens": 30, "max_tokens": 30}


@pytest.mark.parametrize("settings", [{}, {"draft_length": 3, "temperature": 1}], ids=str)
def test_a_step_does_not_copy_the_context(tmp_path, settings):
    folder = write_mistral(tmp_path, sliding_window=16, max_position_embeddings=40_000)
    rig = Rig(folder, folder)

    def typical_bytes_of_a_step(context):
        engine, sizes = rig.engine(), []
        sequence = engine.submit(
            [7, 8] * (context // 2), min_tokens=900, max_tokens=900, **settings
        )
        while sequence.output.stats.target_calls < 4:
            engine.advance()
        tracemalloc.start()
        for _ in range(5):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            engine.advance()
            sizes.append(tracemalloc.get_traced_memory()[1] - before)
        tracemalloc.stop()
        assert sequence.output.stats.drafted
        return sorted(sizes)[2]

    # One copy of the longer context would take 128 KB as an array, and twice that as a list.
    assert typical_bytes_of_a_step(32_000) < typical_bytes_of_a_step(320) + 60_000


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_was_forked_during_another_threads_step_can_generate(rig):
    expected, opened = rig.generate(PROMPT, **LONG).token_ids, rig.generate("a", stream=True)
    next(opened)
    in_step, forked = threading.Event(), threading.Event()

    def holding(tokens, logits):
        in_step.set()
        forked.wait()
        return logits

    settings = {"max_tokens": 2, "logits_processors": [holding]}
    thread = threading.Thread(target=rig.generate, args=["b"], kwargs=settings)
    thread.start()
    in_step.wait()
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            with pytest.raises(LeadoutError, match="forked"):
                opened.result()
            os._exit(rig.generate(PROMPT, **LONG).token_ids != expected)
        finally:
            os._exit(2)
    forked.set()
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("draft_length", [None, 2])
def test_streams_go_on_while_a_draft_model_is_prefilled(rig, draft_length):
    engine, forward, rows = rig.engine(), rig.drafter.forward, []
    rig.drafter.forward = lambda spans: rows.extend(len(s.tokens) for s in spans) or forward(spans)
    stream = engine.submit(min_tokens=400, max_tokens=400, draft_length=1)
    engine.advance()
    late = engine.submit([7] * 470, draft_length=draft_length, **LONG)
    while not late.output.finish_reason:
        rows.clear()
        assert stream in engine.advance()
        assert sum(rows) < PREFILL_ROWS + 64
    assert late.output.stats.drafted
    assert outcome(late.output.completion()) == outcome(rig.generate([7] * 470, seed=1, **LONG))


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
def test_a_drafter_that_raises_for_one_sequence_costs_the_others_nothing(tiny_llama, rule):
    def draft(query):
        if query.tokens[0] == 5 and len(query.tokens) > 6:
            raise KeyError
        return query.guess([0.0] * 300)

    rig, settings = Rig(tiny_llama, Scripted(draft)), {"draft_length": 2, "temperature": 1, **LONG}
    engine = rig.engine()
    good, bad = (engine.submit([first], rule=rule, **settings) for first in (9, 5))
    while not bad.error:
        cache = good.caches.target
        assert good in engine.advance()
        assert cache in (None, good.caches.target)
    assert isinstance(bad.error, KeyError)
    assert not engine.drain()
    alone = rig.generate([9], rule=rule, seed=1, **settings)
    assert outcome(good.output.completion()) == outcome(alone)


def test_a_failed_fork_fails_only_the_sequence_that_needed_it(rig, monkeypatch):
    engine, shared = rig.engine(), [*range(5, 105)]
    running = engine.submit(shared, **LONG)
    engine.advance()
    monkeypatch.setattr(PagedCache, "fork", lambda self: 1 / 0)
    late = engine.submit([*shared, 9], **LONG)
    assert list(engine.drain()) == [late]
    assert running.output.finish_reason == "length"


def test_a_resumed_sequence_and_the_one_that_it_displaces_both_keep_their_caches(rig):
    engine = rig.engine(max_batch=1)
    first = engine.submit("a", **LONG)
    engine.advance()
    engine.scheduler.pause(first)
    second = engine.submit("b", **LONG)
    engine.advance()
    caches = [first.caches.target, second.caches.target]
    engine.scheduler.resume(first)
    assert list(engine.advance()) == [first]
    assert [first.caches.target, second.caches.target] == caches != [None, None]


def test_a_block_is_drafted_in_one_call_and_without_the_targets_states(tiny_llama):
    answer = Rig(tiny_llama).generate([9], **LONG).token_ids
    queries = []

    class Block(DeclaredDrafter):
        block = 4

        def propose(self, asked):
            queries.extend(asked)
            return [Draft([*answer[len(query.tokens) - 1 :][:3], 0], [0.9] * 4) for query in asked]

    out = Rig(tiny_llama, Block()).generate([9], **LONG)
    assert_mixed(out)
    assert {(query.drafted, query._target) for query in queries} == {(0, None)}

"""No token is prefilled twice while the memory allows it, and the log can say why if one is."""

from functools import partial

import numpy as np
import pytest

from leadout import LeadoutError
from leadout.cache.attention import AttentionState
from leadout.engine.cache_manager import FREE_SHARE, PrefixReuse
from leadout.loading.load import load_target
from leadout.server.request_log import Summary
from leadout.settings import BatchLimits, LoadSettings
from tests.support.rig import Driver, outcome
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5

END = 2
USUAL = {"max_tokens": 8, "min_tokens": 8, "logprobs": 2, "temperature": 0.8}
WRITERS = {"dense": write_llama, "windowed": write_gemma4, "recurrent": write_qwen3_5}
every_kind = pytest.mark.parametrize("kind", WRITERS)
with_snapshots = pytest.mark.parametrize("kind", ["windowed", "recurrent"])


def words(count, seed):
    return np.random.default_rng(seed).integers(3, 300, count).tolist()


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    def load(write):
        folder = write(tmp_path_factory.mktemp("model"), max_position_embeddings=8192)
        return load_target(folder, LoadSettings(threads=1))

    return {kind: load(write) for kind, write in WRITERS.items()}


@pytest.fixture
def start(targets, kind, monkeypatch):
    def engine(free=None, **limits):
        target, loader = targets[kind]
        if free:
            monkeypatch.setattr(target.model, "free_memory", free)
        return Driver(target, loader.load(None), BatchLimits(**limits), reuse=PrefixReuse(page=32))

    return engine


def ask(engine, prompt, follows_user=True, **settings):
    sequence = engine.submit(prompt, **USUAL | settings)
    sequence.caches.follows_user = follows_user
    assert not engine.drain()
    return sequence


def cached(sequence):
    return sequence.output.stats.cached_tokens


def same(sequence, other):
    return outcome(sequence.output.completion()) == outcome(other.output.completion())


def logged(sequence):
    return str(Summary([sequence]))


@with_snapshots
def test_the_last_user_message_outlasts_a_long_tool_loop(start):
    engine, task = start(), [*words(300, 0), END, *words(410, 1), END]
    prompt = ask(engine, [*task, 9]).tokens[:]
    for call in range(20):
        prompt = ask(engine, [*prompt, END, *words(90, call), END, 9], False).tokens[:]
    without_thoughts = [*task, 9, *words(60, 2), END, 9]
    again = ask(engine, without_thoughts)
    assert cached(again) == len(task) // 32 * 32
    assert f"differs_at={len(task) + 1} " in logged(again)
    assert "reread" not in logged(again)
    assert same(again, ask(start(), without_thoughts))


@with_snapshots
@pytest.mark.parametrize("distance", [10, 100, 200])
def test_long_messages_that_differ_near_their_end(start, distance):
    def prompt(time, question):
        system = [*words(1100, 0), time, *words(distance, 1), END]
        return [*system, *words(1400, 2), question, *words(distance, 3), END, 9]

    engine, most = start(), 256 if distance < 128 else 384
    ask(engine, prompt(5, 5), max_tokens=300, min_tokens=300)
    assert cached(ask(engine, prompt(5, 6))) >= 2502 + distance - most
    assert cached(ask(engine, prompt(6, 5))) >= 1100 - most


@with_snapshots
def test_an_answer_that_comes_back_changed_near_its_end(start):
    engine = start()
    text = ask(engine, [*words(50, 0), END, 9], max_tokens=600, min_tokens=600).tokens[:]
    prompt = [*text[:-50], *words(60, 1), END, 9]
    assert cached(again := ask(engine, prompt)) >= len(text) - 50 - 128
    assert same(again, ask(start(), prompt))


@with_snapshots
def test_a_place_where_conversations_diverged_is_remembered(start):
    engine, shared = start(), words(420, 0)
    ask(engine, [*shared, *words(1500, 1), END, 9])
    second = ask(engine, [*shared, *words(1500, 2), END, 9])
    assert f"reread_no_snapshot={420 - cached(second)} differs_at=420 " in logged(second)
    ask(engine, [*second.tokens, *words(200, 3), END, 9])
    assert cached(ask(engine, [*shared, *words(50, 4), END, 9])) == 416


@pytest.mark.parametrize("kind", ["dense"])
def test_the_log_says_that_scoring_read_a_cached_prompt_again(start):
    engine, prompt = start(), [*words(200, 0), END, 9]
    ask(engine, prompt)
    assert "reread_prompt_logprobs=" in logged(ask(engine, prompt, prompt_logprobs=0))


@pytest.mark.parametrize("kind", ["recurrent"])
def test_snapshots_stay_within_the_prefix_memory(start):
    def states(**limits):
        engine = start(**limits)
        sequence = engine.submit([*words(700, 0), END, *words(700, 1), END, 9], **USUAL)
        while not sequence.output.started:
            engine.advance()
        recurrent = sequence.caches.bounded.recurrent
        return len(recurrent._snapshots), len(recurrent._snapshots) * recurrent.pool.page_bytes

    assert states()[0] > 5
    assert 0 < states(prefix_memory=1)[1] <= 10**6 / 2
    assert states(prefix_memory=0)[0] == 0


@every_kind
def test_past_the_users_limit_a_conversation_keeps_its_start(start):
    engine, prompt, reused = start(prefix_memory=1), [*words(3700, 0), END, 9], []
    for turn in range(3):
        last = ask(engine, prompt)
        assert 0.7e6 < engine.caches.prefixes.nbytes <= 10**6
        reused.append(cached(last))
        prompt = [*last.tokens, *words(40, turn), END, 9]
    assert 1000 < reused[1] == reused[2] < 3700
    assert "reread_evicted=" in logged(last)
    assert same(last, ask(start(), last.tokens[: last.sampler.prompt_length]))
    ask(engine, words(40, 9))  # as an agent asks for a title
    assert cached(ask(engine, prompt)) > 500


@pytest.mark.parametrize("kind", ["dense"])
def test_by_default_the_latest_conversation_stays_while_memory_is_free(start):
    size, prompt = start().caches.cache_bytes(1000), words(1000, 0)
    free = 1.5 * size / FREE_SHARE
    engine = start(free=lambda: free)
    assert engine.caches.prefixes.budget < size
    assert 1300 < engine.caches.max_length < 1500
    first = ask(engine, prompt)
    ask(engine, words(40, 1))
    assert cached(ask(engine, [*first.tokens, 9])) == 992

    other = engine.submit(words(1000, 2), **USUAL)
    engine.advance()
    assert engine.caches.prefixes.nbytes + engine.caches.nbytes(other) <= 1.5 * size
    free = 0  # another program has taken the rest
    engine.drain()
    assert engine.caches.prefixes.nbytes < 1.1 * size


@pytest.mark.parametrize("kind", ["dense"])
def test_an_abandoned_prefill_counts_only_what_it_has_read(start):
    engine = start()
    sequence = engine.submit(prompt := words(2000, 0))
    engine.advance()
    engine.abort(sequence)
    assert engine.caches.prefixes.nbytes < engine.caches.cache_bytes(300)
    assert cached(ask(engine, prompt[:200])) == 128


class Scarce:
    """Fails a cache's growth while the caches of all sequences and prefixes hold too many pages."""

    def __init__(self, monkeypatch, engine, pages):
        self.sequences, self.failures, reserve = [], 0, AttentionState.reserve

        def limited(state, first, end):
            kept = (entry.caches for entry in engine.caches.prefixes._entries)
            known = *kept, *(sequence.caches for sequence in self.sequences)
            held = sum(len(caches.bounded) for caches in known if caches.target) // 32
            if end > 32 * state._end and held >= pages:
                self.failures += 1
                raise MemoryError
            reserve(state, first, end)

        monkeypatch.setattr(AttentionState, "reserve", limited)


@every_kind
def test_when_memory_runs_out_prefixes_go_and_then_the_youngest(start, monkeypatch):
    long = {"max_tokens": 200, "min_tokens": 200, "logprobs": 2, "temperature": 0.8}
    prompts = [words(100, seed) for seed in range(3)]
    alone = [ask(start(), prompt, **long) for prompt in prompts]
    engine = start()
    ask(engine, words(200, 7))
    scarce = Scarce(monkeypatch, engine, pages=20)
    scarce.sequences += [engine.submit(prompt, **long) for prompt in prompts]
    old, middle, young = scarce.sequences
    while engine.caches.prefixes.nbytes:
        engine.advance()
    assert scarce.failures == 1
    assert engine.scheduler.running == 3
    assert not engine.drain()
    assert all(map(same, scarce.sequences, alone))
    assert ("reread" in logged(old), "reread" in logged(middle)) == (False, False)
    assert "reread_preempted=" in logged(young)


@pytest.mark.parametrize("kind", ["recurrent"])
def test_only_a_sequence_that_cannot_fit_alone_fails(start, monkeypatch):
    engine = start()
    scarce = Scarce(monkeypatch, engine, pages=10)
    scarce.sequences += [engine.submit(words(length, length), **USUAL) for length in (900, 200)]
    errors = engine.drain()
    assert [*errors] == scarce.sequences[:1]
    with pytest.raises(LeadoutError, match="memory"):
        raise errors[scarce.sequences[0]]
    assert same(scarce.sequences[1], ask(engine, words(200, 200)))


@pytest.mark.parametrize("where", ["target", "drafter"])
def test_a_pass_that_runs_out_of_memory_midway_is_run_again(rig, where):
    settings = {"max_tokens": 30, "min_tokens": 30, "draft_length": 2, "temperature": 0.8}
    engine, submit = rig.engine(), partial(rig.generate, seed=1, **settings)
    ask(engine, words(50, 0))
    sequences = [engine.submit(words(20, seed), **settings) for seed in (1, 2)]
    for _ in range(2):  # the first time costs the prefix, and the second the younger sequence
        engine.advance(), engine.advance()
        model = getattr(rig, where)
        model.failure = MemoryError()
        if where == "drafter":  # after a shared pass fails, the sequences draft one by one
            engine.scheduler.pause(sequences[1])
        while model.failure:
            assert not any(isinstance(each, Exception) for each in engine.advance().values())
        engine.scheduler.resume(sequences[1])
    assert (engine.caches.prefixes.nbytes, engine.scheduler.running <= 1) == (0, True)
    assert not engine.drain()
    for seed, sequence in enumerate(sequences, 1):
        assert outcome(sequence.output.completion()) == outcome(submit(words(20, seed)))

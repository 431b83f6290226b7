"""A prefix that was stored by one engine is read by the next, and changes no bit."""

import errno
import hashlib
import os
import shutil
import threading
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
from filelock import FileLock

from leadout import LeadoutError
from leadout.cache import stored_files, stored_threads
from leadout.kernels import INSTRUCTION_SETS
from leadout.settings import BatchLimits
from tests.support.rig import assert_mixed, outcome
from tests.support.stored_prefixes import (
    OTHER,
    PROMPT,
    USUAL,
    WORDS,
    ask,
    files,
    start,
)
from tests.support.tiny_heads import write_assistant, write_block_head, write_head
from tests.support.tiny_models import write_gemma3, write_llama, write_mistral
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5

WRITERS = {
    "full attention": write_llama,
    "only windows": partial(write_mistral, sliding_window=40),
    "some windows": partial(write_gemma3, sliding_window=40),
    "shared keys": write_gemma4,
    "recurrent": write_qwen3_5,
}


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """On a busy machine, the prefill of a tiny model could overtake the disk."""
    monkeypatch.setattr(stored_threads, "PATIENCE_SECONDS", 60)


def cached(*arguments, **keywords):
    return ask(*arguments, **keywords).stats.cached_tokens


@contextmanager
def stuck(monkeypatch, method):
    """The disk does not answer calls of this method until the block ends."""
    released, real = threading.Event(), getattr(stored_files.StoredFiles, method)
    with monkeypatch.context() as patch:
        patch.setattr(stored_files.StoredFiles, method, lambda *a: released.wait() and real(*a))
        try:
            yield
        finally:
            released.set()


@pytest.mark.parametrize("kind", WRITERS)
def test_a_restart_reads_the_prefix_and_gives_the_same_bits(kind, tmp_path, monkeypatch):
    model, store = WRITERS[kind](tmp_path / "model"), tmp_path / "store"
    cold = ask(start(model, store), draft_length=3, prediction="the rain")
    assert cold.stats.cached_tokens == 0
    monkeypatch.setenv("LEADOUT_ISA", INSTRUCTION_SETS[-1])  # the folder may move to another CPU
    again = ask(start(model, store))
    assert (again.stats.cached_tokens, outcome(again)) == (256, outcome(cold))
    other = ask(start(model, store), OTHER)
    assert (other.stats.cached_tokens, outcome(other)) == (192, outcome(ask(start(model), OTHER)))


@pytest.mark.parametrize("kind", ["some windows", "recurrent"])
def test_a_snapshot_is_stored_where_two_prompts_part(kind, tmp_path):
    model, store = WRITERS[kind](tmp_path / "model"), tmp_path / "store"
    prompts = [[*WORDS[:100], *[token] * 100] for token in (5, 6, 7)]
    outs = [ask(start(model, store), prompt) for prompt in prompts]
    assert [out.stats.cached_tokens for out in outs] == [0, 0, 96]
    assert outcome(outs[2]) == outcome(ask(start(model), prompts[2]))


@pytest.mark.parametrize("kind", ["full attention", "some windows", "recurrent"])
def test_a_draft_model_is_not_prefilled_again(kind, tmp_path):
    model, draft = WRITERS[kind](tmp_path / "model"), WRITERS[kind](tmp_path / "draft", noise=0.04)
    settings = {"draft_length": 3, "rule": "rejection", "max_tokens": 30, "min_tokens": 30}
    outs, longest = [], []
    for _ in range(2):
        engine = start(model, tmp_path / "store", draft)
        drafter, rows = engine.drafts.drafters[-1], []
        drafter._for_model = lambda span, rows=rows: rows.append(len(span.tokens)) or span
        outs.append(ask(engine, **settings))
        longest.append(max(rows))
    assert longest[0] > 100 > 32 > longest[1]
    assert outcome(outs[0]) == outcome(outs[1])  # under this rule, the draft's bits count too
    assert_mixed(outs[1])


@pytest.mark.parametrize("kind", ["full attention", "recurrent"])
@pytest.mark.parametrize("length", [1400, 1780], ids=["one excerpt", "the excerpt moves on"])
def test_a_draft_models_excerpt_of_a_long_prompt_is_found(kind, length, tmp_path):
    write = partial(WRITERS[kind], max_position_embeddings=2048)
    model, draft = write(tmp_path / "model"), write(tmp_path / "draft", noise=0.04)
    prompt, missing = np.random.default_rng(1).integers(3, 300, length).tolist(), []
    for _ in range(2):
        engine = start(model, tmp_path / "store", draft)
        sequence = engine.submit(prompt, max_tokens=30, min_tokens=30, draft_length=2)
        engine.advance()
        index, drafter = len(engine.inputs.drafters) - 1, engine.inputs.drafters[-1]
        excerpt = sequence.drafter_text(index)
        assert len(excerpt) < length
        missing.append(drafter.missing(excerpt, sequence.caches.drafter_state(index)))
        assert not engine.drain()
        engine.caches.store.flush()
    assert missing[0] > 768
    assert missing[1] < 48


@pytest.mark.parametrize("kind", ["EAGLE-3", "DFlash", "assistant", "MTP"])
@pytest.mark.parametrize("cache", ["f16", "q8"])
def test_a_head_drafts_from_the_stored_states(kind, cache, tmp_path):
    model, draft = tmp_path / "model", tmp_path / "head"
    if kind == "MTP":
        draft = write_qwen3_5(model) and "auto"
    elif kind == "assistant":
        write_assistant(draft, write_gemma4(model))
    else:
        write_llama(model, num_hidden_layers=8)
        (write_head if kind == "EAGLE-3" else write_block_head)(draft)
    restart = partial(start, model, tmp_path / "store", cache=cache)
    plain = ask(restart())  # these files have no hidden states
    cold, again = (ask(restart(draft), draft_length=2, rule="rejection") for _ in "ab")
    assert outcome(ask(restart(draft), draft_length=2)) == outcome(plain)
    assert (cold.stats.cached_tokens, again.stats.cached_tokens) == (0, 256)
    assert outcome(again) == outcome(cold)
    assert again.stats.drafted == cold.stats.drafted > 0


def test_entries_are_keyed_on_contents_formats_and_salt(tmp_path):
    model, store = write_llama(tmp_path / "model"), tmp_path / "store"
    ask(start(model, store))
    assert cached(start(shutil.copytree(model, tmp_path / "copy"), store)) == 256
    assert cached(start(model, store, weights="int8")) == 0
    assert cached(start(model, store, cache="f32")) == 0
    assert [cached(start(model, store, cache="q8")) for _ in "ab"] == [0, 256]
    assert [cached(start(model, store), salt=salt) for salt in ("a", "", "a")] == [0, 0, 256]
    assert cached(start(write_llama(tmp_path / "rope", rope_theta=123.0), store)) == 0

    before = (weights := model / "model.safetensors").stat()
    weights.write_bytes((write_llama(tmp_path / "next", seed=1) / weights.name).read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cached(start(model, store)) == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[: len(data) // 2],
        lambda data: data + b"\0",
        lambda data: data[:8] + b"\2" + data[9:],
        lambda data: b"",
    ],
    ids=["a bit", "cut", "longer", "another version", "empty"],
)
def test_damaged_files_are_dropped_and_written_again(damage, tmp_path, caplog):
    model, store = write_qwen3_5(tmp_path / "model"), tmp_path / "store"
    cold = ask(start(model, store))
    newest_first = sorted(files(store), key=lambda path: -path.stat().st_mtime_ns)
    # Six pages and two snapshots lead to the end of the system prompt.
    for damaged, left in (newest_first[8:], 192), (newest_first[2:], 0):
        for path in damaged:
            path.write_bytes(damage(path.read_bytes()))
        out = ask(start(model, store))
        assert (out.stats.cached_tokens, outcome(out)) == (left, outcome(cold))
        assert cached(start(model, store)) == 256
    assert "damaged" in caplog.text


def test_a_file_under_another_name_is_not_used(tiny_llama, tmp_path):
    cold = ask(start(tiny_llama, tmp_path))
    shutil.copy(*sorted(files(tmp_path), key=lambda path: -path.stat().st_mtime_ns)[2:4])
    out = ask(start(tiny_llama, tmp_path))
    assert (out.stats.cached_tokens, outcome(out)) == (96, outcome(cold))


def test_the_limit_holds_and_the_ends_of_the_oldest_go_first(tiny_llama, tmp_path):
    (tmp_path / "notes.prefix").write_text("the user's own")
    ask(start(tiny_llama, tmp_path))
    store = tmp_path / "prefixes-v1"
    page = -(-files(store)[0].stat().st_size // 4096) * 4096
    assert len(files(store)) == 8
    limited = partial(start, tiny_llama, tmp_path, limit=11 * page)
    ask(limited(), salt="next")
    assert len(files(store)) == 11
    assert [cached(limited(), salt=salt) for salt in ("next", None)] == [256, 96]

    small = partial(start, tiny_llama, tmp_path, limit=2 * page)
    small()
    assert len(files(store)) == 2
    assert [cached(small(), salt="long"), cached(small(), salt="long")] == [0, 64]
    assert sum(path.stat().st_size for path in store.rglob("*.prefix")) <= 2 * page
    assert (tmp_path / "notes.prefix").exists()


def test_the_next_turn_writes_only_its_own_pages(tiny_llama, tmp_path):
    engine = start(tiny_llama, tmp_path, limits=BatchLimits(prefix_memory=0))
    ask(engine)
    before = {path: path.stat().st_ino for path in files(tmp_path)}
    assert cached(engine, [*PROMPT, *WORDS[:64]]) == 256
    after = {path: path.stat().st_ino for path in files(tmp_path)}
    assert (before.items() <= after.items(), len(after) - len(before)) == (True, 2)


@pytest.mark.parametrize("kind", ["some windows", "recurrent"])
def test_a_cache_may_be_overwritten_while_its_files_wait_for_the_disk(kind, tmp_path, monkeypatch):
    model, store = WRITERS[kind](tmp_path / "model"), tmp_path / "store"
    engine = start(model, store)
    with stuck(monkeypatch, "keep"):
        for prompt in PROMPT, [*PROMPT[:-1], *WORDS[:40]], OTHER:
            engine.submit(prompt, max_tokens=40, min_tokens=40)
            engine.drain()
    engine.caches.store.flush()
    for prompt, length in (PROMPT, 256), (OTHER, 288):
        out = ask(start(model, store), prompt)
        assert (out.stats.cached_tokens, outcome(out)) == (
            length,
            outcome(ask(start(model), prompt)),
        )


def test_a_prefill_that_was_cut_short_is_kept(tiny_llama, tmp_path):
    engine = start(tiny_llama, tmp_path)
    sequence = engine.submit(PROMPT)
    engine.advance()
    engine.abort(sequence)
    engine.caches.store.flush()
    out = ask(start(tiny_llama, tmp_path))
    assert (out.stats.cached_tokens, outcome(out)) == (128, outcome(ask(start(tiny_llama))))


def test_only_the_owner_can_read_it(tiny_llama, tmp_path):
    (store := tmp_path / "prefixes-v1").mkdir(0o755)
    ask(start(tiny_llama, tmp_path))
    assert files(store)
    assert {path.stat().st_mode & 0o077 for path in (store, *store.rglob("*"))} == {0}

    engine = start(tiny_llama, parent := tmp_path / "deleted")
    shutil.rmtree(parent)
    ask(engine)
    assert files(parent)
    assert {path.stat().st_mode & 0o077 for path in (parent, *parent.rglob("*"))} == {0}


def test_a_full_disk_fails_no_request_and_leaves_no_part_of_a_file(
    tiny_llama, tmp_path, monkeypatch, caplog
):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    engine = start(tiny_llama, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(stored_files, "_header", full)
        for salt in "abcdef":
            ask(engine, salt=salt)
    assert caplog.text.count("No space left") == 1
    assert [*files(tmp_path), *tmp_path.rglob("*.tmp")] == []
    shutil.rmtree(tmp_path / "prefixes-v1")  # as an operator might, to make room
    ask(engine)
    assert cached(start(tiny_llama, tmp_path)) == 256


def test_a_server_starts_on_a_full_disk(tiny_llama, tmp_path, monkeypatch, caplog):
    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "mkdir", full)
        ask(engine := start(tiny_llama, tmp_path / "store"))
    assert caplog.text.count("No space left") == 1
    ask(engine)
    assert cached(start(tiny_llama, tmp_path / "store")) == 256


def test_the_lock_of_an_earlier_release_holds_nothing_up(tiny_llama, tmp_path):
    with FileLock(tmp_path / "prefixes-v1/lock"):
        ask(start(tiny_llama, tmp_path))
        assert cached(start(tiny_llama, tmp_path)) == 256


def test_a_disk_that_does_not_write_holds_up_no_answer_abort_or_exit(
    tiny_llama, tmp_path, monkeypatch, caplog
):
    engine = start(tiny_llama, tmp_path)
    engine.caches.store._writer._queue_bytes = 0
    monkeypatch.setattr(stored_threads, "STALL_SECONDS", 0.01)
    with stuck(monkeypatch, "keep"):
        for number in range(12):
            sequence = engine.submit([number + 3, *PROMPT], max_tokens=2)
            if number % 2:
                assert not engine.drain()
            else:
                engine.advance()
                engine.abort(sequence)
        engine.caches.store.flush()
        assert "does not respond" in caplog.text
    monkeypatch.undo()
    engine.caches.store.flush()
    assert len(files(tmp_path)) <= 16  # of the cache that was being written, and of the last
    assert cached(start(tiny_llama, tmp_path), [14, *PROMPT]) == 256


def test_a_disk_that_does_not_read_holds_up_no_answer(tiny_llama, tmp_path, monkeypatch):
    cold, engine = ask(start(tiny_llama, tmp_path)), start(tiny_llama, tmp_path)
    with stuck(monkeypatch, "read"):
        waiting, other = engine.submit(PROMPT), engine.submit(WORDS[::-1], max_tokens=9)
        while not other.output.finish_reason:
            assert waiting not in engine.advance()
        engine.abort(waiting)
        monkeypatch.setattr(stored_threads, "PATIENCE_SECONDS", 0)
        out = ask(engine)
    assert (out.stats.cached_tokens, outcome(out)) == (0, outcome(cold))


def test_a_prefix_that_comes_late_is_still_taken(tmp_path, monkeypatch):
    model, prompt = write_qwen3_5(tmp_path / "model"), [*WORDS, *WORDS[:80]]
    cold, engine = ask(start(model, tmp_path), prompt), start(model, tmp_path)
    monkeypatch.setattr(stored_threads, "PATIENCE_SECONDS", 0)
    with stuck(monkeypatch, "read"):
        sequence = engine.submit(prompt, **USUAL)
        engine.advance()
        assert 0 < sequence.unprefilled < len(prompt) - 1
    engine.caches.store._readers[0].done.wait()
    assert not engine.drain()
    out = sequence.output.completion()
    assert (out.stats.cached_tokens, outcome(out)) == (448, outcome(cold))


def test_a_prefix_is_read_once_for_all_the_choices(tiny_llama, tmp_path, monkeypatch):
    ask(start(tiny_llama, tmp_path))
    engine, real, reads = start(tiny_llama, tmp_path), stored_files.StoredFiles.read, []
    monkeypatch.setattr(stored_files.StoredFiles, "read", lambda *a: reads.append(a) or real(*a))
    choices = [engine.submit(PROMPT, choice, max_tokens=4) for choice in range(4)]
    assert not engine.drain()
    assert [each.output.stats.cached_tokens for each in choices] == [256] * 4
    assert len(reads) == 8


def test_a_write_costs_the_same_in_a_full_store_of_any_size(tmp_path, monkeypatch):
    def entries(first, count):
        keys = (hashlib.sha256(b"%d" % number).digest() for number in range(first, first + count))
        return [(key, lambda: [np.zeros(9)]) for key in keys]

    def calls_for_a_write(count):
        store, calls = stored_files.StoredFiles(tmp_path / f"{count}", count * 4096), []
        store.keep(entries(0, count))
        store.trim()
        with monkeypatch.context() as patch:
            for name, real in ("stat", os.stat), ("scandir", os.scandir):
                patch.setattr(os, name, lambda *a, f=real, **k: calls.append(f) or f(*a, **k))
            store.keep(entries(count, 4))
        assert len(files(store.folder)) == count
        assert os.scandir not in calls
        return len(calls)

    assert calls_for_a_write(600) <= calls_for_a_write(64) + 4  # more of its subfolders exist


def test_servers_that_share_a_folder_count_each_others_files(tmp_path):
    stores = [stored_files.StoredFiles(tmp_path, 64 * 4096) for _ in range(2)]
    for number in range(200):
        key = hashlib.sha256(b"%d" % number).digest()
        stores[number % 2].keep([(key, lambda: [np.zeros(9)])])
    assert 56 <= len(files(tmp_path)) <= 64 + 5


def test_what_cannot_be_stored_is_refused(tiny_pairs, tmp_path):
    with pytest.raises(LeadoutError, match="without an encoder"):
        start(tiny_pairs["t5"][0], tmp_path)
    with pytest.raises(LeadoutError, match="on the native backend"):
        start(tiny_pairs["llama"][0], tmp_path, backend="torch")
    (tmp_path / "file").touch()
    with pytest.raises(LeadoutError, match="it is a file; choose another --prefix-store"):
        start(tiny_pairs["llama"][0], tmp_path / "file")

"""On the emulated GPU, a step queues its drafter's passes and the target's, and waits once."""

import itertools
from dataclasses import replace

import pytest

from leadout import LLM
from leadout.backends.native import shortlist
from leadout.kernels._drafting import DrafterRecord, Nodes, Planner, RowCosts, Slots, Tokens
from leadout.loading.load import load_target
from leadout.settings import LoadSettings
from leadout.speculation.drafters.protocol import PendingDraft
from tests.support.rig import assert_mixed
from tests.support.steered import Steered
from tests.support.tiny_heads import write_assistant, write_every_head
from tests.support.tiny_models import write_llama
from tests.support.tiny_recent_models import write_gemma4, write_qwen3_5
from tests.support.watched_heads import LONG_PROMPT

PROMPT = LONG_PROMPT[:12]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "seed": 3}
PENALIZED = {"repetition_penalty": 1.4, "presence_penalty": 0.7, "frequency_penalty": 0.3}
PENALIZED |= {"logit_bias": {7: 2.5, 9: -100}, "min_tokens": 6}
IN_CI = "EAGLE-3", "model"
KINDS = [
    pytest.param(kind, marks=() if kind in IN_CI else pytest.mark.slow)
    for kind in ("EAGLE-3", "model", "shortlist", "MTP", "assistant", "DFlash")
]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    root = tmp_path_factory.mktemp("queued")
    deep, small = write_llama(root / "deep", num_hidden_layers=8), write_llama(root / "small")
    heads = write_every_head(root, deep, write_qwen3_5(root / "qwen"), write_gemma4(root / "gemma"))
    gemma = heads["assistant"][0]
    heads["assistant"] = gemma, write_assistant(root / "whole", gemma, clustered=False)
    draft = write_llama(root / "draft", num_hidden_layers=1)
    return heads | dict.fromkeys(("model", "shortlist"), (small, draft))


class Pair:
    """A target on the GPU, whose drafter is right at most positions, and the same on the CPU."""

    def __init__(self, model, draft, card):
        target, loader = load_target(model, LoadSettings(device="cuda", threads=1), draft=draft)
        drafts, self._card = loader.load(draft), card
        self.drafter = Steered(drafts.drafters[-1], lambda at: (0, 0, 0, 1, 0, None)[at % 6])
        steered = replace(drafts, drafters=[*drafts.drafters[:-1], self.drafter])
        # By this clock a row is free, and a launch takes as long as the emulator's events say.
        self.llm = LLM(target, steered, lambda: card.launches / 1000)
        self.unsteered = LLM(target, drafts)
        target, loader = load_target(model, LoadSettings(device="cpu", threads=1))
        self.on_cpu = LLM(target, loader.load("lookup"))

    def waits(self, tokens=12, **settings):
        """The answer, and the waits of each step that decodes."""
        settings |= {"max_tokens": tokens, "ignore_eos": "min_tokens" not in settings}
        self.drafter.answer = self.on_cpu.generate(PROMPT, **settings).token_ids
        counts, stream = [], self.llm.generate(PROMPT, stream=True, **settings)
        chunks = [(counts.append(self._card.waits), chunk)[1] for chunk in stream]
        assert [t for chunk in chunks for t in chunk.token_ids] == self.drafter.answer
        return stream.result(), [after - before for before, after in itertools.pairwise(counts)]


@pytest.fixture
def pair(kind, pairs, emulated_gpu, monkeypatch):
    if kind == "shortlist":
        monkeypatch.setattr(shortlist, "FREQUENT", 96)
    return Pair(*pairs[kind], emulated_gpu)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_waits_once_and_writes_the_cpus_text(pair):
    for settings in ({}, SAMPLED | PENALIZED):
        pair.waits(draft_length=3, **settings)  # buffers that grow are freed after a wait
        out, waits = pair.waits(draft_length=3, **settings)
        assert_mixed(out)
        assert set(waits) == {1}


@pytest.mark.parametrize("kind", KINDS)
def test_a_planned_tree_of_pending_tokens(pair):
    out, waits = pair.waits(16, **SAMPLED)
    assert_mixed(out)
    assert out.stats.drafted > 3 * out.stats.target_calls
    assert min(waits) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("settings", [{}, SAMPLED | PENALIZED], ids=["greedy", "sampled"])
def test_the_queued_drafts_are_those_that_the_host_would_choose(pair, kind, settings, monkeypatch):
    if kind == "shortlist":  # the host adds the context's rare tokens
        monkeypatch.setattr(shortlist, "UNLISTED_SHARE", -1)

    if kind == "DFlash":  # a block is chosen at once, so its drafts cannot penalize each other
        settings = {key: settings[key] for key in settings.keys() - PENALIZED}

    def drafts(**more):
        pair.unsteered.clear_cache()
        stream = pair.unsteered.generate(
            PROMPT, stream=True, max_tokens=6, draft_length=3, **settings, **more
        )
        return [chunk.rejected_ids for chunk in stream]

    queued = drafts()
    assert max(map(len, queued)) == 3
    assert queued == drafts(logits_processors=[lambda _, logits: logits])


@pytest.mark.parametrize("kind", KINDS)
def test_sequences_that_queue_share_a_batch_with_one_that_does_not(pair):
    prompts = [PROMPT, PROMPT[3:], PROMPT[5:]]
    settings = [SAMPLED, {"logprobs": 1}, {"logits_processors": [lambda _, logits: -logits]}]
    shared = {"max_tokens": 6, "draft_length": 2, "ignore_eos": True}
    pair.drafter.answer = pair.on_cpu.generate(PROMPT, **SAMPLED, **shared).token_ids
    streams = [
        pair.llm.generate(p, stream=True, **own, **shared)
        for p, own in zip(prompts, settings, strict=True)
    ]
    for prompt, own, stream in zip(prompts, settings, streams, strict=True):
        assert stream.result().token_ids == pair.on_cpu.generate(prompt, **own, **shared).token_ids


@pytest.mark.parametrize("kind", ["model"])
def test_the_gpu_applies_a_grammar(pair, emulated_gpu):
    settings = {"regex": "[a-f]{3} [0-9]{30}", "max_tokens": 8, "speculate": False, **SAMPLED}
    before = emulated_gpu.bytes_to_host
    out = pair.llm.generate(PROMPT, **settings)
    assert emulated_gpu.bytes_to_host - before < 4 * pair.llm._target.model.vocab_size
    assert out.token_ids == pair.on_cpu.generate(PROMPT, **settings).token_ids


def test_a_pending_token_that_equals_a_sibling_is_merged_with_it():
    text, end = Tokens.of([1, 2]), 9
    tree, planner = Nodes(text, [end], 10), Planner(RowCosts(), [DrafterRecord(1)] * 2, 64)
    known = tree.attach(0, 0, [5, 6], None, None, 8, False)
    planner.add_pending(tree, 0, 1, PendingDraft(levels=[[-2, -3, -4], [-5], [-6]]).levels)
    pending = [tree.find(path) for path in ([-2], [-2, -5], [-2, -5, -6], [-3], [-3, -5], [-4])]
    tree.add_scored([*known, *pending])
    slots = Slots(Tokens.of([]), True)
    slots.score(text, tree.paths(), lambda length, _: length)

    ids = [5, end, -1, 6, 7]
    assert tree.resolve(-2, ids) == [0, 1, 2, 5, 6]
    assert tree.paths() == [[], [5], [5, 6], [5, 6, 7], [end]]
    assert tree.outcomes(1, [5, 6, 7]) == (3, 1)
    slots.resolve(-2, ids)
    # Only the pending branch has the last token, so its own ancestors are the ones to keep.
    assert slots.find([1, 2, 5, 6, 7], 5) == (1, [1, 4, 5, 6])

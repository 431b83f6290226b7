import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import leadout
from leadout import Draft, LeadoutError
from leadout.speculation.proposer import Proposer
from tests.support.rig import PROMPT, Rig, Scripted, assert_mixed, outcome, reciting
from tests.support.tiny_models import write_llama
from tests.support.tiny_tokenizer import write_tokenizer

SETTINGS = st.fixed_dictionaries(
    {
        "max_tokens": st.integers(8, 40),
        "seed": st.integers(-(2**63), 2**64 - 1),
        "draft_length": st.sampled_from([None, None, None, 0, 1, 3, 9]),
        "temperature": st.sampled_from([0, 0, 1e-6, 0.4, 1, 2]),
    },
    optional={
        "min_tokens": st.integers(0, 8),
        "top_k": st.sampled_from([1, 3, 40, 2**31 - 1]),
        "top_p": st.floats(0.01, 1),
        "min_p": st.floats(0, 1),
        "repetition_penalty": st.sampled_from([0.5, 1.3]),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-1, 2),
        "logit_bias": st.dictionaries(st.sampled_from([2, 50, 80]), st.floats(-5, 5)),
        "stop": st.lists(st.sampled_from(["e", "ta", "\ufffdo"]), max_size=2),
        "logprobs": st.sampled_from([0, 3]),
    },
)


class Informed:
    """Hides the answer in a random tree, among wrong tokens and, with `junk`, impossible ones."""

    def __init__(self, junk):
        self.answer, self._random = [], random.Random(0)
        self._wrong = [7, 2, 299, *([-1, 300, 2**70, None, "a", 1.5] if junk else [])]
        self._confidence = [0.5, 0.9, *([-3, 7, float("nan")] if junk else [])]

    def propose(self, queries):
        return [self._tree(query) for query in queries]

    def _tree(self, query):
        tokens, parents, tip, pick = [], [], -1, self._random.choice
        for token in self.answer[len(query.tokens) - query.prompt_length :][: pick(range(9))]:
            for _ in range(pick([0, 0, 0, 1, 2])):
                parents.append(pick(range(-1, len(tokens))))
                tokens.append(pick(self._wrong))
            parents.append(tip)
            tokens.append(token)
            tip = len(tokens) - 1
        return Draft(tokens, [pick(self._confidence) for _ in tokens], parents)


@pytest.mark.parametrize(
    "case", ["llama", "gpt2", "t5", "llama lookup", "llama prediction", "t5 trees", "llama junk"]
)
def test_no_drafter_or_setting_changes_the_answer(tiny_pairs, case):
    family, _, kind = case.partition(" ")
    folder, draft = tiny_pairs[family]
    informed, outs = Informed(junk=kind == "junk"), []
    llm = Rig(folder, {"": draft, "lookup": "lookup", "prediction": None}.get(kind, informed))
    # Tokens that are whole characters, so that a text encodes to them again.
    letters = dict.fromkeys(llm.encode("A B C D E F"), 8.0)

    @settings(max_examples=40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.integers(3, 299), min_size=1, max_size=20), SETTINGS)
    def check(prompt, chosen):
        if kind in ("lookup", "prediction"):
            chosen = chosen | {"logit_bias": letters}
        plain = llm.generate(prompt, speculate=False, **chosen)
        informed.answer = plain.token_ids
        prediction = f"{plain.text[:9]}?{plain.text[11:]}" if kind == "prediction" else None
        out = llm.generate(prompt, prediction=prediction, **chosen)
        assert outcome(out) == outcome(plain)
        assert plain.stats.target_calls == len(plain.token_ids) - 1
        assert 0 <= plain.stats.target_calls - out.stats.target_calls <= out.stats.accepted
        outs.append((chosen["draft_length"], out))

    check()
    assert_mixed(*(out for length, out in outs if length))
    assert_mixed(*(out for length, out in outs if length is None))
    assert llm.target.branched or kind in ("lookup", "prediction")


@pytest.mark.parametrize("rule", ["coupled", "rejection", "block", leadout.rules.coupled])
def test_the_target_as_its_own_draft_is_always_accepted(tiny_llama, monkeypatch, rule):
    llm = leadout.load(tiny_llama, tiny_llama, draft_weights="stored", threads=1)
    depth = Proposer.depth  # of every 12 tokens, the sixth and seventh get no drafts
    monkeypatch.setattr(Proposer, "depth", lambda self, n: depth(self, n) * (n % 12 not in (6, 7)))
    chunks = llm.generate(
        PROMPT, max_tokens=37, draft_length=4, temperature=1, seed=1, rule=rule, stream=True
    )
    assert [(c.drafted, c.accepted) for c in chunks][1:] == [(4, 4), (0, 0), (0, 0), (4, 4)] * 3


@pytest.mark.parametrize("draft_length", [4, None])
@pytest.mark.parametrize("tokens", [[0] * 5, [], [0] * 100_000, [300, -1, 2**40]])
def test_a_useless_drafter_changes_nothing_and_costs_little(tiny_llama, tokens, draft_length):
    llm = Rig(tiny_llama, Scripted(lambda query: Draft(tokens)))
    stats = llm.same(max_tokens=200, draft_length=draft_length).stats
    assert stats.accepted == 0
    assert stats.drafted <= 4 * 199
    assert stats.decode_seconds < 1.04 * 1.01 * 199  # by the rig's clock


@pytest.mark.parametrize(
    "draft",
    [None, [1], Draft(None), Draft([1], [0.5, 0.5]), Draft([1], 0.5), Draft([1], probs=[1])],
)
def test_a_malformed_draft_is_refused(tiny_llama, draft):
    llm = Rig(tiny_llama, Scripted(lambda query: draft))
    with pytest.raises(LeadoutError, match="draft"):
        llm.generate(PROMPT, draft_length=2, rule="rejection", temperature=1)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_draft_whose_logits_are_not_finite_changes_nothing(tiny_llama, value, temperature):
    llm = Rig(tiny_llama, Scripted(lambda query: query.guess(np.full(300, value))))
    for draft_length in (3, None):
        out = llm.same(max_tokens=12, temperature=temperature, draft_length=draft_length)
        assert len(out.token_ids) == 12


@pytest.mark.parametrize("rule", ["coupled", "rejection"])
@pytest.mark.parametrize("sizes", [(300, 320), (320, 300)])
def test_vocabularies_may_be_padded_to_different_sizes(tmp_path, sizes, rule):
    folders = [write_llama(tmp_path / str(size), vocab_size=size) for size in sizes]
    for folder in folders:
        write_tokenizer(folder)
    llm = leadout.load(*folders, threads=1)
    chosen = {"max_tokens": 150, "temperature": 4, "seed": 1, "draft_length": 3, "rule": rule}
    out = llm.generate(PROMPT, **chosen)
    assert (max(out.token_ids) >= 300) == (sizes[0] > 300)
    assert_mixed(out)
    if rule == "coupled":
        assert outcome(out) == outcome(llm.generate(PROMPT, speculate=False, **chosen))


def test_a_draft_with_other_tokens_goes_through_text(tmp_path, tiny_llama):
    write_tokenizer(write_llama(tmp_path), shuffle_seed=1)
    assert "through text" in leadout.load(tiny_llama, tmp_path, threads=1).draft


def test_logprobs_are_the_targets_own_for_drafted_tokens_too(rig):
    out = rig.same(max_tokens=30, logprobs=2**31 - 1, temperature=0.5, top_k=5, draft_length=4)
    assert_mixed(out)
    for index, entry in enumerate(out.logprobs):
        prefix = rig.encode(PROMPT) + out.token_ids[:index]
        assert entry.top == rig.generate(prefix, max_tokens=1, logprobs=300).logprobs[0].top
        assert entry.logprob == dict(entry.top)[out.token_ids[index]]
        assert sum(np.exp(value) for _, value in entry.top) == pytest.approx(1, abs=1e-5)


def test_chunks_tell_which_drafts_were_rejected(tiny_llama):
    answer = Rig(tiny_llama).generate(PROMPT, max_tokens=9).token_ids
    llm = Rig(tiny_llama, reciting([*answer[:3], 0, 0]))
    chunk = list(llm.generate(PROMPT, max_tokens=9, draft_length=4, stream=True))[1]
    assert (chunk.token_ids, chunk.accepted, chunk.rejected_ids) == (answer[1:4], 2, (0, 0))


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_member_of_a_batch_equals_its_run_alone(tiny_pairs, family):
    llm = Rig(*tiny_pairs[family])
    members = [
        (PROMPT, {"max_tokens": 40}),
        ("a", {"max_tokens": 7, "draft_length": 2, "logprobs": 2}),
        ("long " * 70, {"max_tokens": 25, "temperature": 0.9, "top_p": 0.9}),
        ("b", {"max_tokens": 30, "speculate": False, "repetition_penalty": 1.5}),
        ("c", {"max_tokens": 30, "temperature": 1, "rule": "block", "draft_length": 3}),
        ("d", {"max_tokens": 12, "num_beams": 3}),
        ("e", {"max_tokens": 50, "stop": "e", "prediction": "anything"}),
    ]
    engine = llm.engine()
    batch = [engine.submit(prompt, seed=3, **own) for prompt, own in members]
    assert not engine.drain()
    outs = [sequence.output.completion() for sequence in batch]
    for out, (prompt, own) in zip(outs, members, strict=True):
        assert outcome(out) == outcome(llm.generate(prompt, seed=3, **own))
    assert len({out.stats.target_calls for out in outs}) > 3
    assert_mixed(*outs)

import numpy as np
import pytest

from leadout import Query
from leadout.cache.tokens import Tokens
from leadout.speculation.drafters import recycling
from leadout.speculation.drafters.recycling import RecyclingDrafter
from leadout.speculation.tree import Node, Tree
from tests.engine.rig import Rig, assert_mixed


def observe(state, text, likeliest):
    """A pass over `text`, in which the target predicts `likeliest[path]` after each path."""
    nodes = [Node(path, logits=20 * np.eye(50, dtype="f4")[t]) for path, t in likeliest.items()]
    RecyclingDrafter().observe(Tree(Tokens.of(text), None, frozenset(), nodes[:1], nodes), state)


def propose(state, text, limit=8):
    (draft,) = RecyclingDrafter().propose([Query(text, 0, 1, limit, (), state, None)])
    return draft


def test_what_the_target_predicted_after_rejected_drafts_is_drafted_later():
    observe(state := {}, [1, 2], {(): 3, (7,): 8, (7, 8): 9})
    draft = propose(state, [5, 7])
    assert (draft.tokens, draft.parents) == ([8, 9], [-1, 0])
    assert propose(state, [5, 7], limit=1).tokens == [8]
    assert propose(state, [5, 6]).tokens == propose({}, [5, 7]).tokens == []


def test_a_longer_key_outranks_a_shorter_one():
    observe(state := {}, [1, 7], {(): 8})
    observe(state, [2, 7], {(): 9})
    assert (propose(state, [1, 7]).tokens, propose(state, [2, 7]).tokens) == ([8, 9], [9, 8])


def test_the_table_is_bounded_and_ignores_logits_that_are_not_numbers(monkeypatch):
    monkeypatch.setattr(recycling, "MAX_KEYS", 6)
    state = {}
    for token in range(20):
        observe(state, [0, token], {(): 1})
    rows = [Node(logits=np.full(9, value, "f4")) for value in (np.nan, np.inf, -np.inf)]
    RecyclingDrafter().observe(Tree(Tokens.of([0, 30]), None, frozenset(), rows, rows), state)
    assert [*state["table"]] == [(0, 17), (17,), (0, 18), (18,), (0, 19), (19,)]


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_it_drafts_without_changing_the_text_or_remembering_another_request(
    tiny_llama, temperature
):
    rig = Rig(tiny_llama, drafter := RecyclingDrafter())
    assert_mixed(rig.same(min_tokens=150, max_tokens=150, temperature=temperature))
    sizes, propose = [], drafter.propose
    drafter.propose = lambda qs: sizes.append(len(qs[0].state["table"])) or propose(qs)
    for _ in range(2):
        rig.generate([5, 6], max_tokens=3, min_tokens=3, draft_length=1)
    assert sizes == [2, 2]

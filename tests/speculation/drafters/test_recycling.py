import math

import pytest

from leadout import Query
from leadout.cache.tokens import Tokens
from leadout.kernels._drafting import Nodes, RecyclingTable
from leadout.speculation.drafters.recycling import RecyclingDrafter
from tests.support.rig import Rig, assert_mixed


def observe(table, text, drafts, likeliest, logit=20.0):
    """A pass over `text` and a chain of drafts, in which the target predicts these tokens."""
    tree = Nodes(Tokens.of(text), (), 50)
    tree.add_scored(tree.attach(0, 0, drafts, None, None, 8, True))
    table.learn(tree, [([token], [logit]) for token in likeliest])


def candidates(table, text):
    found = dict(table.candidates(Nodes(Tokens.of(text), (), 50), 0))
    return sorted(found, key=found.get, reverse=True)


def test_what_the_target_predicted_after_rejected_drafts_is_drafted_later():
    observe(table := RecyclingTable(100), [1, 2], [7, 8], [3, 8, 9])
    assert (candidates(table, [5, 7])[0], candidates(table, [5, 7, 8])[0]) == (8, 9)
    assert candidates(RecyclingTable(100), [5, 7]) == []


def test_a_longer_key_outranks_a_shorter_one():
    observe(table := RecyclingTable(100), [1, 7], [], [8])
    observe(table, [2, 7], [], [9])
    assert (candidates(table, [1, 7]), candidates(table, [2, 7])) == ([8, 9], [9, 8])


def test_the_table_is_bounded_and_ignores_logits_that_are_not_numbers():
    table = RecyclingTable(12)
    for token in range(20):
        observe(table, [0, token], [], [token + 1])
    assert 6 <= len(table) <= 12
    assert candidates(table, [0, 19])[0] == 20
    for logit in (math.nan, math.inf, -math.inf):
        observe(table, [0, 30], [], [40], logit)
    assert 40 not in candidates(table, [0, 30])


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_it_drafts_without_changing_the_text_or_remembering_another_request(
    tiny_llama, temperature
):
    rig = Rig(tiny_llama, drafter := RecyclingDrafter())
    assert_mixed(rig.same(min_tokens=150, max_tokens=150, temperature=temperature))
    sizes, table = [], drafter.in_tree
    drafter.in_tree = lambda *asked: sizes.append(len(table(*asked))) or table(*asked)
    rig.generate([5, 6], max_tokens=3, min_tokens=3)
    assert sizes[0] == 0


def test_a_query_gets_the_likeliest_candidate():
    drafter, state = RecyclingDrafter(), {}
    observe(drafter.in_tree(state, ()), [1, 2], [7], [3, 8])
    assert drafter.propose([Query([5, 7], 0, 1, 4, (), state, None)])[0].tokens == [8]

from hypothesis import given, settings
from hypothesis import strategies as st

from leadout import Query
from leadout.cache.tokens import Tokens
from leadout.kernels._drafting import LookupIndex, Nodes
from leadout.speculation.drafters.lookup import LookupDrafter


def propose(tokens, limit=3, source=()):
    query = Query(tokens, 0, 0, limit, source, {}, guess=None)
    return LookupDrafter().propose([query])[0]


def test_the_longest_match_wins_over_the_latest():
    assert propose([1, 2, 3, 4, 5, 6, 9, 3, 7, 1, 2, 3]).tokens == [4, 5, 6]


def test_a_pattern_that_reaches_the_end_repeats():
    assert propose([5, 1, 2, 1, 2], limit=5).tokens == [1, 2, 1, 2, 1]


def test_a_new_token_gives_no_guess():
    assert not propose([1, 2, 3]).tokens


def test_an_encoders_prompt_is_searched_too():
    assert propose([0, 8], source=[7, 8, 9, 10, 11]).tokens == [9, 10, 11]


def test_a_longer_match_is_surer():
    assert propose([1, 2, 3, 4, 1, 2, 3]).confidence[0] > propose([9, 9, 3, 4, 3]).confidence[0]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([0, 0xD800, 0xDC00, 200_000]), min_size=1, max_size=40))
def test_it_agrees_with_a_slow_search(tokens):
    def matched(end):
        return max(n for n in range(end + 1) if tokens[end - n : end] == tokens[len(tokens) - n :])

    length, end = max((matched(end), end) for end in range(len(tokens)))
    assert list(propose(tokens, limit=1).tokens) == ([tokens[end]] if length else [])


def candidates(index, text, drafts=()):
    tree = Nodes(Tokens.of(text), (), 300_000)
    nodes = tree.attach(0, 0, drafts, None, None, len(drafts), True)
    return dict(index.candidates(tree, nodes[-1] if nodes else 0))


def test_in_a_tree_every_match_votes_and_the_longest_weighs_most():
    text = [1, 2, 3, 4, 9, 3, 5, 1]
    found = candidates(LookupIndex([]), text, drafts=[2, 3])
    assert [*found] == [4, 5]
    assert 1 > found[4] > 10 * found[5]
    assert [*candidates(LookupIndex([7, 8, 9]), [0, 8])] == [9]


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=20), min_size=1, max_size=4))
def test_an_index_follows_a_text_that_goes_back(texts):
    index = LookupIndex([])
    for text in texts:
        following = {text[at + 1] for at in range(len(text) - 1) if text[at] == text[-1]}
        assert candidates(index, text) == candidates(LookupIndex([]), text)
        assert candidates(index, text).keys() == following

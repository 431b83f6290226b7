from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.cache.tokens import Tokens

IDS = st.lists(st.integers(0, 2), max_size=5)
CHANGES = st.tuples(st.integers(0, 99), st.sampled_from(["extend", "draft", "cut"]), IDS)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(CHANGES, max_size=12))
def test_texts_that_share_an_array_behave_like_separate_lists(changes):
    texts = [(Tokens.of([1]), [1])]
    for which, change, ids in changes:
        text, plain = texts[which % len(texts)]
        if change == "cut":
            texts.append((text.prefix(len(ids)), plain[: len(ids)]))
        else:
            longer = text.extended(ids) if change == "extend" else text.with_drafts(tuple(ids))
            texts.append((longer, plain + ids))
        for text, plain in texts:
            assert [*text] == text.array().tolist() == plain
            assert (text[1:-1], text[-2:], text[::-1]) == (plain[1:-1], plain[-2:], plain[::-1])
            assert sorted(text.distinct()) == sorted({*plain})
            shared = max(n for n in range(len(plain) + 1) if plain[:n] == texts[-1][1][:n])
            assert text.shared_length(texts[-1][0]) == min(shared, len(texts[-1][1]))

import pytest

from leadout.cache.cached_tokens import CachedTokens


class ChainsOnly:
    trees, length = False, 0

    def new_cache(self, source):
        return self

    def keep(self, length, slots=()):
        self.length = length + len(slots)


@pytest.mark.parametrize("paths", [[()], [(7,)], [(), (7,), (7, 8)], [(7, 9)]])
def test_a_model_without_trees_is_sent_chains_even_for_what_it_has_scored(paths):
    cache = CachedTokens(model := ChainsOnly(), ())
    for wanted in ([(), (7,), (7, 8)], paths, paths):
        span, rows = cache.score([4, 5, 6], wanted)
        assert span.parents == list(range(model.length - 1, model.length - 1 + len(span.tokens)))
        assert [span.tokens[row - span.scored] for row in rows] == [(6, *p)[-1] for p in wanted]
        model.length += len(span.tokens)

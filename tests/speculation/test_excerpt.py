import pytest

from leadout.cache.tokens import Tokens
from leadout.speculation import excerpt
from leadout.speculation.excerpt import Excerpt
from tests.support.rig import PROMPT, Rig, assert_mixed


@pytest.fixture(autouse=True)
def small_excerpts(monkeypatch):
    for name, size in {"OPENING": 4, "RECENT": 24, "JUMP": 16}.items():
        monkeypatch.setattr(excerpt, name, size)


def test_a_long_text_keeps_its_opening_and_its_end():
    text, cut, starts = Tokens.of([0]), Excerpt(), set()
    for length in range(2, 120):
        text = text.extended([length - 1])
        ids = [*cut.of(text)]
        starts.add(start := ids[4] if length > 4 else 4)
        assert ids == [*range(min(length, 4)), *range(start, length)] == [*Excerpt().of(text)]
        assert min(length, 24) <= len(ids) < 44
    assert starts == {4, 16, 32, 48, 64, 80}
    assert cut.of(text.prefix(118).extended([7]))[-2:] == [117, 7]


@pytest.mark.parametrize(("rule", "is_whole"), [("coupled", False), ("rejection", True)])
def test_a_draft_model_reads_it_unless_that_would_change_a_seeds_text(tiny_pairs, rule, is_whole):
    target, draft = tiny_pairs["llama"]
    rig = Rig(target, str(draft))
    model, rows = rig._drafts.drafters[-1].model, []
    forward = model.forward
    model.forward = lambda spans: rows.append(len(spans[0].tokens)) or forward(spans)
    assert_mixed(
        rig.same(prompt := rig.encode(PROMPT * 4), draft_length=2, rule=rule, max_tokens=60)
    )
    assert len(prompt) > 100
    assert (rows[0] > 50) == is_whole

import random

import pytest

from leadout.text.markdown.elements import as_markdown, split_pieces, text_of
from leadout.text.markdown.parser import finished_blocks

ANSWER = """# A **bold** start

1. 1 apple, [docs](https://example.com/ docs) and [a](https://example.com/b) b
   ```python
   def f():
   \treturn `x`

   ```
2. `code` 🇫🇷

| a | b |
|--:|---|
| 1 | 1 |

> quoted\r
> twice
"""


def walk(nodes):
    for node in nodes:
        if not isinstance(node, str):
            yield node
            yield from walk(node.children)


def shown(nodes):
    return "".join(node if isinstance(node, str) else shown(node.children) for node in nodes)


def tags(text):
    return [node.tag for node in walk(as_markdown([("plain", text)])) if node.tag != "span"]


def cut_at_random(text, seed):
    """Each piece's kind is its offset, so a mark says where in the source it came from."""
    cuts = sorted(random.Random(seed).sample(range(1, len(text)), 60))
    for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True):
        yield from [("rejected", f"```{start}"), (str(start), text[start:end])]


@pytest.mark.parametrize("seed", range(5))
def test_marks_change_no_text_and_every_rejected_draft_is_placed_in_order(seed):
    pieces = [*cut_at_random(ANSWER, seed)]
    nodes = as_markdown(pieces)
    assert shown(nodes) == shown(as_markdown([("plain", ANSWER)]))
    rejected = [node.attributes["data-text"] for node in walk(nodes) if node.tag == "del"]
    assert rejected == [text for kind, text in pieces if kind == "rejected"]
    for node in walk(nodes):
        if node.tag == "span":
            assert node.children[0] in dict(pieces)[node.attributes["class"]]


def test_text_takes_its_own_mark_and_not_that_of_markup_like_it():
    pieces = [("plain", "1. "), ("accepted", "1"), ("plain", "[a](http://b)"), ("corrected", "b")]
    spans = [node for node in walk(as_markdown(pieces)) if node.tag == "span"]
    assert [span.attributes["class"] for span in spans] == ["accepted", "plain", "corrected"]


@pytest.mark.parametrize(
    "text",
    [
        "<script>alert(1)</script> List<String> &amp; \\(x\\)",
        "[click](javascript:alert(1)) and handlers[name](x)",
        "2*3*4 and __init__\n[1]: a footnote",
        "> " * 30 + "deep",
    ],
)
def test_what_is_not_safe_markup_stays_text(text):
    assert shown(as_markdown([("plain", text)])) == text
    assert set(tags(text)) <= {"p", "div", "button", "pre", "code"}


def test_an_image_is_only_a_link():
    assert tags("![cat](https://example.com/cat.png)") == ["p", "a"]


def test_finished_blocks_take_their_own_pieces():
    pieces, blocks = [*cut_at_random(ANSWER, 0)], finished_blocks(ANSWER)
    groups = split_pieces(pieces, blocks)
    assert [*map(text_of, groups)] == [*blocks, "> quoted\r\n> twice\n"]
    assert sum(kind == "rejected" for group in groups for kind, _ in group) == 61

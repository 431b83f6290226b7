import io
import re

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from leadout.cli.output import markdown
from tests.support.tiny_models import write_llama

ANSWER = """# Title

Some **bold** text about List<String>, \\(x\\), &#27; and 2*3*4.
A second line, __init__, and [a link](http://example.com/a).

1. one

2. two
   - inner

```python
if a:

    b = 1
```

| name | value |
|---|---|
| a | 0123456789012345678901234567890123456789012345678901234567890123456789END |

[1]: footnote
"""


def screen_after(pieces, height=8, close=True):
    """The lines on a terminal of this height and in its scrollback, without their styles."""
    console = Console(file=io.StringIO(), force_terminal=True, width=70, height=height)
    view = markdown.MarkdownView(console)
    for piece in pieces:
        view.add(piece)
    before_close = console.file.getvalue()
    if close:
        view.close()
    lines, row = [""], 0
    for part in re.split(r"(\x1b\[[\d;?]*[A-Za-z]|\n|\r)", console.file.getvalue()):
        if part == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif part == "\x1b[1A":
            row = max(row - 1, len(lines) - height, 0)
        elif part == "\x1b[2K":
            lines[row] = ""
        elif not part.startswith(("\x1b", "\r")):
            lines[row] += part
    return "\n".join(lines).rstrip(), before_close


@pytest.fixture(autouse=True)
def draw_every_piece(monkeypatch):
    monkeypatch.setattr(markdown, "DRAWING_SHARE", float("inf"))
    monkeypatch.setenv("TERM", "xterm")


@pytest.mark.parametrize("size", [1, 7])
def test_the_screen_is_the_same_however_the_text_arrives(size):
    pieces = [ANSWER[at : at + size] for at in range(0, len(ANSWER), size)]
    screen, before_close = screen_after(pieces, height=5)
    assert screen == screen_after([ANSWER])[0]
    assert "\x1b[1mbold" in before_close


def test_only_markup_is_hidden():
    screen, _ = screen_after([ANSWER + "\x1b[2J"])
    assert screen.startswith(
        "Title\n\nSome bold text about List<String>, \\(x\\), &#27; and 2*3*4.\nA"
    )
    for kept in (
        "__init__, and a link (http://example.com/a)",
        "\nif a:\n\n    b = 1\n",
        "END",
        "[1]: foot",
        "\\x1b[2J",
    ):
        assert kept in screen


def test_a_block_taller_than_the_screen_is_printed_once():
    lines = [f"line {number}\n" for number in range(30)]
    assert screen_after(["```\n", *lines])[0] == "".join(lines).rstrip()


LONG_BLOCKS = {
    "code": ("```python\n", "x = f({})\n"),
    "code in a list": ("1. Run:\n   ```\n", "   # - step {}\n"),
    "list": ("", "{0}. item {0}\n"),
    "table": ("| a | b |\n|---|---|\n", "| {:03} | x |\n"),
    "poem": ("", "line {}\n"),
    "one line": ("", "word {} " + "and so on " * 7),
}


def long_block(kind, count):
    opening, line = LONG_BLOCKS[kind]
    return [opening, *(line.format(number) for number in range(1, count + 1))]


@pytest.mark.parametrize("kind", LONG_BLOCKS)
def test_the_work_of_a_drawing_does_not_grow_with_the_block(kind, monkeypatch):
    sizes, parse = [], MarkdownIt.parse
    monkeypatch.setattr(
        MarkdownIt, "parse", lambda self, text: sizes.append(len(text)) or parse(self, text)
    )
    screen_after(long_block(kind, 45), height=4, close=False)
    third = len(sizes) // 3
    assert max(sizes[-third:]) <= 1.1 * max(sizes[:third])


@pytest.mark.parametrize("kind", [kind for kind in LONG_BLOCKS if kind != "one line"])
def test_a_long_block_shows_its_end_while_written_and_is_whole_at_last(kind):
    pieces = long_block(kind, 16)
    whole = screen_after(["".join(pieces)])[0]
    assert whole.endswith(screen_after(pieces, close=False)[0].partition("\n")[2])
    assert screen_after([*pieces, "\n"])[0] == whole


@pytest.mark.parametrize(("opening", "start"), [("", "<think>\n"), ("<think>\n", "")])
def test_a_terminal_dims_thinking_and_a_pipe_gets_the_text(
    terminal, command, tmp_path, opening, start
):
    text, model = start + "Hmm.\n</think>\n\nIt is **so**.", write_llama(tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}" + opening + "\n")
    (rule := tmp_path / "rule.py").write_text(f"""
from leadout.text import Tokenizer
from pathlib import Path
TOKENS = iter(Tokenizer.from_folder(Path({str(model)!r})).encode({text + "<|im_end|>"!r}))
def recite(drafts, q, p, noise):
    return [next(TOKENS)]
""")
    flags = ["run", "hi", "--model", model, "--threads", 1, "--rule", f"{rule}:recite"]
    shown = terminal(*flags).until("tokens/s")
    assert "".join(re.findall(r"\x1b\[2m([^\x1b]*)", shown.partition("\n")[2])).startswith("Hmm.")
    assert "It is \x1b[1mso\x1b[0m." in shown
    assert "think>" not in shown
    assert command(*flags).out == text

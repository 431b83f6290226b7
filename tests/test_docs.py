"""The docs' links lead somewhere, and their examples run."""

import re
from pathlib import Path

import pytest

import leadout

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"(?ms)^```(\w*)\n(.*?)^```$")
SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B"))
MOST_TOKENS = 64
# The other pages' examples need a server or a cluster, and have tests beside those.
RUNNABLE = [
    "README.md",
    "docs/extending.md",
    "docs/library.md",
    "docs/receipts.md",
    "docs/rules.md",
    "docs/torch.md",
]


def examples(page):
    return [code for kind, code in FENCED.findall(page.read_text("utf-8")) if kind == "python"]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)$", prose(page))
    return {re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-") for text in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve_and_examples_parse(page):
    broken = []
    for link in re.findall(r"\]\(([^\s:)]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []
    for code in examples(page):
        compile(code, page.name, "exec")


@pytest.mark.parametrize("name", RUNNABLE)
def test_examples_run(name, monkeypatch, tmp_path):
    """In order, on the small model, and with answers cut short."""

    def shortened(method):
        def call(self, prompt, **settings):
            most = min(settings.get("max_tokens") or MOST_TOKENS, MOST_TOKENS)
            return method(self, prompt, **settings | {"max_tokens": most})

        return call

    for method in "generate", "chat", "generate_many", "chat_many":
        monkeypatch.setattr(leadout.LLM, method, shortened(getattr(leadout.LLM, method)))
    monkeypatch.chdir(tmp_path)
    blocks, names = examples(ROOT / name), {}
    assert blocks
    for code in blocks:
        exec(compile(code.replace(LARGE, SMALL), name, "exec"), names)

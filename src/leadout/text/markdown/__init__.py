"""A model's answer as Markdown, for the terminal, the server's page and the benchmark's report."""

from importlib.resources import files


def asset(name: str) -> str:
    """`answer.css` or `copy.js`, which both the page and the report inline."""
    return files(__name__).joinpath(name).read_text(encoding="utf-8")

"""A model's answer as Markdown, for the terminal, the server's page and the benchmark's report."""

import base64
import hashlib
from importlib.resources import files


def asset(name: str) -> str:
    """`answer.css` or `copy.js`, which both the page and the report inline."""
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def policy_hash(source: str) -> str:
    """What a Content Security Policy needs to allow this inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"

"""Finds the reasoning efforts that a chat template has, by trying each."""

import re
from collections.abc import Sequence
from typing import get_args

from leadout.server.requests import Effort
from leadout.text import Tokenizer
from leadout.text.template_sandbox import TemplateFailure

EFFORTS: tuple[Effort, ...] = get_args(Effort)  # in rising order
USUAL_EFFORTS = ("low", "medium", "high")
UNKNOWN_EFFORT = "unheard-of"


def efforts_of(tokenizer: Tokenizer, template: str) -> list[Effort]:
    """Of the usual three and any others that the template names, those that it does not refuse."""

    def prompt(effort: str) -> str:
        hello, variables = [{"role": "user", "content": "Hi"}], {"reasoning_effort": effort}
        try:
            return tokenizer.render_chat(hello, chat_template=template, template_kwargs=variables)
        except TemplateFailure:
            return ""

    # A template that prints whatever it is given, as gpt-oss's does, says nothing of its levels.
    prints_any = UNKNOWN_EFFORT in prompt(UNKNOWN_EFFORT)
    named = () if prints_any else re.findall(r"""["'](\w+)["']""", template)
    return [effort for effort in EFFORTS if effort in (*USUAL_EFFORTS, *named) and prompt(effort)]


def nearest_effort(wanted: Effort, efforts: Sequence[Effort]) -> Effort | None:
    """Of two that are equally near, the higher. Only "none" itself is near "none"."""
    fitting = [effort for effort in reversed(efforts) if effort != "none" or wanted == "none"]
    place = EFFORTS.index(wanted)
    return min(fitting, key=lambda effort: abs(EFFORTS.index(effort) - place), default=None)

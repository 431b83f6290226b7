"""Drops the oldest turns of a conversation that has outgrown the context."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate

from leadout.errors import PromptTooLongError
from leadout.server.requests import Turn
from leadout.server.settings import MAX_MESSAGES
from leadout.text.chat import ChatPrompt


def truncated(
    turns: Sequence[Turn],
    encode: Callable[[Sequence[Turn]], ChatPrompt],
    context: int,
    max_tokens: int | None,
) -> ChatPrompt:
    """The prompt of as many recent turns as leave room to answer. System messages and the user's
    last message always stay, and a call stays or goes with its results."""
    room = min(max_tokens, context // 4) if max_tokens else context // 8
    last_user = max((n for n, turn in enumerate(turns) if turn["role"] == "user"), default=0)

    def since(start: int) -> list[Turn]:
        return [
            t for n, t in enumerate(turns) if n >= start or n == last_user or t["role"] == "system"
        ]

    @cache
    def fitting(start: int) -> ChatPrompt | None:
        try:
            prompt = encode(kept) if len(kept := since(start)) <= MAX_MESSAGES else None
        except PromptTooLongError:
            return None
        return prompt if prompt and len(prompt.tokens) + room <= context else None

    # At four characters a token, each step drops an eighth of the context.
    starts = _starts(turns, last_user, step_chars=max(context // 2, 1))
    first = 0 if fitting(0) else bisect_left(starts, True, key=lambda n: bool(fitting(n)))
    start = starts[min(first, len(starts) - 1)]
    return fitting(start) or encode(since(start))


def _starts(turns: Sequence[Turn], last_user: int, step_chars: int) -> list[int]:
    """The turns at which the kept history may begin, about a step apart. They do not move as the
    conversation grows, so consecutive requests share a cached prefix. Dropping one turn at a time
    would prefill every request in full."""
    sizes = accumulate((len(str(turn)) for turn in turns), initial=0)
    first_in_step: dict[int, int] = {0: 0}
    last = 0
    for index, (turn, before) in enumerate(zip(turns, sizes, strict=False)):
        if turn["role"] == ("user" if index <= last_user else "assistant"):
            first_in_step.setdefault(before // step_chars, last := index)
    return sorted({*first_in_step.values(), last})

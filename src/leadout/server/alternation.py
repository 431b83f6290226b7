"""Rewrites a conversation for templates that take roles only in a certain order."""

from collections.abc import Sequence

from leadout.server.requests import Turn


def with_late_system_as_user(turns: Sequence[Turn]) -> list[Turn]:
    """Some templates refuse a system message after the first message, and some drop it."""
    first, *rest = with_one_system_turn(turns)
    return [first, *map(_system_as_user, rest)]


def with_one_system_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Merges the system turns that a conversation starts with."""
    start = next((n for n, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
    return [*_merged(turns[:start], {("system", "system")}), *turns[start:]]


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """The user and the assistant take turns, and the user starts. A tool's result is followed by
    the assistant, so what the user says at that point joins the result."""
    pairs = {("user", "user"), ("assistant", "assistant"), ("tool", "user")}
    merged = _merged(with_late_system_as_user(turns), pairs)
    start = int(merged[0]["role"] == "system")
    if start < len(merged) and merged[start]["role"] == "assistant":
        merged.insert(start, {"role": "user", "content": ""})
    return merged


def with_two_roles(turns: Sequence[Turn]) -> list[Turn]:
    """For templates that have no system role and take one tool result at a time."""
    return _merged([*map(_system_as_user, turns)], {("user", "user"), ("tool", "tool")})


def with_stray_results_as_user(turns: Sequence[Turn]) -> list[Turn]:
    """A client may have dropped a result's call, or put another message between the two."""
    shaped: list[Turn] = []
    for turn in turns:
        last = shaped[-1] if shaped else {}
        if turn["role"] == "tool" and not (last.get("role") == "tool" or last.get("tool_calls")):
            shaped.append({"role": "user", "content": f"A tool returned:\n{turn['content']}"})
        else:
            shaped.append(turn)
    return shaped


def _system_as_user(turn: Turn) -> Turn:
    return turn | {"role": "user"} if turn["role"] == "system" else turn


def _merged(turns: Sequence[Turn], pairs: set[tuple[str, str]]) -> list[Turn]:
    """A turn joins the one before it if their roles are one of `pairs`."""
    merged: list[Turn] = []
    for turn in turns:
        if not merged or (merged[-1]["role"], turn["role"]) not in pairs:
            merged.append(dict(turn))
            continue
        last = merged[-1]
        for key in {"content", "reasoning_content"} & turn.keys():
            last[key] = "\n\n".join(filter(None, (last.get(key), turn[key])))
        if "tool_calls" in turn:
            last["tool_calls"] = [*last.get("tool_calls", ()), *turn["tool_calls"]]
    return merged

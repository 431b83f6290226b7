"""Tells a model's thinking from its answer."""

OPEN, CLOSE = "<think>", "</think>"


class Thinking:
    def __init__(self, prompt: str) -> None:
        self._held = OPEN if prompt.rstrip().endswith(OPEN) else ""
        self._given, self._answering = 0, False

    def split(self, text: str, last: bool = False) -> tuple[str, str]:
        """What `text` adds to the thought and to the answer."""
        if self._answering:
            return "", text
        self._held += text
        start = self._held.lstrip()
        if not start.startswith(OPEN):
            self._answering = last or not OPEN.startswith(start)
            return "", self._held if self._answering else ""
        thought, closed, answer = start.removeprefix(OPEN).partition(CLOSE)
        self._answering = bool(closed and answer.strip())
        thought = (thought if closed or last else thought[: -len(CLOSE)]).strip()
        given, self._given = self._given, len(thought)
        return thought[given:], answer.lstrip()

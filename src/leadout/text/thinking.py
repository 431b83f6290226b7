"""The forms in which models think before they answer, and a splitter of thought from answer."""

from dataclasses import dataclass

from leadout.text.markers import find_marker


@dataclass(frozen=True)
class ThinkingForm:
    opening: str
    closing: str
    resumption: str = ""  # follows the closing
    answer_opening: str = ""  # precedes an answer, with or without a thought
    other_markers: tuple[str, ...] = ()  # that the model may write between these

    def holds(self, marker: str) -> bool:
        texts = self.opening, self.closing, self.resumption, self.answer_opening
        return marker in self.other_markers or any(marker in text for text in texts)


THINK_TAGS = ThinkingForm("<think>", "</think>")
MISTRAL = ThinkingForm("[THINK]", "[/THINK]")
GEMMA = ThinkingForm("<|channel>thought", "<channel|>")
HARMONY = ThinkingForm(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    resumption="<|start|>assistant",
    answer_opening="<|channel|>final<|message|>",
    other_markers=("<|constrain|>",),
)
FORMS = HARMONY, GEMMA, MISTRAL, THINK_TAGS


def thinking_form(template: str) -> ThinkingForm | None:
    """The form that a chat template mentions, if any."""
    form = next((form for form in FORMS if form.opening in template), None)
    return form or (THINK_TAGS if THINK_TAGS.closing in template else None)


class ThoughtSplitter:
    """Splits a stream into thought and answer, with the same result however it is chunked.

    A thought counts only at the start. Its markers, and the space around them, are dropped.
    """

    def __init__(self, form: ThinkingForm | None, opened: bool = False) -> None:
        """With no form, nothing is a thought. `opened` means that the prompt began one."""
        self._form, self.is_thinking, self._at_start = form, opened, True
        self.has_thought = opened
        self.held = ""  # the end of the text so far, which may yet be thought or answer

    def add(self, text: str, last: bool = False) -> tuple[str, str]:
        """What this piece adds to the thought, and to the answer."""
        self.held, thought = self.held + text, ""
        while form := self._form:
            if self.is_thinking:
                thought += self._take_thought(form, last)
                if self.is_thinking:
                    return thought, ""
            elif not self._take_opening(form, last):
                return thought, ""
        answer, self.held = self.held, ""
        return thought, answer

    def _take_thought(self, form: ThinkingForm, last: bool) -> str:
        held = self.held.lstrip() if self._at_start else self.held
        self._at_start &= not held
        end, closing = find_marker(held, [form.closing], last)
        thought = held[:end] if last and not closing else held[:end].rstrip()
        self.held = held[end + len(closing) :] if closing else held[len(thought) :]
        self.is_thinking = not closing
        return thought

    def _take_opening(self, form: ThinkingForm, last: bool) -> bool:
        """False while the text is too short to tell what it opens."""
        start = self.held.lstrip()
        self.held = start if self.has_thought else self.held
        openings = [text for text in (form.opening, form.resumption, form.answer_opening) if text]
        found = next((text for text in openings if start.startswith(text)), None)
        if found is None and not last and any(text.startswith(start) for text in openings):
            return False
        if found:
            self.held = start.removeprefix(found)
        if found == form.opening:
            self.is_thinking = self._at_start = self.has_thought = True
        elif found != form.resumption:
            self._form = None
        return True

"""A chat's turns, and keeping them within the context."""

from dataclasses import replace

from leadout.cli.answers import Answerer, closing_line, is_cut_by_context
from leadout.cli.chat.keyboard import Keyboard, deferred_interrupt
from leadout.cli.flags.framing import said_by
from leadout.cli.output.terminal import note
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.settings import Settings

History = list[dict[str, str]]  # a user's message and its answer for each turn


class Conversation:
    """A turn that fails or is cancelled leaves the history as it was."""

    def __init__(self, answerer: Answerer, keyboard: Keyboard) -> None:
        self._answerer, self._keyboard = answerer, keyboard
        self.history: History = []
        self.unanswered: str | None = None  # the last message, if it got no answer

    @property
    def settings(self) -> Settings:
        return self._answerer.settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        self._answerer = replace(self._answerer, settings=settings)

    @property
    def system(self) -> str | None:
        return self._answerer.framing.system

    @system.setter
    def system(self, text: str | None) -> None:
        answerer = replace(self._answerer, framing=replace(self._answerer.framing, system=text))
        # Some templates refuse a system message. Report that now, and not at every turn.
        answerer.prompt([said_by("user", "Hello")])
        self._answerer = answerer

    def say(self, text: str) -> None:
        self.unanswered = text
        self.history = self._turn(self.history, said_by("user", text))
        self.unanswered = None

    def answer_again(self) -> None:
        *earlier, question, _ = self.history
        self.history = self._turn(earlier, question)

    def restart(self, history: History) -> None:
        self.history, self.unanswered = history, None

    def _turn(self, history: History, question: dict[str, str]) -> History:
        """Answer the question, and return the new history."""
        while True:
            try:
                with self._keyboard.without_echo(), deferred_interrupt() as between_steps:
                    completion = self._answerer.answer([*history, question], between_steps)
            except PromptTooLongError:
                shorter = self._shortened(history, question)
                if not self._may_drop(history, shorter, "The context is full."):
                    raise LeadoutError(
                        "the context is full; write a shorter message, or /clear the conversation"
                    ) from None
                history = shorter
                continue
            note(closing_line(completion, self.settings))
            is_cut = is_cut_by_context(completion, self.settings)
            # A piped answer is already written and cannot be redone, so the next turn makes room.
            if history and is_cut and self._keyboard.interactive:
                shorter = self._shortened(history, question)
                if self._may_drop(history, shorter, "The context cut the answer off."):
                    history = shorter
                    continue
            return [*history, question, said_by("assistant", completion.text)]

    def _shortened(self, history: History, question: dict[str, str]) -> History:
        """Halve the history until it fits. Every drop costs a new prefill, so it drops many
        turns."""
        framing, llm = self._answerer.framing, self._answerer.loaded.llm
        while True:
            history = history[len(history) - len(history) // 4 * 2 :]
            try:
                framing.start(llm, [*history, question], self.settings)
            except PromptTooLongError:
                if not history:
                    raise
            else:
                return history

    def _may_drop(self, history: History, shorter: History, cause: str) -> bool:
        turns = f"the oldest {(len(history) - len(shorter)) // 2} of {len(history) // 2} turns"
        if self._keyboard.interactive:
            return self._keyboard.agrees(f"{cause} Drop {turns} and try again?")
        note(f"{cause} Dropping {turns}.", "yellow")
        return True

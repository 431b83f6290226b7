"""gpt-oss's form, Harmony: an answer is a series of messages, each with a header."""

import re
from collections.abc import Sequence

from leadout.server.requests import Offer, Turn
from leadout.server.tools.form import ToolForm, with_words_as_thought
from leadout.server.tools.parameters import arguments_schema
from leadout.server.tools.reader import AnswerReader
from leadout.server.tools.rules import Rules
from leadout.server.tools.scanner import Waiting
from leadout.text.thinking import HARMONY

_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


class Harmony(ToolForm):
    name, opening, closing = "Harmony", "<|channel|>commentary to=functions.", HARMONY.closing

    def history(self, turns: Sequence[Turn]) -> list[Turn]:
        """Its template writes only a turn's first call, and names a result after the last call.
        So each call becomes a turn of its own, followed by its result."""
        ordered: list[Turn] = []
        unanswered: list[Turn] = []
        for turn in map(with_words_as_thought, turns):
            if turn["role"] == "tool" and unanswered:
                ids = [each["tool_calls"][0]["id"] for each in unanswered]
                call_id = turn.get("tool_call_id")
                ordered += [unanswered.pop(ids.index(call_id) if call_id in ids else 0), turn]
                continue
            ordered += unanswered
            unanswered = [
                {"role": "assistant", "content": "", "tool_calls": [call]}
                for call in turn.get("tool_calls", ())
            ]
            if not unanswered:
                ordered.append(turn)
            elif thought := turn["reasoning_content"]:
                unanswered[0]["thinking"] = thought
        return ordered + unanswered

    def read_answer(self, reader: AnswerReader) -> Waiting[None]:
        scanner = reader.scanner
        while True:
            start, pieces = scanner.at, list[str]()
            yield from scanner.accept(HARMONY.resumption)
            yield from scanner.skip_space()
            if (yield from scanner.peek("<|channel|>", "to=functions.")):
                yield from scanner.until(["<|message|>"], pieces.append)
            else:  # the thought's splitter has taken the header
                scanner.at = start
            header = "".join(pieces)
            if recipient := _RECIPIENT.search(header):
                call = self.read_calls(reader, recipient[1])
                if (yield from reader.calls(call, scanner.at, self.closing)):
                    continue
            is_thought = "<|channel|>analysis" in header and not recipient
            emit = reader.thought if is_thought else reader.text
            if not (yield from scanner.until([self.closing], emit)):
                return

    def read_calls(self, reader: AnswerReader, name: str = "") -> Waiting[None]:
        reader.begin_call()
        reader.name(name)
        yield from reader.copy_arguments()
        yield from reader.scanner.expect_or_end(self.closing)

    def grammar(self, rules: Rules, offer: Offer) -> str:
        """The model ends its turn after one call."""
        return rules.either(
            rules.literal(f"{function.name} <|constrain|>json<|message|>")
            + f" {rules.json(arguments_schema(function))}"
            for function in offer.functions
        )

"""Finds the answers in a file of results, and compares each with what the model writes."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from leadout.engine.receipt import FORMAT
from leadout.engine.results import Completion
from leadout.errors import LeadoutError
from leadout.files.batch_results import json_line
from leadout.files.text_files import display_name, read_text, unfenced
from leadout.receipts.receipt import Receipt
from leadout.receipts.replay import require_same_tokens
from leadout.receipts.replies import Shown, expected_forms, is_echo, shown_by
from leadout.text import Tokenizer

MAX_BYTES = 2**29
_SPACE = re.compile(r"\s*")
# The field that holds the answer, in a result of leadout's and in each protocol's reply.
_ANSWER_FIELDS = (("text", str), ("choices", list), ("output", list), ("content", list))


@dataclass(frozen=True)
class Claim:
    """An answer as its result presents it. These fields are checked as well as the receipt, because
    they are what a person reads."""

    name: str
    receipt: object = None
    fields: Mapping[str, Any] | None = None  # of the result, the reply or the choice
    route: str | None = None  # the server's: chat, text, responses or messages
    problem: str | None = None  # why it fails whatever its receipt says

    def alternatives(self, name: str) -> int | None:
        """How many top log-probabilities it gives at each position, if it gives any."""
        entries = None if self.route or self.fields is None else self.fields.get(name)
        if not isinstance(entries, list):
            return None
        tops = [entry.get("top") if isinstance(entry, dict) else None for entry in entries]
        return min((len(top) if isinstance(top, list) else 0 for top in tops), default=0)


def read_results(path: Path) -> Iterator[tuple[str, object]]:
    """Yields each JSON value in the file with a label such as "line 3". A value may span lines."""
    text = unfenced(read_text(path, limit=MAX_BYTES))
    if re.match(r"\s*(data|event):", text):
        raise LeadoutError(
            f"{display_name(path)} is a saved stream; save a whole reply, or its receipt alone"
        )
    decoder, at, line = json.JSONDecoder(object_pairs_hook=_without_repeats), 0, 1
    while (start := _SPACE.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise LeadoutError(
                f"{display_name(path)} is not valid JSON from line {line} ({error}); "
                "verify the file as leadout wrote it"
            ) from None
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, at)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses repeated keys, since another JSON reader might show the value that was not
    checked."""
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has one key twice")
    return fields


def claims_of(name: str, result: object) -> Iterator[Claim]:
    if isinstance(result, Completion):
        result = json.loads(json_line(asdict(result)))
    if not isinstance(result, Mapping):
        yield Claim(name, problem="it is not a result, which is a JSON object")
        return
    held = [field for field, kind in _ANSWER_FIELDS if isinstance(result.get(field), kind)]
    if result.get("error") is not None:
        yield Claim(name, problem="it is an error, not an answer")
    elif len(held) != 1 or result.get("choices") == []:
        yield Claim(name, problem="it is not a result of leadout's, nor a reply of its server")
    elif held == ["choices"]:
        for number, choice in enumerate(result["choices"]):
            yield _choice(f"{name}, choice {number}", choice, result)
    elif held != ["text"]:
        route = "responses" if held == ["output"] else "messages"
        yield Claim(name, result.get("receipt"), result, route)
    else:
        earlier = result.get("earlier_answers", [])
        turns = [*(earlier if isinstance(earlier, list) else [None]), result]
        for number, turn in enumerate(turns, 1):
            yield _turn(f"{name}, turn {number}" if earlier else name, turn)


def _turn(name: str, result: object) -> Claim:
    if not isinstance(result, Mapping) or not isinstance(result.get("text"), str):
        return Claim(name, problem="it is not a result of leadout's")
    return Claim(name, result if result.get("format") == FORMAT else result.get("receipt"), result)


def _choice(name: str, choice: object, reply: Mapping[str, Any]) -> Claim:
    if not isinstance(choice, dict) or ("message" in choice) == ("text" in choice):
        return Claim(name, problem="it is not a choice of a whole reply")
    shared = {
        field: reply[field] for field in ("model_digest", "prompt_token_ids") if field in reply
    }
    return Claim(
        name, choice.get("receipt"), choice | shared, "text" if "text" in choice else "chat"
    )


def require_true(claim: Claim, receipt: Receipt, answer: Completion, tokenizer: Tokenizer) -> None:
    """Raise at the first difference between the claim or its receipt and the model's `answer`."""
    fields = claim.fields or {}
    if fields.get("token_ids") is not None:
        require_same_tokens(fields["token_ids"], answer.token_ids, tokenizer)
    _require_same("text", receipt.text, answer.text)
    _require_same("ending", receipt.finish_reason, answer.finish_reason)
    truth = {"model_digest": receipt.model_digest, "prompt_token_ids": receipt.prompt_ids}
    if claim.route is None:
        _require_same("text", fields["text"], answer.text)
        _require_same("ending", fields.get("finish_reason"), answer.finish_reason)
        written = json.loads(json_line(asdict(answer)))
        names = "seed", "choice", "lossy", "logprobs", "prompt_logprobs"
        truth |= {name: written[name] for name in names}
    else:
        _require_reply(claim.route, shown_by(claim.route, fields), receipt, tokenizer)
    for name, value in truth.items():
        if fields.get(name) not in (None, value):
            raise LeadoutError(f'its "{name}" does not agree with its receipt and the model')


def _require_reply(route: str, shown: Shown, receipt: Receipt, tokenizer: Tokenizer) -> None:
    for expected in expected_forms(route, receipt, shown.custom_tools):
        if shown == expected or (route == "text" and is_echo(shown, expected, receipt, tokenizer)):
            return
    _require_same("ending", shown.ending, expected.ending)
    _require_same("thought", shown.thought, expected.thought)
    _require_same("text", shown.text, expected.text)
    _require_same("tool calls", json.dumps(shown.calls), json.dumps(expected.calls))
    raise LeadoutError("it does not show what the model writes")


def _require_same(what: str, given: object, written: str) -> None:
    if given == written:
        return
    if what == "ending" or not isinstance(given, str):
        raise LeadoutError(f"its {what} is {repr(given)[:40]}, but the model's is {written[:40]!r}")
    at = next(index for index in count() if given[index : index + 1] != written[index : index + 1])
    raise LeadoutError(
        f"at character {at + 1} of its {what}, it has {given[at : at + 30]!r}, "
        f"but the model writes {written[at : at + 30]!r}"
    )

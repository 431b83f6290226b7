"""Has the model write a receipt's answer again, with that answer as its draft.

The engine's own step accepts a draft only where the model would have chosen it. So a true answer
costs what a prefill of it does, and a false one ends at its first wrong token.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest

from leadout.engine.llm_engine import LLMEngine
from leadout.engine.results import Completion
from leadout.engine.streams import Stream, chunks_of
from leadout.errors import LeadoutError, PromptTooLongError
from leadout.receipts.receipt import Receipt
from leadout.settings import MAX_DRAFT_LENGTH, Settings
from leadout.speculation.drafters.protocol import DeclaredDrafter, Draft, Query
from leadout.text import Tokenizer
from leadout.text.infill import InfillPrompt


class _AnswerDrafter(DeclaredDrafter):
    def __init__(self, answer: Sequence[int]) -> None:
        self._answer = answer

    def propose(self, queries: Sequence[Query]) -> list[Draft]:
        places = [(len(query.tokens) - query.prompt_length, query.limit) for query in queries]
        return [Draft(self._answer[start : start + limit]) for start, limit in places]


def replay(engine: LLMEngine, receipt: Receipt, settings: Settings) -> Completion:
    """Generate the answer again, and raise at the first token that differs from the receipt's."""
    inputs, tokenizer, claimed = engine.inputs, engine.target.tokenizer, receipt.token_ids
    inputs.token_ids(claimed, "the answer")
    if isinstance(receipt.prompt, InfillPrompt):
        inputs.token_ids(sorted(receipt.prompt.end), "end_ids")
    is_search = settings.num_beams > 1  # the answer is only one beam, so the search runs again
    settings = replace(settings, speculate=not is_search, draft_length=MAX_DRAFT_LENGTH)
    needed = len(receipt.prompt_ids) + (settings.max_tokens or 1)
    short = LeadoutError(f"it was written in a longer context; verify it with context={needed}")
    try:
        sequence = inputs.start(receipt.prompt, settings, drafter=_AnswerDrafter(claimed))
    except PromptTooLongError:
        raise short from None
    # If this context is shorter than the original one, a truncated answer must not pass as
    # complete.
    room = sequence.sampler.max_tokens
    if room < (settings.max_tokens or 0) and (is_search or len(claimed) >= room):
        raise short
    written: list[int] = []
    with closing(Stream(chunks_of(engine, sequence, None))) as stream:
        for chunk in stream:
            start = len(written)
            written += chunk.token_ids
            if written[start:] != claimed[start : len(written)]:
                break
        require_same_tokens(claimed, written, tokenizer)
        return stream.result()


def require_same_tokens(claimed: object, written: Sequence[int], tokenizer: Tokenizer) -> None:
    def named(token: int) -> str:
        if not 0 <= token < tokenizer.size:
            return str(token)
        return f"{token} ({tokenizer.vocabulary.spelling(token).decode(errors='replace')!r})"

    if not isinstance(claimed, list) or not all(type(token) is int for token in claimed):
        raise LeadoutError("its token ids are not a list of integers")
    for number, (given, chosen) in enumerate(zip_longest(claimed, written), 1):
        if given is None:
            raise LeadoutError(
                f"token {number} is missing: the answer ends, but the model writes {named(chosen)}"
            )
        if chosen is None:
            raise LeadoutError(
                f"token {number} is {named(given)}, but the model's answer has ended"
            )
        if given != chosen:
            raise LeadoutError(
                f"token {number} is {named(given)}, but the model writes {named(chosen)}"
            )

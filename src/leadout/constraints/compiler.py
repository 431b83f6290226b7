"""Compiles constraints for one model, and keeps the last few."""

import json
import os
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from leadout.constraints.constraint import Constraint
from leadout.constraints.schemas import warn_relaxed
from leadout.constraints.syntax import as_lark, constraint_name, one_line
from leadout.errors import LeadoutError
from leadout.sandbox import Sandbox, SandboxError
from leadout.settings import Settings
from leadout.text import Tokenizer
from leadout.text.markers import marker_tokens
from leadout.text.spelling import Speller

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

KEPT_GRAMMARS = 16
SPECIAL = b"\xff"  # llguidance's prefix for a special token, which no text can match


@dataclass(frozen=True)
class _Tokens:
    """What llguidance reads of a tokenizer."""

    speller: Speller
    tokens: list[bytes]
    eos_token_id: int
    bos_token_id = None

    def __call__(self, data: bytes) -> list[int]:
        return self.speller.spell(data)


class ConstraintCompiler:
    """Safe to share between threads. It costs nothing until a request has a constraint."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end: frozenset[int]) -> None:
        self._tokenizer, self._size, self._end = tokenizer, vocab_size, end
        self._locks: dict[int, threading.Lock] = {}
        self._table: LLTokenizer | None = None
        self._kept: dict[tuple[str, bool], LLMatcher] = {}

    @property
    def _lock(self) -> threading.Lock:
        """One for each process, because a fork may inherit a lock that no thread will release."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def compile(self, settings: Settings, start: int, drops_space: bool) -> Constraint | None:
        """`start` is the position of the first token that the grammar reads. `drops_space` says
        that decoding removes the answer's leading space."""
        if (name := constraint_name(settings)) is None:
            return None
        if not self._end:
            raise LeadoutError(
                f"{name} needs an end token, and this model names none; "
                "set eos_token_id in its generation_config.json"
            )
        key = as_lark(name, getattr(settings, name)), drops_space
        with self._lock:
            matcher = self._kept.get(key)
        matcher = matcher or self._compile(name, *key)
        with self._lock:
            self._kept.pop(key, None)
            self._kept[key] = matcher
            if len(self._kept) > KEPT_GRAMMARS:
                del self._kept[next(iter(self._kept))]
            return Constraint(name, matcher.deep_copy(), start, self._end)

    def _compile(self, name: str, lark: str, drops_space: bool) -> "LLMatcher":
        answer = {"name": "answer", "lark_grammar": lark}
        try:
            trial = Sandbox(Path(__file__).with_name("trial.py"))
            trial.ask(json.dumps({"grammars": [answer]}).encode())
        except SandboxError as error:
            problem = f"too large or too deeply nested: compiling it {error}"
            raise LeadoutError(f"{name} is {problem}; simplify it") from None
        except OSError as error:
            raise LeadoutError(f"cannot start Python to check {name}: {error}") from None
        matcher = self._matcher(name, [answer])
        for warning in matcher.get_grammar_warnings():
            warn_relaxed(one_line(warning))
        if drops_space:
            # SentencePiece drops an answer's first space. If the grammar itself can start with a
            # space, that extra one is required, so that the grammar's space survives.
            space = self._tokens().tokenize_bytes(b" ")
            opening = '" "' if matcher.validate_tokens(space) else '" "?'
            matcher = self._matcher(name, [{"lark_grammar": f"start: {opening} @answer"}, answer])
        return matcher

    def _matcher(self, name: str, grammars: list[dict[str, str]]) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        text, limits = json.dumps({"grammars": grammars}), LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokens(), text, log_level=0, limits=limits)
        if error := matcher.get_error():
            raise LeadoutError(_explained(name, error))
        # Report now an error that would otherwise come at the first token.
        Constraint(name, matcher, 0, self._end)([], np.zeros(self._size, np.float32))
        return matcher

    def _tokens(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._table is None:
                # Special tokens match no text, so a grammar must refer to them by name.
                markers = marker_tokens(self._tokenizer.vocabulary).values()
                named = {token for token in markers if token < self._size} | self._end
                speller = Speller(self._tokenizer, self._size, named)
                tokens = [b"" if piece.startswith(SPECIAL) else piece for piece in speller.pieces]
                for token in named:
                    tokens[token] = SPECIAL + (self._tokenizer.vocabulary.spelling(token) or b"?")
                wrapper = TokenizerWrapper(_Tokens(speller, tokens, min(self._end)))
                self._table = LLTokenizer(wrapper, eos_token=sorted(self._end))
            return self._table


def _explained(name: str, error: str) -> str:
    if "does not fetch resources" in error:
        return f'{name} has a $ref to another document; copy that under "$defs" and refer there'
    problem = one_line(error)
    if name == "grammar":
        problem = re.sub(r"^(?:at )?(\d+)\((\d+)\)", r"line \1, column \2", problem)
    # The line and column refer to the generated grammar, so they are dropped.
    else:
        problem = re.sub(r"^(?:at )?\d+\(\d+\): (failed to compile JSON schema: )?", "", problem)
    return f"{name} is invalid or unsupported ({problem}); correct that part or leave it out"

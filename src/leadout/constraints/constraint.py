"""Which tokens a grammar allows next, as a pure function of the tokens so far."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from leadout.constraints.syntax import one_line
from leadout.kernels import Floats
from leadout.sampling.sampler import NoTokenError

if TYPE_CHECKING:
    from llguidance import LLMatcher

REMEMBERED_MASKS = 256  # more than the nodes of one draft tree
# The most forced bytes in a row, since each step tokenizes them all again.
MAX_FORCED_BYTES = 2**14

T = TypeVar("T")


class DeadEndError(NoTokenError):
    """The text so far is allowed, but nothing can be found to follow it."""

    def __init__(self, message: str) -> None:
        self.args = (message,)


class Constraint:
    """Serves one request. Tree nodes are queried in any order, so its one matcher is rolled back to
    their common prefix and advanced from there."""

    def __init__(self, name: str, matcher: "LLMatcher", start: int, end: frozenset[int]) -> None:
        """`matcher` has read nothing. The grammar applies from position `start` on."""
        self._name, self._start, self._end = name, start, end
        self._fresh, self._matcher = matcher, matcher.deep_copy()
        self._read: list[int] = []
        self._masks: dict[bytes, bytes] = {}

    def __call__(self, tokens: Sequence[int], logits: Floats) -> None:
        """Mask `logits` in place. If `tokens` already break the grammar, all are masked."""
        if len(tokens) < self._start:
            return
        if not (mask := self._mask(tokens)):
            logits.fill(-math.inf)
            return
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(logits), bitorder="little")
        if not (count := np.count_nonzero(allowed)):
            raise DeadEndError(
                f"this model's tokenizer cannot spell what {self._name} needs next; "
                "use another model, or leave those characters out"
            )
        np.putmask(logits, ~allowed.view(bool), -math.inf)
        # Once the grammar is complete, the end token is allowed despite min_tokens or a bias.
        if count == sum(int(allowed[token]) for token in self._end) and logits.max() == -math.inf:
            np.putmask(logits, allowed.view(bool), 0)

    def bitmask(self, tokens: Sequence[int], size: int) -> bytes | None:
        if len(tokens) < self._start:
            return b""
        try:
            return self._mask(tokens).ljust(-(-size // 8), b"\0")
        except DeadEndError:  # an error only if the answer itself gets there
            return None

    def allows(self, tokens: Sequence[int]) -> bool:
        """Whether the grammar can read these tokens. Far cheaper than a mask."""
        if len(tokens) <= self._start:
            return True
        if tokens[-1] in self._end:
            return self._quietly(tokens[:-1], lambda matcher: matcher.is_accepting(), False)
        return self._quietly(tokens, lambda _: True, False)

    def forced(self, tokens: Sequence[int]) -> list[int]:
        """The tokens that must come next."""
        if len(tokens) < self._start:
            return []
        return self._quietly(tokens, lambda matcher: matcher.compute_ff_tokens(), [])

    def _mask(self, tokens: Sequence[int]) -> bytes:
        key = array("I", tokens[self._start :]).tobytes()
        if key not in self._masks:
            self._masks[key] = self._ask(tokens, self._bitmask, b"")
            if len(self._masks) > REMEMBERED_MASKS:
                del self._masks[next(iter(self._masks))]
        return self._masks[key]

    def _bitmask(self, matcher: "LLMatcher") -> bytes:
        if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise DeadEndError(
                f"{self._name} has over {MAX_FORCED_BYTES:,} bytes in a row that leave no choice; "
                "shorten it, and see that each rule can end"
            )
        return matcher.compute_bitmask()

    def _quietly(self, tokens: Sequence[int], question: Callable[["LLMatcher"], T], no: T) -> T:
        try:
            return self._ask(tokens, question, no)
        except DeadEndError:  # an error only if the answer itself gets there
            return no

    def _ask(self, tokens: Sequence[int], question: Callable[["LLMatcher"], T], no: T) -> T:
        """The matcher's answer after `tokens`, or `no` if it cannot read them."""
        # llguidance's work limits also count other branches, so a failure is retried on a fresh
        # matcher.
        for _ in range(2):
            answer = question(self._matcher) if self._move(list(tokens[self._start :])) else no
            if not (error := self._matcher.get_error()):
                return answer
            self._matcher, self._read = self._fresh.deep_copy(), []
        problem = "nothing can satisfy it" if "NoExtension" in error else one_line(error)
        raise DeadEndError(
            f"{self._name} cannot be followed past {len(tokens) - self._start} tokens "
            f"({problem}); simplify it"
        )

    def _move(self, text: list[int]) -> bool:
        read, shared = self._read, min(len(self._read), len(text))
        while read[:shared] != text[:shared]:
            shared -= 1
        if shared < len(read):
            self._matcher.rollback(len(read) - shared)
            del read[shared:]
        for token in text[shared:]:
            if token in self._end or not self._matcher.try_consume_tokens([token]):
                return False
            read.append(token)
        return True

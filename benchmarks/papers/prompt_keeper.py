"""Lets all the runs on a prompt share one prefill of the target."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from leadout import Span
from leadout.backends.native.model import NativeModel
from leadout.cache.paged import PagedCache
from leadout.kernels import Floats


@dataclass
class _Fork:
    cache: PagedCache
    ahead: int  # prefilled tokens that the engine has not yet sent

    def keep(self, length: int, slots: Sequence[int] = ()) -> None:
        if not self.ahead:
            self.cache.keep(length, slots)


class PromptKeeper:
    """A model whose new caches already hold the last prompt, but none of any answer."""

    def __init__(self, model: NativeModel) -> None:
        self.model = model
        self.vocab_size, self.context_length = model.vocab_size, model.context_length

    def read(self, source: Sequence[int], tokens: Sequence[int]) -> None:
        self._kept = self.model.new_cache(source)
        if trunk := tokens[:-1]:
            self.model.forward([Span(self._kept, trunk, range(-1, len(trunk) - 1), scored=0)])

    def new_cache(self, source: Sequence[int]) -> _Fork:
        return _Fork(self._kept.fork(), len(self._kept))

    def forward(self, spans: Sequence[Span]) -> Floats:
        (span,) = spans
        fork = cast(_Fork, span.cache)
        known = min(fork.ahead, len(span.tokens))
        fork.ahead -= known
        if known == len(span.tokens):
            return np.empty((0, self.vocab_size), np.float32)
        rest = Span(fork.cache, span.tokens[known:], span.parents[known:], span.scored)
        return self.model.forward([rest])

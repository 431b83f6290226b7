"""The engine as a source of logits, for a caller that chooses each token itself.

Each row runs ahead on a forecast of that choice, and keeps the target's logits along the way.
Where the caller chooses otherwise, the row goes back. So a forecast bears only on the speed.
"""

from collections import deque
from collections.abc import Sequence

from leadout.engine.loop import Engine
from leadout.engine.request import Request, Session
from leadout.engine.results import Chunk
from leadout.kernels import Floats
from leadout.sampling.sampler import Sampler
from leadout.speculation.tree import Node
from leadout.text import TextStream, Tokenizer
from leadout.text.vocabulary import TokenizerParts, Vocabulary

AHEAD = 8  # tokens beyond which a row does not join the pass that another needs
# Drafts are wasted work once the forecast has missed this often, and this share of the time.
MOST_MISSES, MISS_SHARE = 8, 0.4


class Row(Request):
    def __init__(
        self, engine: Engine, prompt: Sequence[int], source: Sequence[int], forecast: Sampler
    ) -> None:
        nothing = Vocabulary({}, frozenset(), frozenset(), byte_level=True)
        no_text = TextStream(Tokenizer(TokenizerParts(nothing, lambda *_: [], {})), ())
        team = engine.team((), len(prompt), speculate=True)
        super().__init__(prompt, forecast, 0, no_text, Session(tuple(source)), team)
        self.ahead: deque[Floats] = deque()  # the logits for each of the last tokens
        self._plain = engine.team((), len(prompt), speculate=False)
        self._misses = 0

    def advance(self, nodes: Sequence[Node]) -> Chunk:
        chunk, logits = super().advance(nodes), {node.path: node.logits for node in nodes}
        for count in range(len(chunk.token_ids)):
            row = logits[tuple(chunk.token_ids[:count])]
            assert row is not None
            self.ahead.append(row)
        return chunk

    def choose(self, token: int) -> None:
        """`token` is what the caller made of `ahead[0]`."""
        place = len(self.tokens) - len(self.ahead)
        self.ahead.popleft()
        if self.tokens[place] != token:
            self.tokens[place:] = [token]
            self.ahead.clear()
            self._misses += 1
        if not self.ahead:
            self.finish_reason = None  # the caller says when a row ends
            hopeless = self._misses > max(MOST_MISSES, MISS_SHARE * self.written)
            if hopeless or self.written >= self.sampler.max_tokens:
                self.team = self._plain


def look_ahead(engine: Engine, rows: Sequence[Row]) -> None:
    """Run the engine until every row has the logits for its next token."""
    most = AHEAD if engine.abilities.trees else 1  # without trees, rows share no pass
    while not all(row.ahead for row in rows):
        due = [row for row in rows if len(row.ahead) < most and row.finish_reason is None]
        for _, outcome in engine.step(due):
            if isinstance(outcome, Exception):
                raise outcome

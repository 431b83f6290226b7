"""The engine as a source of logits, for a caller that chooses each token itself.

Each row decodes ahead with a sampler that predicts the caller's choices, and keeps the target's
logits along the way. Where the caller chooses another token, the row is cut back to that position.
So a wrong prediction costs only speed.
"""

from collections import deque
from collections.abc import Sequence

from leadout.engine.inputs import Target
from leadout.engine.llm_engine import LLMEngine
from leadout.engine.output import Output
from leadout.engine.streams import chunk_or_raise
from leadout.kernels import Floats
from leadout.model import Model, abilities
from leadout.sampling.sampler import Sampler
from leadout.sampling.token_rules import TokenRules
from leadout.settings import MAX_BATCH, BatchLimits
from leadout.speculation.drafters.protocol import DeclaredDrafter, Drafts
from leadout.speculation.tree import Tree
from leadout.speculation.verifiers import Verdict
from leadout.text import TextStream, Tokenizer
from leadout.text.vocabulary import TokenizerParts, Vocabulary

AHEAD = 8  # a row that is this many tokens ahead of the caller sits out of the next pass
# A row stops drafting once this many of its predictions, and this share of them, were wrong.
MOST_MISSES, MISS_SHARE = 8, 0.4


def logits_engine(model: Model, drafters: Sequence[DeclaredDrafter]) -> LLMEngine:
    nothing = Vocabulary({}, frozenset(), frozenset(), byte_level=True)
    target = Target("", model, Tokenizer(TokenizerParts(nothing, lambda *_: [], {})), TokenRules())
    limits = BatchLimits(max_batch=MAX_BATCH, prefix_memory=0)
    return LLMEngine(target, Drafts(drafters, ""), limits)


class Row(Output):
    """Replaces a sequence's `Output`. Only the caller ends the sequence."""

    def __init__(
        self, engine: LLMEngine, prompt: Sequence[int], source: Sequence[int], forecast: Sampler
    ) -> None:
        no_text = TextStream(engine.target.tokenizer, ())
        super().__init__(forecast, 0, no_text, len(prompt))
        self.sequence = engine.inputs.assemble(prompt, tuple(source), forecast, no_text)
        self.sequence.output = self
        self.ahead: deque[Floats] = deque()  # the logits for each of the last tokens
        self._misses = 0
        engine.add(self.sequence, chunk_or_raise)

    @property
    def likely_ended(self) -> bool:
        sequence, sampler = self.sequence, self._sampler
        return sequence.tokens[-1] in sampler.rules.end or sequence.generated >= sampler.max_tokens

    def add(self, tree: Tree, verdict: Verdict) -> Verdict:
        verdict = super().add(tree, verdict)
        self.ahead += verdict.logits()
        self.token_ids, self.finish_reason = [], None
        return verdict

    def choose(self, token: int) -> None:
        """`token` is the caller's choice from the logits `ahead[0]`."""
        sequence = self.sequence
        place = len(sequence.tokens) - len(self.ahead)
        self.ahead.popleft()
        if sequence.tokens[place] != token:
            sequence.replace_end(place, token)
            self.ahead.clear()
            self._misses += 1
            if self._misses > max(MOST_MISSES, MISS_SHARE * sequence.generated):
                sequence.stop_drafting()


def look_ahead(engine: LLMEngine, rows: Sequence[Row]) -> None:
    """Step the engine until every row has the logits for its next token."""
    # A model without trees cannot share a pass between rows.
    most = AHEAD if abilities(engine.target.model).trees else 1
    scheduler = engine.scheduler
    while not all(row.ahead for row in rows):
        for row in rows:
            is_due = not row.ahead or (len(row.ahead) < most and not row.likely_ended)
            (scheduler.resume if is_due else scheduler.pause)(row.sequence)
        engine.step()
    for row in rows:
        scheduler.pause(row.sequence)

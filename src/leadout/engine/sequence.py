"""One answer in progress."""

from collections import abc
from dataclasses import dataclass

from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.tokens import Tokens
from leadout.engine.output import Output
from leadout.kernels import Floats
from leadout.noise import Noise
from leadout.sampling.sampler import Sampler
from leadout.speculation.proposer import Proposer
from leadout.speculation.tree import Scores, Tree
from leadout.speculation.verifiers import Verdict, Verifier


@dataclass(eq=False)
class Sequence:
    """A step changes it only through its methods."""

    tokens: Tokens  # the prompt, then the committed answer
    sampler: Sampler
    noise: Noise
    caches: SequenceCaches
    proposer: Proposer | None  # None for plain decoding
    verifier: Verifier
    output: Output
    unprefilled: int  # tokens that the target must prefill before the sequence can decode
    error: Exception | None = None  # what ended it, if it failed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.sampler.prompt_length + self.verifier.uncommitted

    @property
    def speculates(self) -> bool:
        return self.proposer is not None

    def drafter_text(self, drafter: int) -> Tokens:
        """What this drafter reads of the text."""
        return self.proposer.text_for(drafter, self.tokens) if self.proposer else self.tokens

    def new_tree(self) -> Tree:
        tree = Tree(self.tokens, self.noise.at(self.generated), self.sampler)
        if roots := self.verifier.roots:
            tree.start_from(roots)
        return tree

    def add_prefill(self, tokens: int, logits: abc.Sequence[Floats]) -> None:
        """Record that the target prefilled more tokens. Their logits are passed only if wanted."""
        self.unprefilled -= tokens
        if logits:
            end = len(self.tokens) - 1 - self.unprefilled
            self.output.add_prompt_logits(self.tokens, end, logits)

    def commit(self, scores: Scores, verdict: Verdict) -> None:
        verdict = self.output.add(scores.tree, verdict)
        self.tokens = self.tokens.extended(verdict.tokens)
        if self.proposer:
            self.proposer.learn(scores, self.caches, verdict)

    def replace_end(self, length: int, token: int) -> None:
        """Go back to the first `length` tokens, and commit another token after them."""
        self.tokens = self.tokens.prefix(length).extended([token])

    def stop_drafting(self) -> None:
        self.proposer = None

    def forget_drafter(self, drafter: int) -> None:
        self.caches.drafter_states.pop(drafter, None)

    def fail(self, error: Exception) -> None:
        self.error = error


class isolated:
    """An exception in the block fails this sequence, and the rest of its batch goes on."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, Exception):
            self._sequence.fail(error)
        return isinstance(error, Exception)

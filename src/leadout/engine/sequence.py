"""One answer in progress."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from leadout.cache.sequence_caches import SequenceCaches
from leadout.cache.tokens import Tokens
from leadout.engine.output import Output
from leadout.sampling.sampler import Sampler
from leadout.speculation.proposer import Proposer
from leadout.speculation.verifiers import Verifier


@dataclass(eq=False)
class Sequence:
    tokens: Tokens  # the prompt, then the committed answer
    sampler: Sampler
    seed: int
    choice: int  # tells apart several answers with one seed
    caches: SequenceCaches
    proposer: Proposer
    verifier: Verifier
    output: Output
    unprefilled: int  # tokens that the target must prefill before the sequence can decode
    error: Exception | None = None  # what ended it, if it failed

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.sampler.prompt_length + self.verifier.uncommitted

    @property
    def speculates(self) -> bool:
        return bool(self.proposer.drafters)

    def drafter_to_prefill(self) -> int | None:
        """The index of a drafter that must prefill a chunk before this sequence decodes."""
        return self.proposer.drafter_to_prefill(self.tokens, self.caches, self.generated)

    def replace_end(self, length: int, token: int) -> None:
        """Go back to the first `length` tokens, and commit another token after them."""
        self.tokens = self.tokens.prefix(length).extended([token])

    def stop_drafting(self) -> None:
        self.proposer = replace(self.proposer, drafters=(), queried=())


@contextmanager
def isolated(sequence: Sequence) -> Iterator[None]:
    """An exception in the block fails this sequence, and the rest of its batch goes on."""
    try:
        yield
    except Exception as error:
        sequence.error = error

"""One step of speculative decoding: Algorithm 1 of Leviathan et al. 2022, for a batch of trees.

Plain decoding is the case of a tree without drafts, and the paper's is that of a single chain.
"""

from leadout.engine.batch_proposer import BatchProposer
from leadout.engine.runner import Runner
from leadout.engine.scheduler import Batch
from leadout.engine.sequence import isolated


def step(batch: Batch, proposer: BatchProposer, runner: Runner) -> None:
    # 1. Draft γ tokens from q, the drafters' distribution. On a GPU, the drafts are only queued.
    trees, queue = proposer.propose(batch)

    # 2. One pass of the target gives its distribution p after every draft.
    scored, prompt_logits = runner.score(batch, trees, queue)

    for sequence, tokens in batch.prefilling.items():
        with isolated(sequence):
            sequence.add_prefill(tokens, prompt_logits.get(sequence, ()))

    for sequence, scores in scored.items():
        with isolated(sequence):
            # 3. Accept the first n drafts. 4. Sample one more token, from the adjusted p.
            verdict = sequence.verifier.verify(scores)

            # 5. Commit those n + 1 tokens, as far as no stop condition cuts them short. The
            # caches drop the rejected drafts when they next see the text.
            sequence.commit(scores, verdict)

"""Verifiers compare a scored draft tree with the target's distributions, and say what to commit."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from leadout.cache.tokens import Path
from leadout.errors import LeadoutError
from leadout.kernels import Floats
from leadout.logits import Adjustment, Ranking, TokenLogprob, token_logprob
from leadout.sampling.edits import edits_after
from leadout.sampling.sampler import NoTokenError, Sampler, log_probabilities
from leadout.speculation.tree import NO_NODE, ROOT, Scores, Tree

# A grammar's masks for more rows than this could take longer than the pass. The likeliest branch
# comes first.
MASKED_ROWS = 16


@dataclass(slots=True)
class Verdict:
    tokens: list[int]  # the accepted drafts, then the bonus token unless a draft ends the answer
    logprobs: list[TokenLogprob] | None
    scores: Scores
    nodes: Sequence[int] = ()  # for each token, the node whose logits it was chosen from
    accepted: int = 0  # how many of the leading tokens were drafts
    rejected: Path = ()  # the likeliest chain of drafts that the bonus token replaced
    accepted_levels: int = 0  # under beam search, how many more tokens every beam advanced by

    def logits(self) -> list[Floats]:
        """For each token, the target's logits that it was chosen from."""
        return [*map(self.scores.logits_at, self.nodes)]


class Verifier(ABC):
    """Serves one sequence."""

    uncommitted = 0  # tokens that are verified, but may yet be replaced: the length of the beams
    roots: Sequence[Path] = ()  # where the next tree starts, if not at the committed text's end

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def ranking(self, tree: Tree, rows: Sequence[int], on_device: bool) -> Ranking | None:
        """Asks the pass for the target's token at each of the tree's rows. None means that
        `verify` fetches whole rows."""
        return None

    @abstractmethod
    def verify(self, scores: Scores) -> Verdict: ...

    def _target_probs(self, scores: Scores, node: int) -> Floats:
        return self._sampler.distribution(scores.tree.text_at(node), scores.logits_at(node))

    def _verdict(self, scores: Scores, tokens: list[int], nodes: list[int]) -> Verdict:
        tree, logprobs = scores.tree, None
        if (alternatives := self._sampler.settings.logprobs) is not None:
            logprobs = [
                token_logprob(token, log_probabilities(scores.logits_at(node)), alternatives)
                for token, node in zip(tokens, nodes, strict=True)
            ]
        if not tree.drafted:
            return Verdict(tokens, logprobs, scores, nodes)
        if tree.scored_child(nodes[-1], tokens[-1]) != NO_NODE:
            return Verdict(tokens, logprobs, scores, nodes, len(tokens))
        rejected = tree.likeliest_chain(nodes[-1])
        return Verdict(tokens, logprobs, scores, nodes, len(tokens) - 1, rejected)


class TreeVerifier(Verifier):
    """The coupled rule. The target samples each token as it would in plain decoding, and a draft is
    accepted if it is that token."""

    def ranking(self, tree: Tree, rows: Sequence[int], on_device: bool) -> Ranking | None:
        cuts, adjustment = self._sampler.truncation, None
        adjusts = self._sampler.adjusts(len(tree.tokens))
        if adjusts and not (on_device and (adjustment := self._adjustment(tree))):
            return None
        keys = tree.noise.keys(tree.depths()) if cuts.temperature else ()
        return Ranking(rows, 1, cuts, keys, adjustment)

    def verify(self, scores: Scores) -> Verdict:
        tree, node = scores.tree, ROOT
        tokens, nodes = [self._sample(scores, ROOT)], [ROOT]
        while (node := tree.scored_child(node, tokens[-1])) != NO_NODE and not tree.ends_at(node):
            try:
                tokens.append(self._sample(scores, node))
            except NoTokenError:
                break  # an error only if the answer goes on from here, which the next step finds
            nodes.append(node)
        return self._verdict(scores, tokens, nodes)

    def _adjustment(self, tree: Tree) -> Adjustment | None:
        """The host builds it while the device runs the pass."""
        sampler, nodes, allowed = self._sampler, tree.scored, None
        if (edits := edits_after(sampler, tree.tokens)) is None:
            return None
        if grammar := sampler.constraint:
            allowed = [
                grammar.bitmask(tree.text_at(node), sampler.vocab_size)
                if place < MASKED_ROWS
                else None
                for place, node in enumerate(nodes)
            ]

        def on_host(place: int, logits: Floats) -> Floats:
            return sampler.adjusted(tree.text_at(nodes[place]), logits)

        return Adjustment(edits, tree.paths(), on_host, allowed)

    def _sample(self, scores: Scores, node: int) -> int:
        tree = scores.tree
        if scores.choices is not None:
            if not (chosen := scores.choices[tree.place(node)][0]):
                raise NoTokenError
            return chosen[0]
        if self._sampler.settings.temperature == 0:
            return self._sampler.likeliest(tree.text_at(node), scores.logits_at(node))
        return tree.noise.choose(self._target_probs(scores, node), tree.depth(node))


class ChainVerifier(Verifier):
    """Any rule that is a function of a chain of drafts, their q and the target's p."""

    def verify(self, scores: Scores) -> Verdict:
        tree, chain = scores.tree, scores.tree.scored
        target_probs, usable = [self._target_probs(scores, ROOT)], len(chain)
        for index, node in enumerate(chain[1:], 1):
            try:
                target_probs.append(self._target_probs(scores, node))
            except NoTokenError:
                # Nothing may follow this draft. That is an error only if the answer goes on from
                # it, which the next step finds. Until then any distribution can stand in.
                target_probs.append(target_probs[-1])
                usable = min(usable, index)
        drafts, draft_probs = tree.path(chain[-1]), [self._draft_probs(tree, n) for n in chain[1:]]
        result = self._sampler.rule.function(drafts, draft_probs, target_probs, tree.noise)
        tokens = self._checked(result, drafts)[:usable]
        return self._verdict(scores, tokens, chain[: len(tokens)])

    def _draft_probs(self, tree: Tree, node: int) -> Floats:
        if node in tree.draft_probs:
            return tree.draft_probs[node]
        certain = np.zeros(self._sampler.vocab_size, np.float32)
        certain[tree.token(node)] = 1
        return certain

    def _checked(self, result: object, drafts: Path) -> list[int]:
        """Validate a rule's result, since the rule may be a user's function."""
        tokens = list(result) if isinstance(result, Iterable) else []
        if not tokens or tokens[:-1] != list(drafts[: len(tokens) - 1]):
            raise LeadoutError("a rule must return the drafts that it accepts, then one more token")
        if (
            not isinstance(tokens[-1], Integral)
            or not 0 <= int(tokens[-1]) < self._sampler.vocab_size
        ):
            raise LeadoutError(
                f"the rule returned {tokens[-1]}; it must return ids of the vocabulary"
            )
        return [int(token) for token in tokens]

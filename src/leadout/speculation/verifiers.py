"""Verifiers compare a scored draft tree with the target's distributions, and say what to commit."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np

from leadout.cache.tokens import Path
from leadout.errors import LeadoutError
from leadout.kernels import Floats
from leadout.sampling.logprobs import TokenLogprob, token_logprob
from leadout.sampling.sampler import NoTokenError, Sampler, log_probabilities
from leadout.speculation.tree import Node, Tree


@dataclass(frozen=True)
class Verdict:
    tokens: list[int]  # the accepted drafts, then the bonus token unless a draft ends the answer
    logprobs: list[TokenLogprob] | None
    nodes: Sequence[Node] = ()  # for each token, the node whose logits it was chosen from
    accepted: int = 0  # how many of the leading tokens were drafts
    rejected: Path = ()  # the likeliest chain of drafts that the bonus token replaced
    accepted_levels: int = 0  # under beam search, the further tokens that every beam moved on by

    def logits(self) -> list[Floats]:
        """For each token, the target's logits that it was chosen from."""
        return [node.logits for node in self.nodes if node.logits is not None]


class Verifier(ABC):
    """Serves one sequence."""

    uncommitted = 0  # tokens that are verified, but may yet be replaced: the length of the beams

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler

    def roots(self) -> list[Node]:
        """Where the next draft tree starts."""
        return [Node()]

    @abstractmethod
    def verify(self, tree: Tree) -> Verdict: ...

    def _target_probs(self, tree: Tree, node: Node) -> Floats:
        assert node.logits is not None
        return self._sampler.distribution(tree.text_at(node), node.logits)

    def _verdict(self, tree: Tree, tokens: list[int]) -> Verdict:
        nodes = [tree.root]
        for token in tokens[:-1]:
            nodes.append(nodes[-1].children[token])
        logprobs = None
        if (alternatives := self._sampler.settings.logprobs) is not None:
            rows = (log_probabilities(node.logits) for node in nodes if node.logits is not None)
            pairs = zip(tokens, rows, strict=True)
            logprobs = [token_logprob(token, row, alternatives) for token, row in pairs]
        if nodes[-1].scored_child(tokens[-1]):
            return Verdict(tokens, logprobs, nodes, len(tokens))
        return Verdict(tokens, logprobs, nodes, len(tokens) - 1, nodes[-1].likeliest_chain())


class TreeVerifier(Verifier):
    """The coupled rule. The target samples each token as it would in plain decoding, and a draft is
    accepted if it is that token."""

    def verify(self, tree: Tree) -> Verdict:
        tokens = [self._sample(tree, node := tree.root)]
        while (child := node.scored_child(tokens[-1])) and not tree.ends_at(child):
            try:
                tokens.append(self._sample(tree, node := child))
            except NoTokenError:
                break  # an error only if the answer goes on from here, which the next step finds
        return self._verdict(tree, tokens)

    def _sample(self, tree: Tree, node: Node) -> int:
        if self._sampler.settings.temperature == 0 and node.logits is not None:
            return self._sampler.likeliest(tree.text_at(node), node.logits)
        return tree.noise.choose(self._target_probs(tree, node), len(node.path))


class ChainVerifier(Verifier):
    """Any rule that is a function of a chain of drafts, their q and the target's p."""

    def verify(self, tree: Tree) -> Verdict:
        chain, usable = tree.nodes, len(tree.nodes)
        target_probs = [self._target_probs(tree, tree.root)]
        for index, node in enumerate(chain[1:], 1):
            try:
                target_probs.append(self._target_probs(tree, node))
            except NoTokenError:
                # Nothing may follow this draft. That is an error only if the answer goes on from
                # it, which the next step finds. Until then any distribution can stand in.
                target_probs.append(target_probs[-1])
                usable = min(usable, index)
        drafts, draft_probs = chain[-1].path, [*map(self._draft_probs, chain[1:])]
        rule = self._sampler.settings.acceptance_rule
        tokens = rule.function(drafts, draft_probs, target_probs, tree.noise)
        return self._verdict(tree, self._checked(tokens, drafts)[:usable])

    def _draft_probs(self, node: Node) -> Floats:
        if node.draft_probs is not None:
            return node.draft_probs
        certain = np.zeros(self._sampler.vocab_size, np.float32)
        certain[node.path[-1]] = 1
        return certain

    def _checked(self, result: object, drafts: Path) -> list[int]:
        """The rule may be a user's."""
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

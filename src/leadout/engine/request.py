"""One answer being written: what it asks of each step, and when it ends."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from leadout.backends.torch.orders import Choice
from leadout.cache.cached_tokens import CachedTokens, Path
from leadout.engine.results import Chunk, Completion, FinishReason, Stats, TokenLogprob
from leadout.errors import LeadoutError
from leadout.kernels import Floats, top
from leadout.sampling import rules
from leadout.sampling.noise import Noise, position_key
from leadout.sampling.sampler import NoTokenError, Sampler, log_probabilities
from leadout.speculation import strategies as growth
from leadout.speculation.drafters.prediction import PredictionDrafter
from leadout.speculation.drafters.protocol import Drafter, Query
from leadout.speculation.drafts import drawn_guess, ranked_guess
from leadout.speculation.planner.planner import Planner
from leadout.speculation.tree import Node
from leadout.text import TextStream


@dataclass
class Session:
    """The caches of one sequence. A later request may take them over."""

    source: tuple[int, ...]
    target: CachedTokens | None = None
    drafter_states: dict[int, dict[str, Any]] = field(default_factory=dict)


@dataclass(frozen=True)
class Queued:
    """A draft model on the target's GPU, whose passes can be queued ahead of the target's."""

    drafter: int
    context_length: int


@dataclass(frozen=True)
class Team:
    """A request's drafters, cheapest first."""

    drafters: Sequence[Drafter]
    for_chains: Sequence[int]  # those that draft a single chain, in order of preference
    planner: Planner
    trees: bool  # whether the target and the draft models take them
    queued: Queued | None = None


class Request:
    def __init__(
        self,
        prompt: Sequence[int],
        sampler: Sampler,
        seed: int,
        text: TextStream,
        session: Session,
        team: Team,
        choice: int = 0,
    ) -> None:
        self.tokens = list(prompt)  # and then the answer
        self.sampler, self.settings, self.seed = sampler, sampler.settings, seed
        self.session, self.team = session, team
        self.stats = Stats(prompt_tokens=len(session.source or prompt))
        self.finish_reason: FinishReason | None = None
        self.prefilled = False
        self.unread = len(prompt)  # tokens that the target has yet to read
        self._choice = choice  # among several answers with one seed
        self._text = text
        self._logprobs: list[TokenLogprob] = []
        self._noise = Noise(seed, 0, choice)

    @property
    def written(self) -> int:
        return len(self.tokens) - self.sampler.prompt_length

    @property
    def needs_logits(self) -> bool:
        """Otherwise it is enough to know which token the coupled rule would choose from them."""
        settings = self.settings
        chooses = settings.rule == "coupled" and settings.num_beams == 1
        return (
            not chooses or settings.logprobs is not None or self.sampler.adjusts(len(self.tokens))
        )

    def choice(self, offset: int) -> Choice:
        """How a GPU is to choose the token this many places into the step."""
        cuts, key = self.settings, position_key(self._noise, offset)
        return Choice(cuts.temperature, cuts.top_k, cuts.top_p, cuts.min_p, key)

    def grow(self) -> growth.Growth:
        """Start a step."""
        root, planner, end = Node(), self.team.planner, self.sampler.rules.end
        self._noise = Noise(self.seed, self.written, self._choice)
        planner.begin(1)
        depth = self._draft_depth()
        if depth == 0:
            return growth.no_drafts([root])
        if self.team.queued and self.settings.rule == "coupled" and not self.sampler.reshapes:
            return self._grow_queued(root, self.team.queued, depth)
        if self.settings.draft_length is not None:
            return growth.fixed_chain(root, self.team.for_chains, depth, end)
        if self.settings.rule == "coupled" and self.team.trees:
            return growth.planned_tree(root, planner, depth, end)
        return growth.planned_chain(root, planner, self.team.for_chains, depth, end)

    def query(self, ask: growth.Ask, node: Node) -> Query:
        tokens = [*self.tokens, *node.path]
        if self.settings.rule == "coupled":
            guess = partial(
                ranked_guess, self.sampler, self._noise, tokens, len(node.path), ask.branches
            )
        else:
            guess = partial(drawn_guess, self.sampler, self._noise, tokens)
        return Query(
            tokens=[*tokens],
            drafted=len(node.path),
            prompt_length=self.sampler.prompt_length,
            limit=ask.limit,
            source=self.session.source,
            state=self.session.drafter_states.setdefault(ask.drafter, {}),
            guess=guess,
            _hidden=self.session.target.hidden if self.session.target else None,
        )

    def advance(self, nodes: Sequence[Node]) -> Chunk:
        """End a step: commit what the rule accepts of the scored nodes."""
        node: Node | None = nodes[0]
        tokens, pieces, accepted, rejected = [], [], 0, []
        for token in self._verify(nodes):
            assert node is not None
            tokens.append(token)
            if self.settings.logprobs is not None:
                assert node.logits is not None
                self._logprobs.append(self._logprob(token, log_probabilities(node.logits)))
            pieces.append(self._commit(token))
            self._learn(node, token)
            if child := node.verified_child(token):
                accepted += 1
            else:
                rejected = node.likeliest_chain()
            node = child
            if self.finish_reason:
                break
        self.team.planner.end(len(nodes) - 1, len(tokens))
        self.stats.drafted += len(nodes) - 1
        self.stats.accepted += accepted
        if self.settings.prediction:
            self._count_predicted(nodes, tuple(tokens[:accepted]))
        logprobs = None if self.settings.logprobs is None else self._logprobs[-len(tokens) :]
        rejected_ids = tuple(draft.path[-1] for draft in rejected)
        return Chunk("".join(pieces), tokens, logprobs, len(nodes) - 1, accepted, rejected_ids)

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        return Completion(
            text=self._text.text,
            token_ids=self.tokens[self.sampler.prompt_length :],
            logprobs=None if self.settings.logprobs is None else self._logprobs,
            finish_reason=self.finish_reason,
            seed=self.seed,
            lossy=self.settings.lossy,
            stats=self.stats,
        )

    def _grow_queued(self, root: Node, queued: Queued, depth: int) -> growth.Growth:
        room, end = max(queued.context_length + 1 - len(self.tokens), 0), self.sampler.rules.end
        if self.settings.draft_length is not None:
            others = [drafter for drafter in self.team.for_chains if drafter != queued.drafter]
            return growth.fixed_queued_chain(root, others, depth, room, end)
        planner = self.team.planner
        return growth.tree_or_queued_chain(root, planner, queued.drafter, depth, room, end)

    def _draft_depth(self) -> int:
        """The most drafts in a row. The step's last token is the target's own."""
        length, room = self.settings.draft_length, self.sampler.max_tokens - self.written - 1
        if not (self.prefilled and self.team.drafters):
            return 0
        if length is None:
            return room if self.team.planner.may_draft else 0
        return min(length, room)

    def _target_probs(self, committed: Sequence[int], node: Node) -> Floats:
        assert node.logits is not None
        return self.sampler.distribution([*committed, *node.path], node.logits)

    def _target_choice(self, committed: Sequence[int], node: Node) -> int:
        if node.chosen is None:
            return self._noise.choose(self._target_probs(committed, node), len(node.path))
        if math.isnan(node.chosen.scores[0]):
            raise NoTokenError
        return node.chosen.token

    def _verify(self, nodes: Sequence[Node]) -> Iterable[int]:
        if self.settings.rule == "coupled":
            choose = partial(self._target_choice, [*self.tokens])
            return rules.coupled_walk(nodes[0], Node.verified_child, choose)
        probs = partial(self._target_probs, [*self.tokens])
        rows, usable = [probs(nodes[0])], len(nodes)
        for index, node in enumerate(nodes[1:], 1):
            try:
                rows.append(probs(node))
            except NoTokenError:
                # Nothing may follow this draft. That is an error only if the answer goes on from
                # it, which the next step finds out. Till then any distribution can stand in.
                rows.append(rows[-1])
                usable = min(usable, index)
        return self._apply_rule(nodes[-1].path, list(self._draft_probs(nodes)), rows)[:usable]

    def _apply_rule(
        self, drafts: Sequence[int], draft_probs: rules.Rows, target_probs: rules.Rows
    ) -> list[int]:
        rule, arguments = self.settings.rule, (drafts, draft_probs, target_probs, self._noise)
        if rule == "rejection":
            return rules.rejection(*arguments, self.settings.lenience)
        if isinstance(rule, str):
            return rules.block(*arguments)
        result = rule(*arguments)
        tokens = list(result) if isinstance(result, Iterable) else []
        if not tokens or tokens[:-1] != list(drafts[: len(tokens) - 1]):
            raise LeadoutError("a rule must return the drafts that it accepts, then one more token")
        if not isinstance(tokens[-1], Integral) or not 0 <= tokens[-1] < self.sampler.vocab_size:
            raise LeadoutError(
                f"the rule returned {tokens[-1]}; it must return ids of the vocabulary"
            )
        return [int(token) for token in tokens]

    def _draft_probs(self, chain: Sequence[Node]) -> Iterator[Floats]:
        for node in chain[1:]:
            probs = node.draft_probs
            if probs is None:
                probs = np.zeros(self.sampler.vocab_size, np.float32)
                probs[node.path[-1]] = 1
            yield probs

    def _commit(self, token: int) -> str:
        """Add a token to the answer, check the stop conditions, and return the text to show."""
        self.tokens.append(token)
        piece = ""
        if token in self.sampler.rules.end:
            self.finish_reason = "stop"
        else:
            piece = self._text.push(token, may_stop=self.written >= self.settings.min_tokens)
            if self._text.stopped or self.written == self.sampler.max_tokens:
                self.finish_reason = "length"
        if self.finish_reason:
            piece += self._text.flush()
        if self._text.stopped:
            self.finish_reason = "stop"
        return piece

    def _logprob(self, token: int, logprobs: Floats) -> TokenLogprob:
        count = min(self.settings.logprobs or 0, len(logprobs))
        likeliest = zip(*top(logprobs, count), strict=True)
        return TokenLogprob(token, float(logprobs[token]), list(likeliest))

    def _count_predicted(self, nodes: Sequence[Node], accepted: Path) -> None:
        for index, drafter in enumerate(self.team.drafters):
            if isinstance(drafter, PredictionDrafter):
                named = (n.verified_child(token) for n in nodes for token in n.votes.get(index, ()))
                kept = [draft.path == accepted[: len(draft.path)] for draft in named if draft]
                self.stats.prediction_accepted += sum(kept)
                self.stats.prediction_rejected += len(kept) - sum(kept)

    def _learn(self, node: Node, token: int) -> None:
        planner = self.team.planner
        planner.calibration.learn(node.votes, token)
        for drafter, named in node.votes.items():
            planner.drafters[drafter].judged(token in named)

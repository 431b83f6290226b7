"""Scores a step on a GPU: the draft model's chains, the target's pass and both sides' choices of
tokens are queued together, so that the host waits once."""

from collections.abc import Callable, Mapping, Sequence

from leadout.backends.torch.orders import Chain, Chosen, DeviceModel, Order, Outcome
from leadout.cache.cached_tokens import CachedTokens
from leadout.engine.request import Queued, Request
from leadout.model import Span
from leadout.speculation.drafters.model import ModelDrafter
from leadout.speculation.drafters.protocol import Draft, Drafter
from leadout.speculation.drafts import confidences, graft
from leadout.speculation.planner.costs import RowCosts
from leadout.speculation.tree import Node

Job = tuple[Span, Sequence[int]]

WARM = 8  # a draft with more tokens than this to catch up on takes longer than it will again


class DeviceScorer:
    def __init__(
        self,
        model: DeviceModel,
        drafters: Sequence[Drafter],
        costs: RowCosts,
        clock: Callable[[], float],
    ) -> None:
        self._model, self._costs, self._clock = model, costs, clock
        self.queued: Queued | None = None
        self._draft: DeviceModel | None = None
        for index, drafter in enumerate(drafters):
            draft = drafter.model if isinstance(drafter, ModelDrafter) else None
            if isinstance(draft, DeviceModel) and draft.device == model.device:
                self.queued, self._draft = Queued(index, draft.context_length), draft

    def score(
        self,
        batch: Sequence[Request],
        jobs: Sequence[Job],
        trees: Mapping[Request, list[Node]],
        since: float | None,
    ) -> None:
        """Score the trees, and add to each the chain that its root asks for. `since` is when the
        pass began, if its time is one to learn from."""
        orders, caches, warm = [], {}, True
        for request, (span, rows) in zip(batch, jobs, strict=True):
            nodes, chain = trees.get(request, []), None
            if nodes and nodes[0].queued:
                caches[request], chain, unread = self._chain(request, nodes[0].queued)
                warm &= unread <= WARM
            offsets = [0] * span.scored
            for node, row in zip(nodes, rows, strict=True):
                offsets[row] = len(node.path)
            offsets += range(1, len(chain.choices) + 1) if chain else ()
            on_host = not nodes or request.needs_logits
            orders.append(Order(span, chain, None if on_host else [*map(request.choice, offsets)]))

        step = self._model.run(orders, self._draft)

        links = [len(order.chain.choices) for order in orders if order.chain]
        if since is not None and step.typical and warm:
            count = sum(len(order.span.tokens) for order in orders) + sum(links)
            self._costs.observe(count, self._clock() - since - step.draft_seconds)
            if self.queued and links:
                costs = next(iter(caches)).team.planner.drafters[self.queued.drafter].costs
                costs.observe(round(sum(links) / max(links)), step.draft_seconds / max(links))
        for request, (_, rows), outcome in zip(batch, jobs, step.outcomes, strict=True):
            nodes = trees.get(request, [])
            if outcome.drafts:
                nodes += self._attach(request, nodes[0], outcome, caches[request])
                rows = range(len(nodes))
            for node, row in zip(nodes, rows, strict=True):
                if isinstance(result := outcome.rows[row], Chosen):
                    node.chosen = result
                else:
                    node.logits = result

    def _chain(self, request: Request, length: int) -> tuple[CachedTokens, Chain, int]:
        """With the draft's cache, and the count of tokens that it had to catch up on."""
        assert self.queued is not None
        drafter = request.team.drafters[self.queued.drafter]
        assert isinstance(drafter, ModelDrafter)
        state = request.session.drafter_states.setdefault(self.queued.drafter, {})
        cache, text = drafter.cache(state, request.session.source), drafter.known(request.tokens)
        unread = cache.missing(text)
        span, _ = drafter.job(cache, text, [()])
        return cache, Chain(span, [request.choice(offset) for offset in range(length)]), unread

    def _attach(
        self, request: Request, root: Node, outcome: Outcome, draft_cache: CachedTokens
    ) -> list[Node]:
        """Tell the caches, the tree and the planner what was drawn."""
        assert self.queued is not None
        assert request.session.target is not None
        drafter, temperature = self.queued.drafter, request.settings.temperature
        tokens = [draft.token for draft in outcome.drafts]
        request.session.target.drew(tokens)
        draft_cache.drew(tokens[:-1])
        sure = [confidences(draft.scores, temperature)[0] for draft in outcome.drafts]
        graft(Draft(tokens, sure), drafter, root, len(tokens), request.sampler, chain=False)
        chain = [root]
        for token in tokens:
            request.team.planner.spent(drafter, 1)
            if chain[-1] is root or chain[-1].path[-1] not in request.sampler.rules.end:
                chain.append(chain[-1].children[token])
        return chain[1:]

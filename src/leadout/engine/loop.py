"""The one loop: draft, score everything in one pass of the target, keep what the rule accepts."""

import time
from collections.abc import Callable, Sequence

from leadout.drafters.protocol import Drafter
from leadout.engine.calibration import Calibration
from leadout.engine.costs import RowCosts
from leadout.engine.growth import Ask
from leadout.engine.guessing import graft
from leadout.engine.planner import Planner
from leadout.engine.request import Request, Team
from leadout.engine.results import Chunk
from leadout.engine.tree import Node
from leadout.errors import LeadoutError
from leadout.models.cached_tokens import PREFILL_ROWS, CachedTokens, score_together
from leadout.models.protocol import Model, Span


class Engine:
    """One thread at a time may step it. After an exception, its requests' sessions are void."""

    def __init__(
        self,
        model: Model,
        drafters: Sequence[Drafter],
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """`drafters` come cheapest first. The last drafts alone when a single chain is wanted."""
        self.model, self.drafters, self._clock = model, drafters, clock
        self._target_costs = RowCosts()
        self._drafter_costs = [RowCosts() for _ in drafters]
        self._calibrations: dict[tuple[bool, bool], Calibration] = {}

    def team(self, kind: tuple[bool, bool], speculate: bool, own: Drafter | None = None) -> Team:
        """The drafters for a new request, with `own` if it brings one. Requests of one `kind`
        hand on their calibration."""
        drafters = [*self.drafters, *([own] if own else [])] if speculate else []
        costs = [*self._drafter_costs, RowCosts()][: len(drafters)]
        calibration = self._calibrations.get(kind, Calibration()).for_new_request()
        if drafters:
            self._calibrations[kind] = calibration
        for_chains = range(len(drafters) - 1, max(len(self.drafters) - 2, -1), -1)
        return Team(drafters, for_chains, Planner(self._target_costs, costs, calibration))

    def step(self, requests: Sequence[Request]) -> list[Chunk | None]:
        """One pass of the target. A request that is still reading its prompt gets None."""
        start = self._clock()
        caches = {request: self._cache(request) for request in requests}
        for request in requests:
            if not request.prefilled and not request.stats.prefill_seconds:
                request.stats.cached_tokens = len(request.tokens) - 1 - self.unread(request)
        writing = [r for r in requests if r.prefilled or self.unread(r) < PREFILL_ROWS]
        trees = self._draft(writing)

        drafted = self._clock()
        jobs: list[tuple[Span, Sequence[int]]] = [
            cache.score(request.tokens, [node.path for node in trees[request]])
            if request in trees
            else (cache.prefill(request.tokens), ())
            for request, cache in caches.items()
        ]
        for request, logits in zip(requests, score_together(self.model, jobs), strict=True):
            for node, row in zip(trees.get(request, ()), logits, strict=True):
                node.logits = row
        if all(request.prefilled for request in requests):
            rows = sum(len(span.tokens) for span, _ in jobs)
            self._target_costs.observe(rows, self._clock() - drafted)

        chunks = [r.advance(trees[r]) if r in trees else None for r in requests]
        seconds = self._clock() - start
        for request in requests:
            if request.prefilled:
                request.stats.target_calls += 1
                request.stats.decode_seconds += seconds
            else:
                request.stats.prefill_seconds += seconds
            request.prefilled = request in trees
        return chunks

    def unread(self, request: Request) -> int:
        """Tokens that the target must read before it comes to the request's last."""
        return self._cache(request).missing(request.tokens)

    def _cache(self, request: Request) -> CachedTokens:
        session = request.session
        if session.target is None:
            session.target = CachedTokens(self.model, session.source)
        return session.target

    def _draft(self, requests: Sequence[Request]) -> dict[Request, list[Node]]:
        """Grow every request's drafts side by side, so that they share the drafters' passes."""
        growing = {request: request.grow(len(requests) - 1) for request in requests}
        trees = {}
        while growing:
            rounds: dict[int, list[tuple[Request, Ask]]] = {}
            for request, growth in list(growing.items()):
                try:
                    ask = next(growth)
                except StopIteration as finished:
                    trees[request] = finished.value
                    del growing[request]
                else:
                    drafter = request.team.drafters[ask.drafter]
                    rounds.setdefault(id(drafter), []).append((request, ask))
            for asks in rounds.values():
                self._ask(asks)
        return trees

    def _ask(self, asks: Sequence[tuple[Request, Ask]]) -> None:
        """Put these questions to the one drafter that they are all for."""
        start = self._clock()
        places = [(request, ask, node) for request, ask in asks for node in ask.nodes]
        team, index = asks[0][0].team, asks[0][1].drafter
        drafts = team.drafters[index].propose([r.query(ask, node) for r, ask, node in places])
        if not isinstance(drafts, Sequence) or len(drafts) != len(places):
            raise LeadoutError("a drafter's propose() must return a list, with a Draft per query")
        for (request, ask, node), draft in zip(places, drafts, strict=True):
            graft(draft, index, node, ask.limit, request.sampler, chain=ask.branches == 1)
        seconds = self._clock() - start

        # A drafter that had text to catch up on took longer than it will again.
        if all(request.team.planner.drafters[index].warm for request, _ in asks):
            team.planner.drafters[index].costs.observe(len(places), seconds)
        for request, ask in asks:
            request.team.planner.spent(index, len(ask.nodes))

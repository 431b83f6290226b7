"""The one loop: draft, score everything in one pass of the target, keep what the rule accepts."""

import time
from collections.abc import Callable, Hashable, Sequence

from leadout.backends.torch.orders import DeviceModel
from leadout.backends.torch.runner import DeviceScorer
from leadout.cache.cached_tokens import PREFILL_ROWS, CachedTokens, score_together
from leadout.engine.request import Request, Team
from leadout.engine.results import Chunk
from leadout.errors import LeadoutError
from leadout.model import Abilities, Model, Span, abilities
from leadout.speculation.drafters.protocol import Drafter
from leadout.speculation.drafts import graft
from leadout.speculation.planner.calibration import Calibration
from leadout.speculation.planner.costs import RowCosts
from leadout.speculation.planner.planner import DrafterRecord, Planner
from leadout.speculation.strategies import Ask
from leadout.speculation.tree import Node

# Of prompts, in a pass that others' streams wait for: about the fewest that run at full speed.
ROWS_BESIDE_STREAMS = 48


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
        self._calibrations: dict[Hashable, Calibration] = {}
        self._records: dict[Hashable, Sequence[DrafterRecord]] = {}
        self._shortest_first = False
        self._device: DeviceScorer | None = None
        if isinstance(model, DeviceModel):
            self._device = DeviceScorer(model, drafters, self._target_costs, clock)
        models = [model, *(getattr(drafter, "model", None) for drafter in drafters)]
        each = [abilities(model) for model in models if isinstance(model, Model)]
        self.abilities = Abilities(  # of the target and its draft models together
            trees=all(own.trees for own in each),
            rolls_back=each[0].rolls_back,
            cache_bytes_per_token=sum(own.cache_bytes_per_token for own in each)
            + sum(getattr(drafter, "cache_bytes_per_token", 0) for drafter in drafters),
        )

    def team(
        self, kind: Hashable, prompt_tokens: int, speculate: bool, own: Sequence[Drafter] = ()
    ) -> Team:
        """The drafters for a new request, with those that it brings. Requests of one `kind` hand
        on what they have learnt. Any thread may call this."""
        drafters = [*self.drafters, *own] if speculate and self.abilities.rolls_back else []
        costs = [*self._drafter_costs, *(RowCosts() for _ in own)][: len(drafters)]
        kind = kind, *map(type, own)
        calibration = self._calibrations.get(kind, Calibration()).for_new_request()
        for_chains = range(len(drafters) - 1, max(len(self.drafters) - 2, -1), -1)
        planner = Planner(self._target_costs, costs, calibration)
        if drafters:
            earlier = self._records.get(kind, ())
            planner.drafters[: len(earlier)] = [r.for_new_request(prompt_tokens) for r in earlier]
            self._records[kind] = planner.drafters[: len(self.drafters)]
            self._calibrations[kind] = calibration
        queued = self._device.queued if self._device else None
        return Team(drafters, for_chains, planner, self.abilities.trees, queued)

    def step(self, requests: Sequence[Request]) -> list[tuple[Request, Chunk | Exception]]:
        """One pass of the target. Returns what it added to each answer, or why that one failed."""
        start = self._clock()
        for request in requests:
            request.unread = self._cache(request).missing(request.tokens)
        reading = self._share_prefill([request for request in requests if request.unread], requests)
        writing = [request for request in requests if request.unread == reading.get(request, 0)]
        trees = self._draft(writing, beside_prefill=bool(reading))

        drafted = self._clock()
        batch = [request for request in requests if request in trees or request in reading]
        jobs: list[tuple[Span, Sequence[int]]] = [
            self._cache(request).score(request.tokens, [node.path for node in trees[request]])
            if request in trees
            else (self._cache(request).prefill(request.tokens, reading[request]), ())
            for request in batch
        ]
        timed = not reading and all(request.prefilled for request in batch)
        score = self._device.score if self._device else self._score
        score(batch, jobs, trees, drafted if timed else None)
        for request, rows in reading.items():
            request.unread -= rows

        outcomes = [(request, _advance(request, trees[request])) for request in writing]
        seconds = self._clock() - start
        for request in requests:
            if request.prefilled:
                request.stats.target_calls += request in trees
                request.stats.decode_seconds += seconds
            else:
                request.stats.prefill_seconds += seconds
            request.prefilled |= request in trees
        return outcomes

    def _score(
        self,
        batch: Sequence[Request],
        jobs: Sequence[tuple[Span, Sequence[int]]],
        trees: dict[Request, list[Node]],
        since: float | None,
    ) -> None:
        """`since` is when the pass began, if its time is one to learn from."""
        for request, logits in zip(batch, score_together(self.model, jobs), strict=True):
            for node, row in zip(trees.get(request, ()), logits, strict=True):
                node.logits = row
        if since is not None:
            rows = sum(len(span.tokens) for span, _ in jobs)
            self._target_costs.observe(rows, self._clock() - since)

    def _share_prefill(
        self, readers: list[Request], requests: Sequence[Request]
    ) -> dict[Request, int]:
        """Rows for each reader. The oldest and the shortest go first by turns, so none starves."""
        self._shortest_first ^= True
        if self._shortest_first:
            readers.sort(key=lambda request: request.unread)
        left, shares = PREFILL_ROWS if len(readers) == len(requests) else ROWS_BESIDE_STREAMS, {}
        for request in readers:
            if left:
                shares[request] = min(left, request.unread)
                left -= shares[request]
        return shares

    def _cache(self, request: Request) -> CachedTokens:
        session = request.session
        if session.target is None:
            session.target = CachedTokens(self.model, session.source)
        return session.target

    def _draft(
        self, requests: Sequence[Request], beside_prefill: bool
    ) -> dict[Request, list[Node]]:
        """Grow every request's drafts side by side, so that they share the drafters' passes."""
        for request in requests:
            planner = request.team.planner
            planner.writers, planner.beside_prefill = len(requests), beside_prefill
        growing = {request: request.grow() for request in requests}
        trees = {}
        while growing:
            rounds: dict[int, list[tuple[Request, Ask]]] = {}
            for request, growth in list(growing.items()):
                request.team.planner.askers = len(growing)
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

        if all(request.team.planner.drafters[index].warm for request, _ in asks):
            team.planner.drafters[index].costs.observe(len(places), seconds)
        for request, ask in asks:
            request.team.planner.spent(index, len(ask.nodes))


def _advance(request: Request, nodes: Sequence[Node]) -> Chunk | Exception:
    try:
        return request.advance(nodes)
    except Exception as error:
        return error

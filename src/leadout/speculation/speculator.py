"""Chooses each new sequence's drafters and verifier, and passes on the planner's estimates."""

from collections.abc import Hashable, Sequence

from leadout.kernels._drafting import DrafterRecord, Planner, RowCosts
from leadout.model import Model, abilities
from leadout.sampling.sampler import Sampler
from leadout.speculation.beam_search import BeamSearch, DraftBeams
from leadout.speculation.drafters.protocol import DeclaredDrafter
from leadout.speculation.proposer import Proposer
from leadout.speculation.strategies import FixedChain, PlannedChain, PlannedTree, Strategy
from leadout.speculation.verifiers import ChainVerifier, TreeVerifier, Verifier


class Speculator:
    """Creates the speculation state of one engine's sequences. It is thread-safe."""

    def __init__(self, target: Model, drafters: Sequence[DeclaredDrafter]) -> None:
        self.drafters, self._tree_rows = drafters, abilities(target).tree_rows
        models = target, *(drafter.model for drafter in drafters if drafter.model)
        self.takes_trees = all(abilities(model).trees for model in models)
        self.target_costs = RowCosts(flat=abilities(target).forward_on_device is not None)
        self._queue_device = abilities(target).queue_device
        self._records = [DrafterRecord(drafter.block) for drafter in drafters]
        self._latest: dict[Hashable, Planner] = {}

    def verifier(self, sampler: Sampler) -> Verifier:
        if sampler.settings.num_beams > 1:
            return BeamSearch(sampler)
        return TreeVerifier(sampler) if sampler.rule.keeps_text else ChainVerifier(sampler)

    def proposer(
        self,
        sampler: Sampler,
        verifier: Verifier,
        prompt_tokens: int,
        own_drafters: Sequence[DeclaredDrafter] = (),
    ) -> Proposer:
        """`own_drafters` serve this sequence alone."""
        settings, shared = sampler.settings, len(self.drafters)
        drafters = [*self.drafters, *own_drafters]
        usable = [
            index
            for index, drafter in enumerate(drafters)
            if not (drafter.optional and settings.drafts_decide_text)
        ]
        # A chain comes from the sequence's own drafters first, and then from the model's best.
        queried = [i for i in usable if i >= shared][::-1] + [i for i in usable if i < shared][-1:]
        is_fixed, in_tree = settings.draft_length is not None, list[int]()
        strategy: Strategy
        if isinstance(verifier, BeamSearch):
            strategy = DraftBeams(verifier, queried, is_fixed)
        elif is_fixed:
            strategy = FixedChain(queried)
        elif isinstance(verifier, TreeVerifier) and self.takes_trees:
            in_tree = [index for index in usable if drafters[index].in_tree]
            queried = [index for index in usable if index not in in_tree]
            strategy = PlannedTree(queried, sampler.constraint)
        else:
            strategy = PlannedChain(queried)
        planner = self._planner(sampler, prompt_tokens, own_drafters)
        # A grammar must read each draft, and so must the other rules and beam search.
        best = drafters[shared - 1].queue_device if shared else None
        queues = best is not None and best is self._queue_device and not sampler.constraint
        queuing = shared - 1 if queues and isinstance(verifier, TreeVerifier) else None
        return Proposer(sampler, drafters, planner, strategy, queried, in_tree, queuing)

    def _planner(
        self, sampler: Sampler, prompt_tokens: int, own_drafters: Sequence[DeclaredDrafter]
    ) -> Planner:
        """All sequences share timings. Those with like sampling settings share acceptance rates
        too."""
        greedy, planned = sampler.settings.temperature == 0, sampler.settings.draft_length is None
        kind = greedy, planned, sampler.rule.keeps_text, *map(type, own_drafters)
        records = [*self._records, *(DrafterRecord(1) for _ in own_drafters)]
        latest = self._latest.get(kind) or Planner(self.target_costs, records, self._tree_rows)
        self._latest[kind] = planner = latest.for_new_sequence(prompt_tokens, len(self.drafters))
        return planner

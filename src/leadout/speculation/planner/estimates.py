"""What an engine has learnt of costs and acceptance rates, for each new sequence to start from."""

from collections.abc import Hashable, Sequence

from leadout.speculation.drafters.protocol import DeclaredDrafter
from leadout.speculation.planner.calibration import Calibration
from leadout.speculation.planner.costs import RowCosts
from leadout.speculation.planner.planner import DrafterRecord, Planner


class Estimates:
    def __init__(self, drafters: Sequence[DeclaredDrafter]) -> None:
        self.target_costs = RowCosts()
        self._unused = [DrafterRecord(block=drafter.block) for drafter in drafters]
        self._calibrations: dict[Hashable, Calibration] = {}
        self._records: dict[Hashable, Sequence[DrafterRecord]] = {}

    def plain_planner(self) -> Planner:
        return Planner(self.target_costs, (), Calibration())

    def planner(self, kind: Hashable, prompt_tokens: int, own_drafters: int) -> Planner:
        """Sequences of one `kind` hand on what they have learnt. Any thread may call this."""
        if kind in self._records:
            shared = [record.for_new_sequence(prompt_tokens) for record in self._records[kind]]
        else:
            shared = [record.with_only_costs() for record in self._unused]
        calibration = self._calibrations.get(kind, Calibration()).for_new_sequence()
        self._records[kind], self._calibrations[kind] = shared, calibration
        own = [DrafterRecord() for _ in range(own_drafters)]
        return Planner(self.target_costs, shared + own, calibration)

"""Logits that stay on a GPU, which ranks their tokens. The host fetches only the rows it must."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from leadout.kernels import Floats, PendingTokens, RankRequest, ResidentRows
from leadout.logits import DeviceLogits, HostLogits, Logits, Ranked, RankedRows, Ranking


class ResidentLogits(DeviceLogits):
    def __init__(
        self,
        rows: ResidentRows,
        pending: PendingTokens | None = None,
        ids: NDArray[np.int64] | None = None,
    ) -> None:
        """`pending` are those that the pass took. A drafter may give each column's token in `ids`,
        and then only calls `choose`."""
        self._rows, self._pending, self._ids = rows, pending, ids
        self._fetched: dict[int, Floats] = {}

    def rank(self, rankings: Sequence[Ranking]) -> Sequence[RankedRows]:
        answers = iter(self._rows.rank([*_requests(rankings)], self._pending))
        return [_Answers(self, each, [*islice(answers, len(each.rows))]) for each in rankings]

    def choose(self, rankings: Sequence[Ranking], pending: PendingTokens) -> list[list[int]]:
        return self._rows.choose([*_requests(rankings)], pending, self._ids)

    def row(self, index: int) -> Floats:
        if index not in self._fetched:
            self._fetched[index] = np.asarray(self._rows[index])
        return self._fetched[index]


def _requests(rankings: Sequence[Ranking]) -> Iterator[RankRequest]:
    for each in rankings:
        cuts, adjustment = each.truncation, each.adjustment
        for n, row in enumerate(each.rows):
            key = each.keys[n] if cuts.temperature else 0
            if adjustment is None:
                yield RankRequest(row, each.count, *cuts, key)
                continue
            allowed = adjustment.allowed[n] if adjustment.allowed else b""
            count = 0 if allowed is None else each.count
            yield RankRequest(
                row, count, *cuts, key, adjustment.edits, adjustment.drafts[n], allowed
            )


@dataclass(slots=True)
class _Answers:
    logits: Logits
    ranking: Ranking
    answers: Sequence[Ranked | None]

    def __getitem__(self, index: int) -> Ranked:
        if (answer := self.answers[index]) is not None:
            return answer
        ranking, row = self.ranking, self.logits.row(self.ranking.rows[index])
        if ranking.adjustment:
            assert ranking.adjustment.on_host
            row = ranking.adjustment.on_host(index, row)
        alone = replace(ranking, rows=[0], keys=ranking.keys[index : index + 1], adjustment=None)
        return HostLogits(row[None]).rank([alone])[0][0]

"""Logits that stay on a GPU, which ranks their tokens. The host fetches only the rows it must."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from leadout.kernels import Floats, RankRequest, ResidentRows
from leadout.logits import HostLogits, Logits, Ranked, RankedRows, Ranking


class ResidentLogits(Logits):
    def __init__(self, rows: ResidentRows) -> None:
        self._rows, self._fetched = rows, dict[int, Floats]()

    def rank(self, rankings: Sequence[Ranking]) -> Sequence[RankedRows]:
        requests = [
            RankRequest(
                row,
                each.count,
                *each.truncation,
                each.keys[n] if each.truncation.temperature else 0,
            )
            for each in rankings
            for n, row in enumerate(each.rows)
        ]
        answers = iter(self._rows.rank(requests))
        return [_Answers(self, each, [*islice(answers, len(each.rows))]) for each in rankings]

    def row(self, index: int) -> Floats:
        if index not in self._fetched:
            self._fetched[index] = self._rows.row(index)
        return self._fetched[index]


@dataclass(slots=True)
class _Answers:
    logits: Logits
    ranking: Ranking
    answers: Sequence[Ranked | None]

    def __getitem__(self, index: int) -> Ranked:
        if (answer := self.answers[index]) is not None:
            return answer
        ranking = self.ranking
        alone = replace(ranking, rows=[0], keys=ranking.keys[index : index + 1])
        return HostLogits(self.logits.row(ranking.rows[index])[None]).rank([alone])[0][0]

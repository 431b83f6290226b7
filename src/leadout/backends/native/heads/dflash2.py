"""The two parts that DFlash2 adds to DFlash: a convolution over the block's rows, and a selector.

DFlash drafts each position of a block without knowing the token before it. The selector scores each
position's likeliest tokens again, given that token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from leadout.backends.native.blocks import project
from leadout.backends.native.config import Config
from leadout.backends.native.weights import Weights
from leadout.cache.paged import run_rows
from leadout.kernels import Floats, Graph, Value
from leadout.logits import SparseLogits

_SELECTOR = "candidate_selector"
_CODEBOOKS = f"{_SELECTOR}.predecessor_codebook", f"{_SELECTOR}.successor_codebook"
_CONVOLUTIONS = "attention_conv", "mlp_conv"


def tensor_names(layers: int) -> list[str]:
    """GGUF files add ".weight" to the codebooks' names."""
    parts = "base_kernel", "kernel_projection.weight"
    return [
        *(f"layers.{n}.{c}.{part}" for n in range(layers) for c in _CONVOLUTIONS for part in parts),
        *(name + suffix for name in _CODEBOOKS for suffix in ("", ".weight")),
        f"{_SELECTOR}.hidden_projection.weight",
    ]


@dataclass(frozen=True)
class Convolution:
    """Mixes each row with those before it in the block, before and after attention or the MLP.

    A tap's weight is a fixed one for each channel, plus one for each group of channels that is
    computed from the row's input.
    """

    taps: int
    groups: int

    @classmethod
    def read(cls, config: Config, width: int) -> "Convolution":
        group_size = config.size("conv_group_size", most=width)
        if width % group_size:
            config.invalid("conv_group_size", f"a divisor of {width}")
        return cls(config.size("conv_kernel_size", most=16), width // group_size)

    def around(
        self, graph: Graph, weights: Weights, name: str, x: Value, inner: Callable[[Value], Value]
    ) -> Value:
        count = self.taps * self.groups
        before, after = weights.array(f"{name}.base_kernel", 2, self.taps, x.width).tolist()
        factors = project(graph, x, weights.linear(f"{name}.kernel_projection", 2 * count, x.width))
        x = inner(graph.convolve_rows(x, graph.columns(factors, 0, count), before))
        return graph.convolve_rows(x, graph.columns(factors, count, count), after)


class Selector:
    """A candidate's score is its logit, plus the sum over the rank of three factors: one from the
    token before, one from the candidate, and one from the row's final state."""

    def __init__(self, weights: Weights, config: Config, size: int) -> None:
        self.rank, self._size = config.size("selector_rank"), size
        self._top_k = config.size("selector_top_k", most=size)
        names = (name if name in weights else f"{name}.weight" for name in _CODEBOOKS)
        self._predecessors, self._successors = (
            weights.host_lookup(name, size, self.rank) for name in names
        )

    def projected(self, graph: Graph, weights: Weights, final: Value) -> Value:
        layer = weights.linear(f"{_SELECTOR}.hidden_projection", self.rank, final.width)
        return project(graph, final, layer)

    def candidates(self, rows: Sequence[SparseLogits], projected: Floats) -> list["Candidates"]:
        """Each row's top tokens, with the terms that do not depend on the previous token."""
        tops = []
        for row in rows:
            count = min(self._top_k, len(row.ids))
            best = np.sort(np.argpartition(row.values, -count)[-count:])
            tops.append(SparseLogits(row.ids[best], row.values[best], row.size))
        ids = np.minimum(np.concatenate([top.ids for top in tops]), self._size - 1)
        ends = np.cumsum([len(top.ids) for top in tops])[:-1]
        codes = np.split(run_rows(self._successors, ids.tolist()), ends)
        return [
            Candidates(self, top, code * state)
            for top, code, state in zip(tops, codes, projected, strict=True)
        ]

    def predecessor(self, token: int) -> Floats:
        code: Floats = run_rows(self._predecessors, [min(token, self._size - 1)])[0]
        return code


@dataclass(frozen=True)
class Candidates:
    selector: Selector
    logits: SparseLogits
    factors: Floats  # [candidate, rank]

    def after(self, token: int) -> SparseLogits:
        bias = (self.factors * self.selector.predecessor(token)).sum(1)
        return replace(self.logits, values=self.logits.values + bias)

"""Records a model's passes without loading its matrices, to learn their sizes and their uses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from leadout.backends.native.model import read_architecture
from leadout.backends.native.weights import PANEL_ROWS, Weights
from leadout.checkpoints import Checkpoint, StoredTensor
from leadout.kernels import CacheLayout, CpuDevice, Format, Graph, run_bytes
from leadout.kernels.operations import Operation

RUN_BLOCKS = 8


@dataclass(frozen=True, eq=False)
class UnloadedMatrix:
    format: Format
    outputs: int
    inputs: int
    number: int  # in the order of loading

    @property
    def nbytes(self) -> int:
        blocks = -(-self.outputs // PANEL_ROWS) * -(-self.inputs // PANEL_ROWS)
        return blocks * run_bytes(self.format) // RUN_BLOCKS


class _Sizes(Weights):
    def __init__(self, checkpoint: Checkpoint, weights: str | None) -> None:
        self.checkpoint, self._weights, self._keep_quantized = checkpoint, weights, False
        self._count = 0

    def _matrix(self, tensor: StoredTensor, held: Format, shape: tuple[int, int], *_: Any) -> Any:
        return UnloadedMatrix(held, *shape, self._count)

    def _hold(self, matrix: Any) -> UnloadedMatrix:
        self._count += 1
        assert isinstance(matrix, UnloadedMatrix)
        return matrix


def survey(checkpoint: Checkpoint, weights: str | None, cpu: CpuDevice) -> Sequence[Operation]:
    """The operations of the encoder, if there is one, and of the decoder. Their matrices are
    UnloadedMatrix."""
    plan = read_architecture(checkpoint)
    layout = CacheLayout(plan.layer_states)
    decoder, encoder = Graph(cpu, layout), Graph(cpu, layout)
    logits = plan.record(_Sizes(checkpoint, weights), decoder, encoder).logits
    return [*encoder.computation().operations, *decoder.computation(logits).operations]

"""Turns a checkpoint's tensors into the kernels' matrices."""

from collections import Counter
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from leadout.backends.native.packed_store import PackedStore, store_path
from leadout.checkpoints import Checkpoint, StoredTensor
from leadout.errors import LeadoutError
from leadout.kernels import Arena, Cpu, Format, Linear, Matrix, Norm

# For layers, and for the tables of tokens, which are small and hurt most when coarse.
QUANTIZED = MappingProxyType(
    {"int8": (Format.Q8_0, Format.Q8_0), "int4": (Format.Q4_0, Format.Q6_0)}
)
FLOAT_BYTES = MappingProxyType({"F32": 4, "F16": 2, "BF16": 2})


def estimate_bytes(checkpoint: Checkpoint, weights: str | None) -> int:
    """What the weights will take in memory. Nothing is downloaded to find out."""
    if weights is None:
        return checkpoint.stored_bytes
    bits = {"int8": 8.5, "int4": 4.8}[weights]
    return min(checkpoint.stored_bytes, int(checkpoint.parameter_count * bits / 8))


class Weights:
    def __init__(
        self, checkpoint: Checkpoint, cpu: Cpu, weights: str | None, keep_quantized: bool
    ) -> None:
        """With `keep_quantized`, tensors that are quantized already are exempt from `weights`."""
        self._checkpoint, self._cpu, self._arena = checkpoint, cpu, Arena()
        self._weights, self._keep_quantized = weights, keep_quantized
        path = store_path(checkpoint, weights)
        self._store = PackedStore(path, checkpoint.fingerprint) if path else None
        self._bytes: Counter[str] = Counter()  # by format

    @property
    def nbytes(self) -> int:
        return self._bytes.total()

    @property
    def main_format(self) -> str:
        return self._bytes.most_common(1)[0][0]

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint

    def array(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self._checkpoint.tensor(name, shape).to_float32()

    def vector(self, name: str, size: int) -> list[float]:
        values: list[float] = self.array(name, size).tolist()
        return values

    def norm(self, name: str, size: int, epsilon: float, centered: bool = False) -> Norm:
        bias = self.vector(f"{name}.bias", size) if centered else ()
        return Norm(self.vector(f"{name}.weight", size), epsilon, bias, centered)

    def table(self, name: str, rows: int, width: int) -> Matrix:
        return self._matrix(f"{name}.weight", (rows, width), is_table=True)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Linear:
        matrix = self._matrix(f"{name}.weight", (outputs, inputs))
        return Linear(matrix, self.vector(f"{name}.bias", outputs) if bias else ())

    def transposed(self, name: str, outputs: int, inputs: int, parts: int = 1) -> list[Linear]:
        """Layers with biases, stored side by side as [inputs, parts * outputs]."""
        biases = self.array(f"{name}.bias", parts * outputs).reshape(parts, outputs)
        shape = inputs, parts * outputs
        return [
            Linear(
                self._matrix(f"{name}.weight", shape, range(start, start + outputs)), bias.tolist()
            )
            for start, bias in zip(range(0, shape[1], outputs), biases, strict=True)
        ]

    def finish(self) -> None:
        if self._store:
            self._store.save()

    def _matrix(
        self,
        name: str,
        shape: tuple[int, int],
        columns: range | None = None,
        is_table: bool = False,
    ) -> Matrix:
        """The tensor's rows as outputs, or else these columns."""
        key, sides = f"{name} {shape} {columns}", (len(columns), shape[0]) if columns else shape
        restored = self._store.restore(key, self._arena, *sides) if self._store else None
        held, matrix = restored or self._pack(
            self._checkpoint.tensor(name, shape), columns, is_table
        )
        if self._store:
            self._store.add(key, held, matrix)
        self._bytes[held.name] += matrix.nbytes
        return matrix

    def _pack(
        self, tensor: StoredTensor, columns: range | None, is_table: bool
    ) -> tuple[Format, Matrix]:
        held = stored = Format[tensor.type]
        if self._weights and tensor.type in FLOAT_BYTES:
            held = QUANTIZED[self._weights][is_table]
        elif self._weights and not self._keep_quantized:
            raise LeadoutError(
                f"{tensor.file} is quantized already ({tensor.type}), and quantizing twice loses "
                f"accuracy; leave out weights={self._weights}"
            )
        else:
            self._store = None  # what is only copied loads as fast from its own file
        rows, inputs = tensor.data, tensor.shape[1]
        if columns:
            values = rows.view(f"u{FLOAT_BYTES[tensor.type]}")[:, columns.start : columns.stop]
            rows, inputs = np.ascontiguousarray(values.T).view(np.uint8), tensor.shape[0]
        matrix = Matrix(self._arena, held, len(rows), inputs)
        if not matrix.pack(self._cpu, stored, rows):
            raise LeadoutError(
                f"{tensor.file}: tensor {tensor.name} holds NaN or infinite values; "
                "download or convert the model again"
            )
        return held, matrix

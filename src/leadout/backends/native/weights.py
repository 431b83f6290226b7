"""Turns a checkpoint's tensors into the kernels' matrices."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection
from types import MappingProxyType
from typing import cast

import numpy as np
from numpy.typing import NDArray

from leadout.backends.native import conversion
from leadout.backends.native.load_progress import LoadProgress
from leadout.backends.native.packed_store import PackedStore, store_path
from leadout.backends.native.self_check import Samples
from leadout.checkpoints import Checkpoint, StoredTensor
from leadout.checkpoints.tensors import stored_size
from leadout.errors import LeadoutError
from leadout.kernels import (
    Arena,
    CpuDevice,
    Device,
    DeviceMatrix,
    Format,
    Graph,
    Linear,
    Matrix,
    Norm,
    Pass,
)

# For layers, and for the tables of tokens, which are small and hurt most when coarse.
QUANTIZED = MappingProxyType(
    {"int8": (Format.Q8_0, Format.Q8_0), "int4": (Format.Q4_0, Format.Q6_0)}
)
FLOAT_BYTES = MappingProxyType({"F32": 4, "F16": 2, "BF16": 2})
PANEL_ROWS = 32  # a matrix is packed in whole panels
# Tensors are read a slice at a time, so that loading needs little more memory than the result.
# A slice is a small share of the model, but large enough to keep every thread busy.
SLICE_SHARE, MIN_SLICE_BYTES, MAX_SLICE_BYTES = 64, 1 << 20, 64 << 20

ReadRows = Callable[[slice], NDArray[np.uint8]]


def estimate_bytes(checkpoint: Checkpoint, weights: str | None) -> int:
    """What the weights will take in memory. Nothing is downloaded to find out."""
    as_stored = checkpoint.stored_bytes + conversion.added_bytes(checkpoint)
    if weights is None:
        return as_stored
    bits = {"int8": 8.5, "int4": 4.8}[weights]
    return min(as_stored, int(checkpoint.parameter_count * bits / 8))


class Weights:
    samples: Samples | None = None  # set it to collect some for a GPU's self-check

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: Device,
        weights: str | None,
        keep_quantized: bool,
        on_host: Collection[int] = (),
    ) -> None:
        """With `keep_quantized`, tensors that are quantized already are exempt from `weights`.
        `on_host` numbers the matrices that a GPU does not get, in the order of loading."""
        self.checkpoint, self._device, self._on_host = checkpoint, device, on_host
        # The host's copy of a matrix that goes to a GPU is freed at once, so it shares no memory.
        self._arenas, self._count = (Arena(packs=False), Arena()), 0
        self._weights, self._keep_quantized = weights, keep_quantized
        conversion.announce(checkpoint)
        converts = "converted" if conversion.added_bytes(checkpoint) else None
        path = store_path(checkpoint, weights or converts)
        self._store = PackedStore(path, checkpoint) if path else None
        self._bytes: Counter[str] = Counter()  # by format
        stored_bytes = checkpoint.stored_bytes
        self._slice_bytes = min(max(stored_bytes // SLICE_SHARE, MIN_SLICE_BYTES), MAX_SLICE_BYTES)
        self._progress = LoadProgress(stored_bytes)

    @property
    def nbytes(self) -> int:
        return self._bytes.total()

    @property
    def main_format(self) -> str:
        return self._bytes.most_common(1)[0][0]

    def __contains__(self, name: str) -> bool:
        return name in self.checkpoint

    def tensor(self, name: str, *shape: int) -> StoredTensor:
        """Opens a tensor without reading it."""
        return self.checkpoint.tensor(name, shape)

    def array(self, name: str, *shape: int) -> NDArray[np.float32]:
        return self.tensor(name, *shape).to_float32()

    def vector(self, name: str, size: int) -> list[float]:
        values: list[float] = self.array(name, size).tolist()
        return values

    def norm(self, name: str, size: int, epsilon: float, centered: bool = False) -> Norm:
        bias = self.vector(f"{name}.bias", size) if centered else ()
        return Norm(self.vector(f"{name}.weight", size), epsilon, bias, centered)

    def table(self, name: str, rows: int, width: int) -> DeviceMatrix:
        return self.pack(self.tensor(f"{name}.weight", rows, width), is_table=True)

    def linear(
        self, name: str, outputs: int, inputs: int, bias: bool = False, *, exact: bool = False
    ) -> Linear:
        """`exact` is for a small layer that must not be quantized here, such as a router."""
        tensor = self.tensor(f"{name}.weight", outputs, inputs)
        if exact and tensor.type in FLOAT_BYTES:
            matrix = self._matrix(
                tensor, Format[tensor.type], (outputs, inputs), tensor.data.__getitem__, ""
            )
        else:
            matrix = self.pack_on_host(tensor)
        return Linear(self._hold(matrix), self.vector(f"{name}.bias", outputs) if bias else ())

    def transposed(self, name: str, outputs: int, inputs: int, parts: int = 1) -> list[Linear]:
        """Layers with biases, stored side by side as [inputs, parts * outputs]."""
        biases = self.array(f"{name}.bias", parts * outputs).reshape(parts, outputs)
        tensor = self.tensor(f"{name}.weight", inputs, parts * outputs)
        if tensor.type not in FLOAT_BYTES:
            tensor.to_float32()  # raises the error for a tensor that must not be quantized
        columns = tensor.data.view(f"u{FLOAT_BYTES[tensor.type]}").T.reshape(parts, outputs, inputs)

        def part(index: int) -> Matrix:
            def read(rows: slice) -> NDArray[np.uint8]:
                return np.ascontiguousarray(columns[index, rows]).view(np.uint8)

            return self._matrix(
                tensor, self._format(tensor, False), (outputs, inputs), read, f"columns {index}"
            )

        return [Linear(self._hold(part(index)), bias.tolist()) for index, bias in enumerate(biases)]

    def pack(
        self,
        tensor: StoredTensor,
        rows: range | NDArray[np.integer] | None = None,
        *,
        is_table: bool = False,
    ) -> DeviceMatrix:
        return self._hold(self.pack_on_host(tensor, rows, is_table=is_table))

    def host_lookup(self, name: str, rows: int, width: int) -> Pass:
        """A pass that reads rows of a table on the CPU, where a GPU would cost a wait for each."""
        graph = Graph(cast(CpuDevice, self._device.cpu))
        table = self.pack_on_host(self.tensor(name, rows, width), is_table=True)
        return graph.finish(graph.embed(table))

    def pack_on_host(
        self,
        tensor: StoredTensor,
        rows: range | NDArray[np.integer] | None = None,
        *,
        is_table: bool = False,
    ) -> Matrix:
        """A matrix whose outputs are these rows of `tensor.data`, or all of them."""
        if rows is None:
            rows = range(len(tensor.data))
        if isinstance(rows, range) and rows.step == 1:
            label, chosen = str(rows), tensor.data[rows.start : rows.stop]
            if len(chosen) != len(rows):
                raise IndexError(f"tensor {tensor.name} has no rows {rows}")
            read: ReadRows = chosen.__getitem__
        else:
            order = np.asarray(rows, np.int64)
            label = hashlib.sha256(order.tobytes()).hexdigest()

            def read(part: slice, /) -> NDArray[np.uint8]:
                return tensor.data[order[part]]

        return self._matrix(
            tensor, self._format(tensor, is_table), (len(rows), tensor.shape[-1]), read, label
        )

    def finish(self) -> None:
        # A file that was replaced during loading would give the weights of neither model.
        for file in self.checkpoint.model_files():
            file.require_unchanged()
        if self._store:
            self._store.save()
        # These hold on to the host's matrices.
        self._store, self._arenas, self.samples = None, (Arena(), Arena()), None
        self._progress.clear()

    def _hold(self, matrix: Matrix) -> DeviceMatrix:
        held = matrix if self._count in self._on_host else self._device.hold(matrix)
        self._count += 1
        if self.samples:
            self.samples.add(matrix, held)
        return held

    def _matrix(
        self,
        tensor: StoredTensor,
        held: Format,
        shape: tuple[int, int],
        read: ReadRows,
        part: str,
    ) -> Matrix:
        """`part` tells the matrices that are cut from one tensor apart in the packed store."""
        arena = self._arenas[self._device.name == "cpu" or self._count in self._on_host]
        # What is only copied loads as fast from its own file.
        store = self._store if held.name != tensor.type else None
        key = f"{tensor.name} {tensor.shape} {part}"
        matrix = store.restore(key, arena, held, *shape) if store else None
        if matrix:
            self._progress.advance(stored_size(tensor.type, shape) or 0)
        else:
            matrix = Matrix(arena, held, *shape)
            self._fill(matrix, tensor, read)
        if store:
            store.add(key, held, matrix)
        self._bytes[held.name] += matrix.nbytes
        return matrix

    def _format(self, tensor: StoredTensor, is_table: bool) -> Format:
        if self._weights and tensor.type in FLOAT_BYTES:
            return QUANTIZED[self._weights][is_table]
        if self._weights and not self._keep_quantized:
            raise LeadoutError(
                f"{tensor.file} is quantized already ({tensor.type}), and quantizing twice loses "
                f"accuracy; leave out weights={self._weights}"
            )
        return conversion.CONVERTED.get(tensor.type) or Format[tensor.type]

    def _fill(self, matrix: Matrix, tensor: StoredTensor, read: ReadRows) -> None:
        converts = tensor.type in conversion.CONVERTED
        stored = Format.F32 if converts else Format[tensor.type]
        # Dequantizing in NumPy makes several arrays of floats on the way.
        row_bytes = (stored_size(stored.name, (matrix.inputs,)) or 1) * (4 if converts else 1)
        step = PANEL_ROWS * max(self._slice_bytes // (PANEL_ROWS * row_bytes), 1)
        for first in range(0, matrix.outputs, step):
            rows = np.ascontiguousarray(read(slice(first, first + step)))
            packable = conversion.dequantized(rows, tensor.type) if converts else rows
            if not matrix.pack(self._device.cpu, stored, packable, first, requantizing=converts):
                raise LeadoutError(
                    f"{tensor.file}: tensor {tensor.name} holds NaN or infinite values; "
                    "download or convert the model again"
                )
            tensor.release()
            self._progress.advance(rows.nbytes)

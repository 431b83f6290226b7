"""Runs functions of fixed shapes as CUDA graphs: one launch in place of a thousand."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

MAX_GRAPHS = 96  # each holds on to its inputs and its output

log = logging.getLogger("leadout")


class Graph(Protocol):
    def replay(self) -> None: ...


# Records a function, which may share scratch memory with an earlier graph. Replays fill the tensor.
Capture = Callable[[Callable[[], Tensor], Any], tuple[Graph, Tensor]]


def cuda_capture(device: torch.device) -> Capture:
    stream = torch.cuda.Stream(device)

    def capture(function: Callable[[], Tensor], earlier: Any) -> tuple[Graph, Tensor]:
        graph, pool = torch.cuda.CUDAGraph(), earlier.pool() if earlier else None
        stream.wait_stream(torch.cuda.current_stream(device))
        try:
            with torch.cuda.device(device), torch.cuda.stream(stream):
                function()  # libraries set themselves up for a stream, which cannot be recorded
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    return graph, function()
        finally:
            torch.cuda.current_stream(device).wait_stream(stream)

    return capture


def upload(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """A copy on the device, made without waiting for the work that is queued there."""
    if isinstance(values, Tensor):
        return values
    tensor, is_cuda = torch.from_numpy(np.ascontiguousarray(values)), device.type == "cuda"
    return (tensor.pin_memory() if is_cuda else tensor).to(device, non_blocking=is_cuda)


def bucket(count: int, least: int = 1) -> int:
    """Sizes are rounded up, so that few graphs serve: to 1, 2, 4, 8, 12, 16, 24, 32, 48, ..."""
    power = 1 << (max(count, least) - 1).bit_length()
    return power * 3 // 4 if power >= 16 and max(count, least) <= power * 3 // 4 else power


@dataclass(frozen=True)
class _Recording:
    graph: Graph
    inputs: list[Tensor]
    output: Tensor


class Graphs:
    """A function runs eagerly the first time that it meets some shapes, is recorded the second
    time, and is replayed from then on. Running it twice must do no harm."""

    def __init__(self, device: torch.device, capture: Capture | None) -> None:
        self._device, self._capture = device, capture
        self._met: set[Hashable] = set()
        self._recordings: dict[Hashable, _Recording] = {}
        self.setups = 0  # calls that took longer than they will again

    def __len__(self) -> int:
        return len(self._recordings)

    def run(
        self, function: Callable[..., Tensor], *arrays: NDArray[Any] | Tensor, **constants: Hashable
    ) -> Tensor:
        inputs = [upload(array, self._device) for array in arrays]
        key = function.__name__, *((x.shape, x.dtype) for x in inputs), *constants.items()
        if key not in self._met:
            self._met.add(key)
            self.setups += 1
        elif recording := self._recordings.get(key) or self._record(function, inputs, constants):
            self._recordings[key] = recording
            for fixed, value in zip(recording.inputs, inputs, strict=True):
                fixed.copy_(value)
            recording.graph.replay()
            return recording.output.clone()  # the next replay of any graph may write over it
        return function(*inputs, **constants)

    def forget(self) -> None:
        """For when a tensor that the functions use has moved."""
        self._recordings.clear()

    def _record(
        self, function: Callable[..., Tensor], inputs: list[Tensor], constants: dict[str, Hashable]
    ) -> _Recording | None:
        if self._capture is None:
            return None
        self.setups += 1
        if len(self._recordings) >= MAX_GRAPHS:
            # Destroying one graph can free a cuBLAS workspace that the others still use (PyTorch
            # issue 193402), so they all go together.
            self.forget()
        earlier = next((recording.graph for recording in self._recordings.values()), None)
        fixed = [tensor.clone() for tensor in inputs]
        try:
            graph, output = self._capture(lambda: function(*fixed, **constants), earlier)
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
            log.warning("running more slowly, as a CUDA graph could not be recorded: %s", reason)
            self._capture = None
            self.forget()
            return None
        return _Recording(graph, fixed, output)

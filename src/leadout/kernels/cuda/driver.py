"""The only code that talks to NVIDIA's driver: memory, launches and graphs."""

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
from cuda.bindings import driver as cu
from numpy.typing import NDArray

from leadout.errors import GpuError, OutOfMemoryError
from leadout.kernels.cuda.sources import Kernel, Launch
from leadout.machine import default_threads, format_bytes

OLDEST_CUDA, OLDEST_DRIVER = 13000, 580  # for the binaries of NVRTC 13
OLDEST_CAPABILITY = 80
STAGING_BYTES = 2 << 20  # pinned, for the small results that share a wait


@dataclass(frozen=True)
class Card:
    name: str
    identity: str  # of this very card and its driver
    capability: int  # such as 89 for 8.9
    processors: int
    shared_bytes: int  # that one block may have


class Resource:
    """Memory or a graph, which is given back once nothing refers to it."""

    def __init__(self, driver: "Driver", handle: Any, destroy: Callable[[Any], Any]) -> None:
        self.handle, self._driver, self._destroy = handle, driver, destroy

    def __del__(self) -> None:
        self._driver.abandon(self._destroy, self.handle)


class Arrival:
    """A copy to the host that is complete after the next wait."""

    def __init__(self, driver: "Driver", into: NDArray[Any]) -> None:
        self._driver, self.into, self.is_done = driver, into, False

    def result(self) -> NDArray[Any]:
        if not self.is_done:
            with self._driver as driver:
                driver.wait()
        if not self.is_done:
            raise GpuError("an earlier pass failed on the GPU; check the GPU with nvidia-smi")
        return self.into


class Driver:
    """Every call must be made inside `with driver:`, which any thread may enter."""

    def __init__(
        self, index: int, compile_kernel: Callable[[Kernel, int], bytes], overlap: bool
    ) -> None:
        """With `overlap`, a kernel starts to fetch its weights while the one before still runs."""
        device = _find_device(index)
        self.card = _describe(device)
        self._compile, self.overlap = compile_kernel, overlap and self.card.capability >= 90
        self._context = _call(cu.cuDevicePrimaryCtxRetain(device))
        self._lock, self._depth = threading.RLock(), 0
        self._abandoned: deque[tuple[Callable[[Any], Any], Any]] = deque()
        self._functions: dict[Kernel, Any] = {}
        self._arriving: list[tuple[Arrival, NDArray[np.uint8]]] = []
        self._staged, self._spare_events = 0, list[Any]()
        with self:
            address = int(_call(cu.cuMemAllocHost(STAGING_BYTES)))
            self._staging = np.ctypeslib.as_array(
                (ctypes.c_uint8 * STAGING_BYTES).from_address(address)
            )
            weakref.finalize(self, cu.cuMemFreeHost, address).atexit = False
            flags = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
            self._stream, self._ahead = (_call(cu.cuStreamCreate(flags)) for _ in range(2))
            untimed = cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
            self._written, self._read = (_call(cu.cuEventCreate(untimed)) for _ in range(2))
            self._configs = [_launch_config(self._stream, each) for each in (False, True)]

    def __enter__(self) -> Self:
        self._lock.acquire()
        self._depth += 1
        if self._depth == 1:
            cu.cuCtxPushCurrent(self._context)  # if this fails, so does the next call
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self._depth == 1:
                self._collect()
        finally:
            if self._depth == 1:
                cu.cuCtxPopCurrent()
            self._depth -= 1
            self._lock.release()

    def abandon(self, destroy: Callable[[Any], Any], handle: Any) -> None:
        """The garbage collector may call this in the middle of anything, such as a recording. Then
        the resource goes when the driver is next left."""
        self._abandoned.append((destroy, handle))
        if self._lock.acquire(blocking=False):
            try:
                with suppress(Exception), self:  # the interpreter may be shutting down
                    pass
            finally:
                self._lock.release()

    def memory(self) -> tuple[int, int]:
        """The free bytes, and all."""
        self._collect()
        free, total = _call(cu.cuMemGetInfo())
        return free, total

    def allocate(self, size: int) -> Resource:
        """Its handle is the address."""
        self._collect()
        reply = cu.cuMemAlloc(size)
        if reply[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise OutOfMemoryError(
                f"the GPU needs {format_bytes(size)} more, but {format_bytes(self.memory()[0])} "
                "is free; use fewer tokens or smaller weights"
            )
        return Resource(self, int(_call(reply)), cu.cuMemFree)

    def write(self, address: int, data: bytes | NDArray[Any]) -> None:
        """The driver has read `data` by the time that this returns."""
        size = len(data) if isinstance(data, bytes) else data.nbytes
        _call(cu.cuMemcpyHtoDAsync(address, data, size, self._stream))

    @contextmanager
    def written_ahead(self, copies: Iterable[tuple[int, NDArray[Any]]]) -> Iterator[None]:
        """Write arrays to addresses while earlier launches still run. Only launches inside this
        block may read them, and the next such block may write the same addresses."""
        _call(cu.cuStreamWaitEvent(self._ahead, self._read, 0))
        try:
            for address, data in copies:
                _call(cu.cuMemcpyHtoDAsync(address, data, data.nbytes, self._ahead))
        finally:  # also after Ctrl-C, so that `wait` covers every copy
            _call(cu.cuEventRecord(self._written, self._ahead))
            _call(cu.cuStreamWaitEvent(self._stream, self._written, 0))
        try:
            yield
        finally:
            _call(cu.cuEventRecord(self._read, self._stream))

    def pin(self, address: int, size: int, owner: object) -> Resource | None:
        """Keep the host's memory in place for faster copies, if the system allows it. A copy may
        then still read it after `write` has returned."""
        if cu.cuMemHostRegister(address, size, 0)[0]:
            return None
        return Resource(self, (address, owner), lambda held: cu.cuMemHostUnregister(held[0]))

    def read(self, address: int, into: NDArray[Any]) -> None:
        self.read_later(address, into).result()

    def read_later(self, address: int, into: NDArray[Any]) -> Arrival:
        """Only a copy to pinned memory returns at once. A large one waits here instead."""
        arrival, end = Arrival(self, into), self._staged + into.nbytes
        if end <= STAGING_BYTES:
            staged, self._staged = self._staging[self._staged : end], end + -end % 16
            _call(cu.cuMemcpyDtoHAsync(staged, address, into.nbytes, self._stream))
            self._arriving.append((arrival, staged))
        else:
            _call(cu.cuMemcpyDtoHAsync(into, address, into.nbytes, self._stream))
            self.wait()
            arrival.is_done = True
        return arrival

    def copy(self, to: int, source: int, size: int) -> None:
        _call(cu.cuMemcpyDtoDAsync(to, source, size, self._stream))

    def clear(self, address: int, size: int) -> None:
        _call(cu.cuMemsetD8Async(address, 0, size, self._stream))

    def wait(self) -> None:
        if (reply := cu.cuStreamSynchronize(self._stream))[0]:
            self._arriving.clear()
        _call(reply)
        # After Ctrl-C in this loop, the next wait does it again.
        for arrival, staged in self._arriving:
            if not arrival.is_done:
                arrival.into.reshape(-1).view(np.uint8)[:], arrival.is_done = staged, True
        self._arriving, self._staged = [], 0

    def mark(self) -> Any:
        """An event for `seconds_between`, which happens when the GPU gets this far."""
        event = self._spare_events.pop() if self._spare_events else _call(cu.cuEventCreate(0))
        _call(cu.cuEventRecord(event, self._stream))
        return event

    def seconds_between(self, marks: Sequence[Any]) -> list[float]:
        """From each to the next, after a wait. The marks are used up."""
        seconds = [_call(cu.cuEventElapsedTime(*pair)) / 1000 for pair in pairwise(marks)]
        self._spare_events += marks
        return seconds

    def load(self, kernels: Iterable[Kernel]) -> None:
        """Compile, on all cores, those that have not been loaded yet."""
        if not (missing := {kernel for kernel in kernels if kernel not in self._functions}):
            return
        with ThreadPoolExecutor(default_threads()) as pool:
            images = [*pool.map(lambda each: self._compile(each, self.card.capability), missing)]
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for kernel, image in zip(missing, images, strict=True):
            function = _call(cu.cuModuleGetFunction(_call(cu.cuModuleLoadData(image)), b"run"))
            _call(cu.cuFuncSetAttribute(function, limit, self.card.shared_bytes))
            self._functions[kernel] = function

    def launch(self, launches: Sequence[Launch], overlap: bool = True) -> None:
        """Turn `overlap` off if the weights have only just been written."""
        self.load(launch.kernel for launch in launches)
        config = self._configs[overlap and self.overlap]
        parameter = ctypes.c_void_p()
        for launch in launches:
            config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
            config.blockDimX = launch.threads or launch.kernel.threads
            config.sharedMemBytes = launch.shared_bytes
            parameter.value = ctypes.addressof(launch.arguments)
            function = self._functions[launch.kernel]
            _call(cu.cuLaunchKernelEx(config, function, ctypes.addressof(parameter), 0))

    def record(self, launches: Sequence[Launch]) -> Resource:
        """A graph of the launches, for `replay`."""
        self.load(launch.kernel for launch in launches)
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        try:
            _call(cu.cuStreamBeginCapture(self._stream, mode))
            self.launch(launches)
        finally:
            reply = cu.cuStreamEndCapture(self._stream)
        graph = _call(reply)
        try:
            return Resource(self, _call(cu.cuGraphInstantiate(graph, 0)), cu.cuGraphExecDestroy)
        finally:
            cu.cuGraphDestroy(graph)

    def replay(self, graph: Resource) -> None:
        _call(cu.cuGraphLaunch(graph.handle, self._stream))

    def _collect(self) -> None:
        if self._abandoned:
            count = len(self._abandoned)  # others may be abandoned meanwhile
            try:
                self.wait()  # queued work may still use them
            finally:
                for _ in range(count):
                    destroy, handle = self._abandoned.popleft()
                    _call(destroy(handle))


def _launch_config(stream: Any, overlap: bool) -> Any:
    config = cu.CUlaunchConfig()
    config.blockDimY, config.blockDimZ, config.hStream = 1, 1, stream
    if overlap:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def _find_device(index: int) -> Any:
    try:
        version = _call(cu.cuDriverGetVersion())
    except (RuntimeError, OSError):  # the bindings found no library
        raise GpuError("NVIDIA's driver is not installed; install it") from None
    if version < OLDEST_CUDA:
        raise GpuError(
            f"NVIDIA's driver supports CUDA {version // 1000}.{version % 1000 // 10}, and the "
            f"kernels need {OLDEST_CUDA // 1000}; upgrade it to {OLDEST_DRIVER} or later"
        )
    reply = cu.cuInit(0)
    if reply[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE:
        raise GpuError("NVIDIA's driver sees no GPU; check CUDA_VISIBLE_DEVICES")
    _call(reply)
    if index >= (count := _call(cu.cuDeviceGetCount())):
        raise GpuError(f"there is no GPU cuda:{index}; the last one is cuda:{count - 1}")
    return _call(cu.cuDeviceGet(index))


def _describe(device: Any) -> Card:
    def attribute(name: str) -> int:
        kind = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call(cu.cuDeviceGetAttribute(kind, device)))

    name = _call(cu.cuDeviceGetName(256, device)).partition(b"\0")[0].decode(errors="replace")
    capability = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
    if capability < OLDEST_CAPABILITY:
        raise GpuError(
            f"{name} has compute capability {capability / 10}, and the kernels need "
            f"{OLDEST_CAPABILITY / 10} or later; use backend=torch"
        )
    uuid, version = _call(cu.cuDeviceGetUuid(device)), _call(cu.cuDriverGetVersion())
    identity = f"{name} {uuid.bytes.hex()} {version} {_driver_library()}"
    shared_bytes = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
    return Card(name, identity, capability, attribute("MULTIPROCESSOR_COUNT"), shared_bytes)


def _driver_library() -> str:
    """The API gives only the version of CUDA. The library's file is named for the driver's own."""
    import psutil

    return " ".join(
        sorted(m.path for m in psutil.Process().memory_maps() if "libcuda.so" in m.path)
    )


def _call(reply: tuple[Any, ...]) -> Any:
    if not (status := reply[0]):
        return reply[1] if len(reply) == 2 else reply[1:]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU's memory is full; use fewer tokens or smaller weights")
    raise GpuError(f"NVIDIA's driver failed with {status.name}; check the GPU with nvidia-smi")

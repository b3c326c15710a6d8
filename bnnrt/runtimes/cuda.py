"""The CUDA driver, as far as the backends need it: the GPU, memory, a stream, and timing."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cuda.bindings import driver

from bnnrt.errors import BnnrtError
from bnnrt.layers import Array


def call(function: Callable[..., tuple[Any, ...]], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BnnrtError(f"{function.__name__} failed: {driver.cuGetErrorString(status)[1].decode()}")
    return results[0] if results else None


@dataclass(frozen=True)
class Gpu:
    name: str
    sm: int
    context: Any

    def enter(self) -> None:
        """Makes the primary context, which the hosts share, current in this thread."""
        call(driver.cuCtxSetCurrent, self.context)


@functools.cache
def gpu() -> Gpu:
    """The first visible GPU."""
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise BnnrtError("no NVIDIA driver: libcuda.so.1 did not load") from error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise BnnrtError(f"no GPU: the NVIDIA driver reports {status.name}")
    if call(driver.cuDriverGetVersion) < 13000:
        raise BnnrtError("the NVIDIA driver is too old: it must be version 580 or later")
    device, attribute = call(driver.cuDeviceGet, 0), driver.CUdevice_attribute
    major = call(driver.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
    minor = call(driver.cuDeviceGetAttribute, attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
    name = call(driver.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
    return Gpu(name, 10 * major + minor, call(driver.cuDevicePrimaryCtxRetain, device))


def has_gpu() -> bool:
    try:
        gpu()
    except BnnrtError:
        return False
    return True


def _release_with(owner: object, destroy: Callable[[Any], Any], handle: Any) -> None:
    def release() -> None:  # on whichever thread drops the last reference
        driver.cuCtxPushCurrent(gpu().context)
        destroy(handle)
        driver.cuCtxPopCurrent()

    weakref.finalize(owner, release).atexit = False


class Buffer:
    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self.address = int(call(driver.cuMemAlloc, max(nbytes, 1)))
        _release_with(self, driver.cuMemFree, self.address)


class Stream:
    def __init__(self) -> None:
        self.handle = int(call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
        _release_with(self, driver.cuStreamDestroy, self.handle)

    def upload(self, buffer: Buffer, array: Array) -> None:
        array = np.ascontiguousarray(array)
        call(driver.cuMemcpyHtoDAsync, buffer.address, array.ctypes.data, array.nbytes, self.handle)
        self.wait()

    def download(self, buffer: Buffer, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        array = np.empty(shape, dtype)
        call(driver.cuMemcpyDtoHAsync, array.ctypes.data, buffer.address, array.nbytes, self.handle)
        self.wait()
        return array

    def tile(self, buffer: Buffer, array: Array) -> None:
        """Fills the buffer with copies of the array, doubling them on the device."""
        self.upload(buffer, array)
        done = array.nbytes
        while more := min(done, buffer.nbytes - done):
            self.copy(buffer.address + done, buffer.address, more)
            done += more

    def copy(self, destination: int, source: int, nbytes: int) -> None:
        call(driver.cuMemcpyDtoDAsync, destination, source, nbytes, self.handle)

    def fill(self, buffer: Buffer, byte: int) -> None:
        call(driver.cuMemsetD8Async, buffer.address, byte, buffer.nbytes, self.handle)

    def wait(self) -> None:
        call(driver.cuStreamSynchronize, self.handle)


class Graph:
    """What `enqueue` puts on the stream, captured once and replayed."""

    def __init__(self, stream: Stream, enqueue: Callable[[], None]) -> None:
        self._stream = stream
        call(driver.cuStreamBeginCapture, stream.handle, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        finally:
            graph = call(driver.cuStreamEndCapture, stream.handle)
        self._replay = call(driver.cuGraphInstantiate, graph, 0)
        call(driver.cuGraphDestroy, graph)
        _release_with(self, driver.cuGraphExecDestroy, self._replay)
        self._events = [call(driver.cuEventCreate, 0) for _ in range(2)]
        for event in self._events:
            _release_with(self, driver.cuEventDestroy, event)

    def launch(self) -> None:
        call(driver.cuGraphLaunch, self._replay, self._stream.handle)

    def microseconds(self, replays: int = 5) -> float:
        """The mean time of a few replays back to back, between two events on the device."""
        start, stop = self._events
        call(driver.cuEventRecord, start, self._stream.handle)
        for _ in range(replays):
            self.launch()
        call(driver.cuEventRecord, stop, self._stream.handle)
        call(driver.cuEventSynchronize, stop)
        return 1000 * call(driver.cuEventElapsedTime, start, stop) / replays

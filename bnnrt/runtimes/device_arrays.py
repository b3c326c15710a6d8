"""Arrays that are already on the GPU: where they lie, how long they must live, and how to make more of their kind."""

import contextlib
import functools
import math
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from bnnrt.core.errors import BnnrtError, one_line
from bnnrt.runtimes import cuda

_LIBRARIES = ("torch", "cupy", "pycuda", "jax", "jaxlib")
_DLPACK_CUDA = 2
_LEGACY_STREAM = 1  # the default stream, as both protocols and the driver name it
UNORDERED = -1  # DLPack's stream that asks for no ordering
_KEPT_BYTES = 1 << 30  # of arrays that wait for their runs, from which a caller waits too


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class DeviceArray:
    """A result for a library whose own arrays we cannot make. Numba and others take it without a copy."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int) -> None:
        self.shape, self.dtype = shape, dtype
        buffer = cuda.Buffer(math.prod(shape) * dtype.itemsize)
        fields = {"version": 3, "shape": shape, "typestr": dtype.str, "data": (buffer.address, False), "stream": None}
        self._memory = SimpleNamespace(__cuda_array_interface__=fields, buffer=buffer)
        self._written = cuda.Event(stream)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Waits, since JAX and PyTorch ignore the stream that this interface can name."""
        self._written.wait()
        return self._memory.__cuda_array_interface__

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        cuda.gpu().enter()
        if stream != UNORDERED:
            self._written.precede(stream or _LEGACY_STREAM)
        return _strided(self._memory, UNORDERED).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, 0


def is_on_gpu(array: Any) -> bool:
    if type(array) is np.ndarray:
        return False
    if _library(array) == "torch":
        return getattr(array, "is_cuda", False)
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] == _DLPACK_CUDA
    return hasattr(array, "__cuda_array_interface__")


def stream_handle(stream: Any, array: Any) -> int:
    """Of the caller's stream, which by default is the one that the array's library is working on."""
    if stream is None:
        if _library(array) == "torch":
            return torch_stream()
        if _library(array) == "cupy":
            stream = sys.modules["cupy"].cuda.get_current_stream()
        else:
            stream = 0 if hasattr(array, "__dlpack__") else array.__cuda_array_interface__.get("stream") or 0
    for name in ("cuda_stream", "ptr", "handle"):  # PyTorch, CuPy, pycuda
        stream = getattr(stream, name, stream)
    return int(stream) or _LEGACY_STREAM


def view(name: str, array: Any, stream: int, role: str = "input") -> View:
    """The array's memory, once whatever is writing it has been ordered before `stream`."""
    if is_plain_tensor(array) and stream in (UNORDERED, torch_stream()) and array.dtype in _numpy_dtypes():
        return View(array.data_ptr(), tuple(array.shape), _numpy_dtypes()[array.dtype], array)
    try:
        strided = _strided(array.detach() if _library(array) == "torch" else array, stream)
        shape, strides, dtype = strided.shape, strided.strides, strided.dtype
    except (BufferError, NotImplementedError, TypeError, ValueError) as error:
        raise BnnrtError(f"{role} {name!r} cannot be read where it lies: {one_line(error)}") from error
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if 0 not in shape:
        if any(size > 1 and own != tight for size, own, tight in zip(shape, strides or dense, dense, strict=True)):
            raise BnnrtError(f"{role} {name!r} is not contiguous in C order: make a contiguous copy on the GPU")
        if not cuda.gpu().owns(strided.ptr):
            raise BnnrtError(
                f"{role} {name!r} is on another GPU than the first, or in another context: "
                "with pycuda, import pycuda.autoprimaryctx"
            )
    return View(strided.ptr, shape, dtype, strided)


def is_read_only(array: Any, seen: View) -> bool:
    """JAX's arrays never change, and PyTorch could not differentiate our writing."""
    flagged = getattr(seen.owner, "readonly", False) or getattr(array, "requires_grad", False)
    return flagged or _library(array).startswith("jax")


def empty_like(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int) -> Any:
    """A new array from the same library, whose allocator is told of the stream."""
    library: Any = sys.modules.get(_library(array))
    match _library(array):
        case "torch" if stream == torch_stream():
            return library.empty(shape, dtype=_torch_dtype(dtype), device=array.device)
        case "torch":
            own = library.cuda.default_stream() if stream == _LEGACY_STREAM else library.cuda.ExternalStream(stream)
            with library.cuda.stream(own):
                return library.empty(shape, dtype=_torch_dtype(dtype), device=array.device)
        case "cupy":
            with library.cuda.Stream.null if stream == _LEGACY_STREAM else library.cuda.ExternalStream(stream):
                return library.empty(shape, dtype)
        case "pycuda":
            return library.gpuarray.empty(shape, dtype, allocator=array.allocator)
    return DeviceArray(shape, dtype, stream)


def written(result: Any, like: Any, stream: int) -> Any:
    """What the caller gets of an array from `empty_like`, once the work that fills it is on the stream."""
    if isinstance(result, DeviceArray):
        result._written = cuda.Event(stream)
    return sys.modules["jax"].dlpack.from_dlpack(result) if _library(like).startswith("jax") else result


@contextlib.contextmanager
def staged(
    inputs: Mapping[str, View],
    outputs: Mapping[str, View],
    rows: int | None,
    alignment: int,
    pool: cuda.Pool,
    stream: int,
) -> Iterator[tuple[dict[str, View], dict[str, View]]]:
    """Lends a copy of each tensor that is not aligned. With `rows`, also of each with one row, which it repeats."""
    with contextlib.ExitStack() as loans:

        def stand_in(given: View) -> View:
            wanted = given._replace(shape=(rows, *given.shape[1:])) if rows else given
            if wanted.shape == given.shape and given.address % alignment == 0:
                return given
            return wanted._replace(address=loans.enter_context(pool.lend(wanted.nbytes, stream)))

        reads, writes = ({name: stand_in(given) for name, given in views.items()} for views in (inputs, outputs))
        for given, lent in zip(inputs.values(), reads.values(), strict=True):
            if lent is not given:
                cuda.copy(lent.address, given.address, given.nbytes, stream)
                cuda.repeat(lent.address, given.nbytes, lent.nbytes, stream)
        yield reads, writes
        for given, lent in zip(outputs.values(), writes.values(), strict=True):
            if lent is not given:
                cuda.copy(given.address, lent.address, given.nbytes, stream)


class _Keeper:
    """Holds arrays until their run is over, since a library may give the memory of a dropped one to other work."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "bnnrt", initializer=cuda.gpu().enter_beside_captures)
        self._room, self._bytes = threading.Condition(), 0

    def keep(self, views: list[View], done: cuda.Event) -> None:
        nbytes = sum(view.nbytes for view in views)
        with self._room:
            self._room.wait_for(lambda: self._bytes < _KEPT_BYTES)
            self._bytes += nbytes
        self._thread.submit(self._release, views, done, nbytes)

    def _release(self, views: list[View], done: cuda.Event, nbytes: int) -> None:
        with contextlib.suppress(BnnrtError):  # a fault on the GPU reaches the caller too
            done.wait()
        views.clear()
        with self._room:
            self._bytes -= nbytes
            self._room.notify_all()


_keeper = functools.cache(_Keeper)


def keep(arrays: Mapping[str, Any], views: Mapping[str, View], stream: int) -> None:
    """Lets no array's memory be used again before the stream has done what it holds now."""
    held = []
    for name, array in arrays.items():
        match _library(array):
            case "torch" if stream == torch_stream():
                array.record_stream(sys.modules["torch"].cuda.current_stream(0))
            case "jax" | "jaxlib":  # it refuses to donate an array that is still held
                cuda.synchronise(stream)
            case "pycuda":  # it waits for the GPU as it frees, and leaks what another thread drops
                pass
            case _:
                held.append(views[name])
    if held and not cuda.is_capturing(stream):  # whoever captures a graph keeps its arrays for the replays
        _keeper().keep(held, cuda.Event(stream))


def _strided(array: Any, stream: int) -> Any:
    from cuda.core.utils import StridedMemoryView  # slow to import, and no command needs it

    if hasattr(array, "__dlpack__"):
        return StridedMemoryView.from_dlpack(array, stream)
    # It reads only version 3 of the interface, which adds the stream to the earlier ones.
    fields = array.__cuda_array_interface__
    fields = fields | {"version": 3, "stream": fields.get("stream") or None}
    return StridedMemoryView.from_cuda_array_interface(
        SimpleNamespace(__cuda_array_interface__=fields, owner=array), stream
    )


def torch_stream() -> int:
    """The current one, by the call that Triton and PyTorch's compiler use: `current_stream` takes microseconds."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(0) or _LEGACY_STREAM


def is_plain_tensor(array: Any) -> bool:
    """A contiguous one of PyTorch's on the first GPU. It needs no DLPack, which takes longer than a small network."""
    torch = sys.modules.get("torch")
    return (
        torch is not None
        and type(array) is torch.Tensor
        and array.is_cuda
        and array.layout is torch.strided
        and not array.is_nested
        and array.get_device() == 0
        and array.is_contiguous()
    )


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> Any:
    return getattr(sys.modules["torch"], dtype.name)


@functools.cache
def _numpy_dtypes() -> dict[Any, np.dtype[Any]]:
    return {_torch_dtype(dtype): dtype for dtype in map(np.dtype, ("f2", "f4", "f8", "u1", "i1", "i4", "i8", "?"))}


def _library(array: Any) -> str:
    return _library_of(array.__class__)


@functools.lru_cache
def _library_of(kind: type) -> str:
    return next((name for base in kind.__mro__ if (name := base.__module__.partition(".")[0]) in _LIBRARIES), "")

"""Arrays that are already on the GPU: where they lie, and how to make more of their kind."""

import ctypes
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from bnnrt.errors import BnnrtError
from bnnrt.runtimes import cuda

_LIBRARIES = ("torch", "cupy", "pycuda")
_DLPACK_CUDA = 2
_DLPACK_KINDS = {0: "i", 1: "u", 2: "f", 6: "b"}
_LEGACY_STREAM = 1  # the default stream, as both protocols and the driver name it


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object = None


class DeviceArray:
    """A result for a library whose own arrays we cannot make. JAX, Numba and others take it without a copy."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int) -> None:
        self.shape, self.dtype = shape, dtype
        self._buffer = cuda.Buffer(math.prod(shape) * dtype.itemsize)
        data = (self._buffer.address, False)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "data": data,
            "stream": stream,
        }


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("offset", ctypes.c_uint64),
    )


def is_on_gpu(array: Any) -> bool:
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] == _DLPACK_CUDA
    return hasattr(array, "__cuda_array_interface__")


def stream_handle(stream: Any, array: Any) -> int:
    """Of the caller's stream, which by default is the one that the array's library is working on."""
    if stream is None:
        if _library(array) == "torch":
            stream = sys.modules["torch"].cuda.current_stream()
        elif _library(array) == "cupy":
            stream = sys.modules["cupy"].cuda.get_current_stream()
        else:
            stream = getattr(array, "__cuda_array_interface__", {}).get("stream") or 0
    for name in ("cuda_stream", "ptr", "handle"):  # PyTorch, CuPy, pycuda
        stream = getattr(stream, name, stream)
    return int(stream) or _LEGACY_STREAM


def view(name: str, array: Any, stream: int) -> View:
    """The array's memory, once whatever is writing it has been ordered before `stream`."""
    array = array.detach() if _library(array) == "torch" else array
    if hasattr(array, "__cuda_array_interface__"):
        fields = array.__cuda_array_interface__
        seen, strides = (
            View(fields["data"][0], tuple(fields["shape"]), np.dtype(fields["typestr"]), array),
            fields.get("strides"),
        )
        if fields.get("stream") not in (None, 0, stream):
            cuda.order(fields["stream"], stream)
    else:
        seen, strides = _from_dlpack(name, array.__dlpack__(stream=stream))
    dense = [math.prod(seen.shape[axis + 1 :]) * seen.dtype.itemsize for axis in range(len(seen.shape))]
    if 0 not in seen.shape:
        if any(size > 1 and own != step for size, own, step in zip(seen.shape, strides or dense, dense, strict=True)):
            raise BnnrtError(f"input {name!r} is not contiguous in C order: make a contiguous copy on the GPU")
        if not cuda.gpu().owns(seen.address):
            raise BnnrtError(
                f"input {name!r} is on another GPU than the first, or in another context: "
                "with pycuda, import pycuda.autoprimaryctx"
            )
    return seen


def empty_like(array: Any, shape: tuple[int, ...], dtype: np.dtype[Any], stream: int) -> Any:
    """A new array from the same library, whose allocator is told of the stream."""
    library: Any = sys.modules.get(_library(array))
    match _library(array):
        case "torch":
            own = library.cuda.default_stream() if stream == _LEGACY_STREAM else library.cuda.ExternalStream(stream)
            with library.cuda.stream(own):
                return library.empty(shape, dtype=getattr(library, dtype.name), device=array.device)
        case "cupy":
            with library.cuda.Stream.null if stream == _LEGACY_STREAM else library.cuda.ExternalStream(stream):
                return library.empty(shape, dtype)
        case "pycuda":
            return library.gpuarray.empty(shape, dtype, allocator=array.allocator)
    return DeviceArray(shape, dtype, stream)


def _library(array: Any) -> str:
    return next((name for kind in type(array).__mro__ if (name := kind.__module__.partition(".")[0]) in _LIBRARIES), "")


def _from_dlpack(name: str, capsule: object) -> tuple[View, list[int] | None]:
    """The capsule is only read, so it still owns the tensor, and frees it when it is dropped."""
    pointer_of = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor").contents
    if tensor.code not in _DLPACK_KINDS:
        raise BnnrtError(f"input {name!r} has a type that no model takes (DLPack's code {tensor.code})")
    dtype = np.dtype(f"{_DLPACK_KINDS[tensor.code]}{tensor.bits // 8}")
    strides = [step * dtype.itemsize for step in tensor.strides[: tensor.rank]] if tensor.strides else None
    return View(tensor.data + tensor.offset, tuple(tensor.shape[: tensor.rank]), dtype, capsule), strides

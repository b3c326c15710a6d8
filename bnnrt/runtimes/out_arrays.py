"""The arrays that a caller gives as `out`. Nothing is written to one before all are known to be right."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from bnnrt.core.errors import BnnrtError
from bnnrt.core.interface import TensorInfo
from bnnrt.core.layers import Array
from bnnrt.runtimes import device_arrays
from bnnrt.runtimes.device_arrays import View


def by_name(outputs: list[TensorInfo], out: Any) -> dict[str, Any]:
    names = [info.name for info in outputs]
    given = out if isinstance(out, Mapping) else {names[0]: out}
    if given.keys() != set(names):
        raise BnnrtError(f"out must hold an array for each of the outputs {names}, by name, and no other")
    return {name: given[name] for name in names}


def require_on_host(out: Mapping[str, Any], inputs: Mapping[str, Array]) -> None:
    for name, array in out.items():
        if not isinstance(array, np.ndarray):
            raise BnnrtError(f"out {name!r} must be a NumPy array, since the inputs are in the host's memory")
        if not array.flags.writeable:
            raise BnnrtError(f"out {name!r} is read-only")
        if not array.flags.c_contiguous:
            raise BnnrtError(f"out {name!r} is not contiguous in C order")
    _require_apart(out, inputs, np.may_share_memory)


def on_gpu(out: Mapping[str, Any], inputs: Mapping[str, View], stream: int) -> dict[str, View]:
    views = {}
    for name, array in out.items():
        if not device_arrays.is_on_gpu(array):
            raise BnnrtError(f"out {name!r} must be on the GPU, since the inputs are")
        views[name] = device_arrays.view(name, array, stream, "out")
        if device_arrays.is_read_only(array, views[name]):
            raise BnnrtError(f"out {name!r} is read-only")
    _require_apart(views, inputs, _overlap)
    return views


def require_like(name: str, given: Array | View, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if given.shape != shape or given.dtype != dtype:
        raise BnnrtError(f"out {name!r} is {given.dtype}{list(given.shape)}, and must be {dtype}{list(shape)}")


def or_new(out: Mapping[str, Array] | None, outputs: Sequence[tuple[str, Any, Any]], rows: int) -> dict[str, Array]:
    """For outputs of these names, types and shapes, in so many rows. If the caller's do not fit, `fill` says why."""
    if out and all((out[name].shape, out[name].dtype) == ((rows, *shape[1:]), dtype) for name, dtype, shape in outputs):
        return {name: np.asarray(array) for name, array in out.items()}
    return {name: np.empty((rows, *shape[1:]), dtype) for name, dtype, shape in outputs}


def fill(out: dict[str, Array], results: Mapping[str, Array]) -> dict[str, Array]:
    for name, array in out.items():
        require_like(name, array, results[name].shape, results[name].dtype)
    for name, array in out.items():
        np.copyto(array, results[name])  # which does nothing where the run wrote it in place
    return out


def _require_apart(out: Mapping[str, Any], inputs: Mapping[str, Any], overlap: Callable[[Any, Any], bool]) -> None:
    others = [("input", name, array) for name, array in inputs.items()]
    for name, array in out.items():
        for role, other, theirs in others:
            if overlap(array, theirs):
                raise BnnrtError(f"out {name!r} overlaps {role} {other!r}")
        others.append(("out", name, array))


def _overlap(one: View, other: View) -> bool:
    return max(one.address, other.address) < min(one.address + one.nbytes, other.address + other.nbytes)

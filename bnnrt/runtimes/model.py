"""What a loaded model is, whichever backend runs it."""

import abc
import enum
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from bnnrt.errors import BnnrtError
from bnnrt.layers import Array
from bnnrt.nodes import INDEPENDENT_ROWS_KEY

_SLICE_BYTES = 64 << 20  # of input in one run, which bounds the memory of any number of rows

Timer = Callable[[], float]


class Backend(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
    NATIVE = "native"


class TensorInfo(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]  # None where it varies

    @classmethod
    def of(cls, value: ir.Value) -> "TensorInfo":
        if value.dtype is None:
            raise BnnrtError(f"the model does not say what type {value.name!r} has")
        return cls(
            str(value.name), value.dtype.numpy(), tuple(d if isinstance(d, int) else None for d in value.shape or ())
        )

    def describe(self) -> str:
        return f"{self.dtype}[{', '.join('N' if size is None else str(size) for size in self.shape)}]"

    def accept(self, given: ArrayLike) -> Array:
        """The array in this tensor's type, with a batch axis if it is one bare sample."""
        array = np.asarray(given)
        if array.dtype.kind not in "buif":
            raise BnnrtError(f"input {self.name!r} holds {array.dtype}, not numbers")
        if array.ndim == len(self.shape) - 1:
            array = array[None]
        if array.ndim != len(self.shape) or any(
            wanted not in (None, size) for wanted, size in zip(self.shape[1:], array.shape[1:], strict=True)
        ):
            raise BnnrtError(
                f"input {self.name!r} has the shape {list(np.shape(given))}, and the model takes {self.describe()}"
            )
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(self.dtype, order="C", copy=False)
        if cast.dtype != array.dtype and (
            (np.isinf(cast) != np.isinf(array)).any() if self.dtype.kind == "f" else (cast != array).any()
        ):
            raise BnnrtError(f"input {self.name!r} holds {array.dtype} values that the model's {self.dtype} cannot")
        return cast


class Model(abc.ABC):
    """Call it with the inputs, in order or by name. One output comes back as an array, several as a dict."""

    backend: Backend
    device: str

    def __init__(self, model: ir.Model) -> None:
        self.inputs = [TensorInfo.of(value) for value in model.graph.inputs if not value.is_initializer()]
        self.outputs = [TensorInfo.of(value) for value in model.graph.outputs]
        self._independent_rows = model.metadata_props.get(INDEPENDENT_ROWS_KEY) == "1"

    def __call__(self, *ordered: ArrayLike | Mapping[str, ArrayLike], **named: ArrayLike) -> Any:
        feeds: dict[str, ArrayLike] = dict(named)
        if len(ordered) > len(self.inputs):
            raise BnnrtError(f"{len(ordered)} inputs were given, and the model takes {len(self.inputs)}")
        for info, given in zip(self.inputs, ordered, strict=False):
            feeds |= given if isinstance(given, Mapping) else {info.name: given}
        results = self.run(feeds)
        return results[self.outputs[0].name] if len(results) == 1 else results

    def run(self, feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Runs any number of rows, in slices if the batch is fixed or they are many."""
        arrays, fixed = accept(self.inputs, feeds), self.fixed_batch
        fits = all(info.shape[:1] in ((None,), arrays[info.name].shape[:1]) for info in self.inputs)
        if fits and not self._independent_rows:
            return self.run_whole(arrays)
        counts = {len(np.atleast_1d(array)) for array in arrays.values()}
        if len(counts) > 1:
            raise BnnrtError(f"the inputs differ in their number of rows: {sorted(counts)}")
        rows = counts.pop()
        if fixed and (rows % fixed or not rows):
            raise BnnrtError(f"the model's batch is fixed at {fixed}, which does not divide {rows} rows")
        step = fixed or max(1, _SLICE_BYTES // sum(a.itemsize * math.prod(a.shape[1:]) for a in arrays.values()))
        if rows <= step:
            return self.run_whole(arrays)
        parts = [
            self.run_whole({name: a[first : first + step] for name, a in arrays.items()})
            for first in range(0, rows, step)
        ]
        return {name: np.concatenate([np.atleast_1d(part[name]) for part in parts]) for name in parts[0]}

    @property
    def fixed_batch(self) -> int | None:
        return next((info.shape[0] for info in self.inputs if info.shape), None)

    @abc.abstractmethod
    def timer(self, feeds: Mapping[str, Array]) -> Timer:
        """A function that runs these inputs, already in the device's memory, and returns the microseconds it took."""

    @abc.abstractmethod
    def run_whole(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """One run, on arrays that already have the right types and shapes."""


def accept(inputs: list[TensorInfo], feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
    names = [info.name for info in inputs]
    if len(names) == len(feeds) == 1:
        feeds = dict(zip(names, feeds.values(), strict=True))
    if missing := [name for name in names if name not in feeds]:
        raise BnnrtError(f"input {missing[0]!r} is missing: the model takes {names}, and {list(feeds)} were given")
    return {info.name: info.accept(feeds[info.name]) for info in inputs}

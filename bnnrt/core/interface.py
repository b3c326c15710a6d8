"""What is known of a model from outside: its inputs and outputs, and where it runs."""

import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from bnnrt.core.errors import ArgumentError, BnnrtError
from bnnrt.core.layers import Array


class Backend(enum.StrEnum):
    CPU = "cpu"
    CUDA = "cuda"
    TENSORRT = "tensorrt"
    NATIVE = "native"


class TensorInfo(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]  # None where it varies

    @classmethod
    def of(cls, value: ir.Value) -> "TensorInfo":
        if value.dtype is None:
            raise BnnrtError(f"the model does not say what type {value.name!r} has")
        shape = tuple(size if isinstance(size, int) else None for size in value.shape or ())
        return cls(str(value.name), value.dtype.numpy(), shape)

    def describe(self) -> str:
        sizes = (("?" if axis else "N") if size is None else str(size) for axis, size in enumerate(self.shape))
        return f"{self.dtype}[{', '.join(sizes)}]"

    def to_dict(self) -> dict[str, Any]:
        shape = [-1 if size is None else size for size in self.shape]
        return {"name": self.name, "dtype": self.dtype.name, "shape": shape}

    def sized(self, row: Sequence[int]) -> "TensorInfo":
        """With that shape after its batch axis."""
        return self._replace(shape=(*self.shape[:1], *row))

    def batched(self, given: tuple[int, ...]) -> tuple[int, ...]:
        """The given shape, with a batch axis if it is one bare sample's."""
        shape = (1, *given) if len(given) == len(self.shape) - 1 else given
        sizes = zip(self.shape[1:], shape[1:], strict=False)
        if len(shape) != len(self.shape) or any(wanted not in (None, size) for wanted, size in sizes):
            raise BnnrtError(f"input {self.name!r} has the shape {list(given)}, and the model takes {self.describe()}")
        return shape

    def shaped(self, given: ArrayLike) -> Array:
        """The array in this tensor's rank."""
        if self._fits(given):
            return given
        try:
            array = np.asarray(given)
        except ValueError as error:
            raise BnnrtError(f"input {self.name!r} is not an array: {error}") from error
        if array.dtype.kind not in "buif":
            raise BnnrtError(f"input {self.name!r} holds {array.dtype}, not numbers")
        return array.reshape(self.batched(array.shape))

    def accept(self, given: ArrayLike) -> Array:
        """The array in this tensor's type and rank."""
        if self._fits(given) and given.flags.c_contiguous:
            return given
        array = self.shaped(given)
        with np.errstate(invalid="ignore", over="ignore"):
            cast = array.astype(self.dtype, order="C", copy=False)
        if cast.dtype != array.dtype and (
            (np.isinf(cast) != np.isinf(array)).any() if self.dtype.kind == "f" else (cast != array).any()
        ):
            raise BnnrtError(f"input {self.name!r} holds {array.dtype} values that the model's {self.dtype} cannot")
        return cast

    def _fits(self, given: object) -> TypeGuard[Array]:
        """Whether it is plainly an array of this type and shape, as in most calls."""
        return (
            type(given) is np.ndarray
            and given.dtype == self.dtype
            and given.dtype.kind in "buif"
            and given.ndim == len(self.shape)
            and given.shape[1:] == self.shape[1:]
        )


def accept(inputs: list[TensorInfo], feeds: Mapping[str, ArrayLike]) -> dict[str, Array]:
    named = by_name(inputs, feeds)
    return {info.name: info.accept(named[info.name]) for info in inputs}


def by_name(inputs: list[TensorInfo], feeds: Mapping[str, Any]) -> dict[str, Any]:
    """A lone array is the lone input, whatever it is called."""
    if not isinstance(feeds, Mapping):
        raise ArgumentError(f"feeds must be a dict of arrays by name, not {type(feeds).__name__}")
    if len(inputs) == len(feeds) == 1:
        (lone,) = feeds.values()
        return {inputs[0].name: lone}
    names = [info.name for info in inputs]
    if missing := [name for name in names if name not in feeds]:
        raise BnnrtError(f"input {missing[0]!r} is missing: the model takes {names}, and {list(feeds)} were given")
    return {name: feeds[name] for name in names}

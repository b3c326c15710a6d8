"""A run of elementwise nodes as one function for each channel, and the inputs that it can be given."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bnnrt.converters.graph.evaluate import evaluate
from bnnrt.converters.trace.tensors import Map, Tensor, tensors_between
from bnnrt.core.layers import Array

_GRID = 512
_BLOCK_ELEMENTS = 1 << 21  # of a tensor's values at a time, however many channels it has
ALL = slice(None)


class Function:
    """From `start` to `end`, by the source's own nodes. A pool or a pad on the way passes its input through."""

    def __init__(
        self, start: Tensor, end: Tensor, opset: int, zero_is_plus: bool = False, channels: slice = ALL
    ) -> None:
        self.start, self.end, self._opset, self._zero_is_plus = start, end, opset, zero_is_plus
        self.tensors, self.channels = tensors_between(start, end), channels

    def blocks(self, rows: int) -> Iterator["Function"]:
        """The function on as many channels at a time as suit that many rows."""
        width = max(1, _BLOCK_ELEMENTS // rows)
        for first in range(0, self.start.extent.channels, width):
            yield Function(self.start, self.end, self._opset, self._zero_is_plus, slice(first, first + width))

    def spread(self, column: Array) -> Array:
        """The same values for each channel."""
        return column[:, None].repeat(len(range(self.start.extent.channels)[self.channels]), axis=1)

    def operands(self, tensor: Map, values: dict[Tensor, Array]) -> list[Array | None]:
        return [
            values[x] if isinstance(x, Tensor) else x[self.channels] if x is not None and x.ndim else x
            for x in tensor.operands
        ]

    def __call__(self, x: Array) -> dict[Tensor, Array]:
        """Every tensor's values [rows, channels], given those of `start`."""
        values = {self.start: x}
        for tensor in self.tensors:
            if not isinstance(tensor, Map):
                values[tensor] = values[tensor.inputs[0]]
                continue
            inputs = self.operands(tensor, values)
            if tensor.node.op_type == "BatchNormalization":
                inputs[1:] = [np.broadcast_to(array, x.shape[1:]) for array in inputs[1:] if array is not None]
            y = evaluate(tensor.node, inputs, self._opset)[0]
            values[tensor] = np.where(y == 0, 1, y) if self._zero_is_plus and tensor.node.op_type == "Sign" else y
        return values


class Domain(NamedTuple):
    """The values that a function's input can take, numbered in rising order so that they can be bisected."""

    grid: Array  # numbers to look at first, including both ends
    value: Callable[[Array], Array]  # float32, in the units that a threshold is compared with


def sums(fan_in: int, step: int) -> Domain:
    """What a binary layer can reach: every `step`-th integer from −fan_in to fan_in."""
    last = 2 * fan_in // step
    grid = np.unique(np.linspace(0, last, min(last + 1, _GRID)).round().astype(np.int64))
    return Domain(grid, lambda numbers: (numbers * step - fan_in).astype(np.float32))


def levels(values: Array) -> Domain:
    return Domain(np.arange(len(values)), lambda numbers: values.astype(np.float32)[numbers])


def floats(limit: float) -> Domain:
    """Every float32 up to `limit` in size. The grid is densest where activations lie."""
    sizes = np.concatenate([np.geomspace(1e-44, limit, _GRID // 8), np.geomspace(2**-8, min(limit, 2**10), _GRID // 2)])
    numbers = np.append(sizes.clip(max=limit).astype(np.float32).view(np.int32), 0).astype(np.int64)

    def value(numbers: Array) -> Array:
        return np.copysign(np.abs(numbers).astype(np.int32).view(np.float32), numbers, dtype=np.float32)

    return Domain(np.unique([numbers, -numbers]), value)

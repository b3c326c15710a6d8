"""Writes standard nodes in a graph's own opset, as arithmetic on the tensors between them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import ArrayLike, DTypeLike

from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array

END = 2**31 - 1  # of any slice


class Writer:
    """Appends to the graph. Its names are short, since in a small model they would outweigh the weights."""

    def __init__(self, graph: ir.Graph) -> None:
        self.opset, self._graph = graph.opset_imports.setdefault("", 17), graph
        self._constants: dict[tuple[object, ...], Wire] = {}
        taken = set(ir.convenience.create_value_mapping(graph))
        self._names = (name for number in itertools.count() if (name := f"_{number}") not in taken)

    def constant(self, numbers: ArrayLike, dtype: DTypeLike | None = None) -> Wire:
        array = np.asarray(numbers, dtype, order="C")
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._constants:
            self._constants[key] = Wire(self, nodes.initializer(self._graph, next(self._names), array), array.dtype)
        return self._constants[key]

    def sizes(self, sizes: Sequence[Size]) -> Wire:
        if not any(isinstance(size, Wire) for size in sizes):
            return self.constant(np.array(sizes, np.int64))
        return joined([size if isinstance(size, Wire) else self.sizes([size]) for size in sizes], 0)

    def ones(self, *shape: Size) -> Wire:
        return self.constant(np.ones([1] * len(shape), np.float32)).op("Tile", repeats=shape)

    def node(self, op_type: str, given: Sequence[Wire], named: dict[str, Any]) -> ir.Value:
        """What is named becomes an attribute or an input, as this opset has it. The inputs must come in order."""
        if not onnx.defs.has(op_type, self.opset):
            raise BnnrtError(f"opset {self.opset} has no {op_type}: export the source with a later one")
        known = onnx.defs.get_schema(op_type, self.opset).attributes
        attributes = {name: own for name, own in named.items() if name in known}
        inputs = [*given, *(self.sizes(own) for name, own in named.items() if name not in known)]
        result = ir.Value(name=next(self._names))
        self._graph.append(ir.node(op_type, [own.value for own in inputs], attributes, outputs=[result], name=""))
        return result


@dataclass(frozen=True)
class Wire:
    """A tensor of the graph. Numbers and arrays that meet it become constants of its type."""

    writer: Writer
    value: ir.Value
    dtype: np.dtype[Any]

    def op(self, op_type: str, *others: Operand, **named: Any) -> Wire:
        return Wire(self.writer, self.writer.node(op_type, [self, *map(self._wire, others)], named), self.dtype)

    def test(self, comparison: str, other: Operand) -> Wire:
        return Wire(self.writer, self.op(comparison, other).value, np.dtype(bool))

    def cast(self, dtype: DTypeLike) -> Wire:
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self
        return Wire(self.writer, self.op("Cast", to=int(ir.DataType.from_numpy(dtype))).value, dtype)

    def __add__(self, other: Operand) -> Wire:
        return self._unless(0, "Add", other)

    def __sub__(self, other: Operand) -> Wire:
        return self._unless(0, "Sub", other)

    def __mul__(self, other: Operand) -> Wire:
        return self._unless(1, "Mul", other)

    def __truediv__(self, other: Operand) -> Wire:
        return self._unless(1, "Div", other)

    def __mod__(self, other: int) -> Wire:
        """Of integers from zero up."""
        return self - self / other * other

    def limited(self, op_type: str, limit: float | Array) -> Wire:
        """By Max or Min, which broadcast from opset 8."""
        return self.op(op_type, limit if self.writer.opset >= 8 else self.test("Less", self).cast(self.dtype) + limit)

    def fenced(self) -> Wire:
        """The same floats, past a node that an optimiser folds nothing across."""
        return self.op("Max", self)

    def reshaped(self, *shape: Size) -> Wire:
        """ONNX Runtime makes −1 of a lone computed size, and that fails on an empty batch. So the batch joins one."""
        computed = any(isinstance(size, Wire) for size in shape)
        return self.op("Reshape", shape=(self.length(0), *shape[1:]) if computed else shape)

    def transposed(self, *order: int) -> Wire:
        return self.op("Transpose", perm=order)

    def sliced(self, axis: int, start: int, end: int = END) -> Wire:
        return self if (start, end) == (0, END) else self.op("Slice", starts=[start], ends=[end], axes=[axis])

    def picked(self, axis: int, places: ArrayLike | Wire) -> Wire:
        return self.op("Gather", places if isinstance(places, Wire) else self.writer.constant(places, "i4"), axis=axis)

    def padded(self, before: Sequence[int], after: Sequence[int], fill: float = 0, mode: str = "constant") -> Wire:
        """Along the axes after the batch."""
        if not any(pads := [0, *before, 0, *after]):
            return self
        if self.writer.opset < 11:
            return self.op("Pad", pads=pads, value=float(fill), mode=mode)
        return self.op("Pad", self.writer.sizes(pads), fill, mode=mode)

    def length(self, axis: int) -> Wire:
        return Wire(self.writer, self.op("Shape").value, np.dtype(np.int64)).picked(0, [axis])

    def extent(self, known: Sequence[int]) -> list[Size]:
        """An image's height and width, from its shape where they are ANY."""
        return [size or self.length(axis) for axis, size in enumerate(known, 2)]

    def _unless(self, neutral: int, op_type: str, other: Operand) -> Wire:
        return self if not isinstance(other, Wire) and np.all(other == neutral) else self.op(op_type, other)

    def _wire(self, operand: Operand) -> Wire:
        return operand if isinstance(operand, Wire) else self.writer.constant(operand, self.dtype)


Operand = Wire | Array | float
Size = Wire | int  # the first holds one int64


def joined(parts: Sequence[Wire], axis: int) -> Wire:
    return parts[0].op("Concat", *parts[1:], axis=axis) if parts[1:] else parts[0]


def times(a: Size, b: Size) -> Size:
    return a * b if isinstance(a, Wire) else b * a


def by_channel(row: Array) -> Array:
    """A number for each channel of an image, or one for all."""
    return row[0] if (row == row[0]).all() else row[:, None, None]

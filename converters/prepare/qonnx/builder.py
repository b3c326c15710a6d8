"""What every lowering of a QONNX node uses: its operands, and comparisons and rounding in any opset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import Builder, attribute, constant
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array

_ROUND_OPSET = 11
_AT_LEAST_OPSET = 12

# These round |y| + offset, and give the result y's sign. The last is Brevitas's name for DOWN.
_SYMMETRIC = {
    "UP": ("Ceil", 0.0),
    "DOWN": ("Floor", 0.0),
    "HALF_UP": ("Floor", 0.5),
    "HALF_DOWN": ("Ceil", -0.5),
    "ROUND_TO_ZERO": ("Floor", 0.0),
}


class Lowering(Builder):
    """Computes in the type of the node's first input, `x`, or in float32 if that holds integers."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__(node)
        self.node, self.opset = node, self._graph.opset_imports[""]
        x = node.inputs[0]
        if x is None or x.dtype is None:
            raise self.refusal("has an input whose type cannot be told")
        self.dtype = x.dtype if x.dtype.is_floating_point() else ir.DataType.FLOAT
        self.x, self._shape = self.operand(0), x.shape

    def refusal(self, why: str) -> BnnrtError:
        return BnnrtError(f"{self.node.op_type} {self.node.name or self.node.outputs[0].name!r} {why}")

    @property
    def shape(self) -> ir.Shape:
        if self._shape is None:
            raise self.refusal("has an input whose shape cannot be told")
        return self._shape

    def operand(self, index: int) -> ir.Value:
        value = self.node.inputs[index]
        assert value is not None
        return value if value.dtype == self.dtype else self.op("Cast", value, to=int(self.dtype))

    def parameter(self, index: int, what: str) -> Array:
        array = constant(self.node.inputs[index])
        if array is None:
            raise self.refusal(f"computes its {what} at run time, which is not supported")
        return array.astype(np.float64)

    def required(self, name: str) -> Any:
        if name not in self.node.attributes:
            raise self.refusal(f"lacks its attribute {name!r}")
        return attribute(self.node, name)

    def number(self, value: float | Array) -> Array:
        return np.asarray(value, self.dtype.numpy())

    def affine(self, x: ir.Value, scale: float, bias: float) -> ir.Value:
        return self.op("Add", self.op("Mul", x, self.number(scale)), self.number(bias))

    def clip(self, x: ir.Value, low: float | Array, high: float | Array) -> ir.Value:
        return self.op("Min", self.op("Max", x, self.number(low)), self.number(high))

    def test(self, comparison: str, x: ir.Value, limit: float | Array) -> ir.Value:
        return self.op("Cast", self.op(comparison, x, self.number(limit)), to=int(self.dtype))

    def count_reached(self, x: ir.Value, limits: Sequence[float | Array]) -> ir.Value:
        """How many of the limits `x >= limit` holds for. NaN reaches none."""
        direct = self.opset >= _AT_LEAST_OPSET
        tests = [self.test("GreaterOrEqual" if direct else "Less", x, limit) for limit in limits]
        count = tests[0] if len(tests) == 1 else self.op("Sum", *tests)
        if direct:
            return count
        return self.op("Mul", self.op("Sub", self.number(len(tests)), count), self.test("Greater", x, -np.inf))

    def sign(self, x: ir.Value) -> ir.Value:
        """+1 from zero up, else −1."""
        return self.affine(self.count_reached(x, [0]), 2, -1)

    def round(self, y: ir.Value, mode: str = "ROUND") -> ir.Value:
        mode = mode.upper()
        if mode in ("FLOOR", "CEIL"):
            return self.op(mode.title(), y)
        if mode in _SYMMETRIC:
            op, offset = _SYMMETRIC[mode]
            return self.op("Mul", self.op(op, self.op("Add", self.op("Abs", y), self.number(offset))), self.sign(y))
        if mode not in ("ROUND", "HALF_EVEN"):
            raise self.refusal(f"has the unknown rounding mode {mode!r}")
        if self.opset >= _ROUND_OPSET:
            return self.op("Round", y)
        # Up if past the half, or if at it and odd. Only on |y| is the fraction exact.
        size = self.op("Abs", y)
        whole = self.op("Floor", size)
        part, pairs = self.op("Sub", size, whole), self.op("Floor", self.op("Div", whole, self.number(2)))
        odd = self.op("Sub", whole, self.op("Mul", pairs, self.number(2)))
        up = self.op("Max", self.test("Greater", part, 0.5), self.op("Sub", odd, self.test("Less", part, 0.5)))
        return self.op("Mul", self.op("Add", whole, up), self.sign(y))

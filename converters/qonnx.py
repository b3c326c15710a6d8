"""Lowers QONNX's quantisers to standard ops of the model's opset, from 8 on.

BipolarQuant(x, s)          = s * (x >= 0 ? 1 : -1)
Quant(x, s, zero, bits)     = s * (round(clip(x / s + zero)) - zero), or as BipolarQuant for one signed bit
MultiThreshold(x, t)        = out_scale * count(x >= t[channel]) + out_bias
"""

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graphs import Builder, attribute, constant
from bnnrt.errors import BnnrtError
from bnnrt.layers import Array

DOMAINS = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas")
_ROUND_OPSET = 11


def is_quantiser(node: ir.Node) -> bool:
    return node.domain in DOMAINS and node.op_type in ("BipolarQuant", "Quant", "IntQuant", "MultiThreshold")


def lower(node: ir.Node) -> list[ir.Node]:
    """The input's type and rank must be known, and the quantiser's parameters folded."""
    x = node.inputs[0]
    if x is None or x.dtype is None or x.shape is None:
        raise BnnrtError(f"cannot tell the type and shape of the input of {node.op_type} {node.name!r}")
    build = _Arithmetic(node, x.dtype)
    if node.op_type == "BipolarQuant":
        result = build.op("Mul", build.bipolar(x), node.inputs[1])
    elif node.op_type == "MultiThreshold":
        result = _multi_threshold(build, node, x)
    else:
        result = _quant(build, node, x)
    return build.finish(result)


class _Arithmetic(Builder):
    def __init__(self, anchor: ir.Node, dtype: ir.DataType) -> None:
        super().__init__(anchor)
        self._dtype = dtype

    def number(self, value: float | Array) -> Array:
        return np.asarray(value, self._dtype.numpy())

    def test(self, comparison: str, x: ir.Value, limit: float | Array) -> ir.Value:
        return self.op("Cast", self.op(comparison, x, self.number(limit)), to=int(self._dtype))

    def bipolar(self, x: ir.Value) -> ir.Value:
        return self.op("Sub", self.number(1), self.op("Mul", self.test("Less", x, 0), self.number(2)))


def _parameter(node: ir.Node, index: int, what: str) -> Array:
    array = constant(node.inputs[index])
    if array is None:
        raise BnnrtError(f"{node.op_type} {node.name!r} computes its {what} at run time, which is not supported")
    return array


def _multi_threshold(build: _Arithmetic, node: ir.Node, x: ir.Value) -> ir.Value:
    assert x.shape is not None
    thresholds = _parameter(node, 1, "thresholds")
    trailing = 0 if attribute(node, "data_layout", "NCHW").endswith("C") else len(x.shape) - 2
    below = [build.test("Less", x, column.reshape(-1, *[1] * trailing)) for column in thresholds.T]
    count = build.op("Sub", build.number(len(below)), below[0] if len(below) == 1 else build.op("Sum", *below))
    scaled = build.op("Mul", count, build.number(attribute(node, "out_scale", 1.0)))
    return build.op("Add", scaled, build.number(attribute(node, "out_bias", 0.0)))


def _quant(build: _Arithmetic, node: ir.Node, x: ir.Value) -> ir.Value:
    scale, zero = node.inputs[1:3]
    bits = _parameter(node, 3, "bit width").astype(np.float64)
    signed, narrow = attribute(node, "signed", 1), attribute(node, "narrow", 1)
    y = build.op("Add", build.op("Div", x, scale), zero)
    if signed and (bits == 1).all():
        y = build.bipolar(y)
    else:
        low, high = (narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1) if signed else (0 * bits, 2**bits - 1 - narrow)
        y = _round(build, node, build.op("Min", build.op("Max", y, build.number(low)), build.number(high)))
    return build.op("Mul", build.op("Sub", y, zero), scale)


def _round(build: _Arithmetic, node: ir.Node, y: ir.Value) -> ir.Value:
    mode = attribute(node, "rounding_mode", "ROUND").upper()
    if mode in ("FLOOR", "CEIL"):
        return build.op(mode.title(), y)
    if mode in ("ROUND", "HALF_EVEN") and node.graph and node.graph.opset_imports[""] >= _ROUND_OPSET:
        return build.op("Round", y)
    size = build.op("Abs", y)
    whole = build.op("Floor", size)
    part = build.op("Sub", size, whole)
    if mode in ("ROUND", "HALF_EVEN"):  # up if past the half, or if at it and odd
        odd = build.op(
            "Sub", whole, build.op("Mul", build.op("Floor", build.op("Div", whole, build.number(2))), build.number(2))
        )
        up = build.op("Max", build.test("Greater", part, 0.5), build.op("Sub", odd, build.test("Less", part, 0.5)))
    elif mode == "HALF_UP":
        up = build.op("Sub", build.number(1), build.test("Less", part, 0.5))
    elif mode in ("UP", "HALF_DOWN", "DOWN", "ROUND_TO_ZERO"):
        up = build.test("Greater", part, {"UP": 0, "HALF_DOWN": 0.5}.get(mode, 1))
    else:
        raise BnnrtError(f"Quant {node.name!r} has the unknown rounding mode {mode!r}")
    return build.op("Mul", build.op("Add", whole, up), build.bipolar(y))

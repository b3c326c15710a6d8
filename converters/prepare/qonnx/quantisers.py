"""QONNX's elementwise ops. With s the scale and z the zero point:

BipolarQuant     s · (x >= 0 ? 1 : −1)
Quant, IntQuant  s · (round(clip(x / s + z)) − z), where one signed bit takes the sign instead
Trunc, 5 inputs  s · (round(nearest(x / s + z) / d) − z), with d = 2 ^ (bits in − bits out)
Trunc, 6 inputs  s' · (round(clip(nearest(x / s + z) / d)) − z / d), with d the power of two nearest to s' / s
FloatQuant       s · clip(u · round(x / s / u)), with u the last place of the small float at x / s
MultiThreshold   out_scale · count(x >= t[channel]) + out_bias
"""

import math

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import attribute
from bnnrt.converters.prepare.qonnx.builder import Lowering
from bnnrt.core.layers import Array


def bipolar(build: Lowering) -> ir.Value:
    return build.op("Mul", build.sign(build.x), build.operand(1))


def integer(build: Lowering) -> ir.Value:
    scale, zero, bits = build.operand(1), build.operand(2), _bits(build, 3)
    y = build.op("Add", build.op("Div", build.x, scale), zero)
    if attribute(build.node, "signed", 1) and (bits == 1).all():
        y = build.sign(y)
    else:
        y = build.round(_clip_to_bits(build, y, bits), attribute(build.node, "rounding_mode", "ROUND"))
    y = build.op("Mul", build.op("Sub", y, zero), scale)
    # Weights that NumPy left in float64 come out as float32, unless the file says otherwise.
    narrowed = build.dtype == ir.DataType.DOUBLE != build.node.outputs[0].dtype
    return build.op("Cast", y, to=int(ir.DataType.FLOAT)) if narrowed else y


def truncation(build: Lowering) -> ir.Value:
    """The inputs tell the versions apart, since files have either under any version of the domain."""
    scale, zero, mode = build.operand(1), build.operand(2), attribute(build.node, "rounding_mode", "FLOOR")
    whole = build.round(build.op("Add", build.op("Div", build.x, scale), zero))
    if len(build.node.inputs) == 5:
        y = build.op("Div", whole, build.number(2 ** (_bits(build, 3) - _bits(build, 4))))
    else:
        ratio = build.parameter(4, "output scale") / build.parameter(1, "scale")
        divisor = build.number(2 ** np.round(np.log2(ratio)))
        y = _clip_to_bits(build, build.op("Div", whole, divisor), _bits(build, 5))
        scale, zero = build.operand(4), build.op("Div", zero, divisor)
    return build.op("Mul", build.op("Sub", build.round(y, mode), zero), scale)


def minifloat(build: Lowering) -> ir.Value:
    if not attribute(build.node, "saturation", 1):
        raise build.refusal("does not saturate, which is not supported")
    exponent, mantissa, bias, limit = (build.parameter(index, "format") for index in range(2, 6))
    largest = np.minimum(limit, (2 - 2**-mantissa) * 2 ** (2**exponent - 1 - bias))
    scale = build.operand(1)
    y = build.op("Div", build.x, scale)
    size = build.clip(build.op("Abs", y), 2 ** (1 - bias), largest)
    # A logarithm may round across a whole number. So take the nearest power of two, and halve it if it is too large.
    nearest = build.op("Floor", build.affine(build.op("Log", size), 1 / math.log(2), 0.5))
    power = build.op("Pow", build.number(2), nearest)
    power = build.op("Mul", power, build.affine(build.test("Less", build.op("Sub", size, power), 0), -0.5, 1))
    unit = build.op("Mul", power, build.number(2**-mantissa))
    units = build.round(build.op("Div", y, unit), attribute(build.node, "rounding_mode", "ROUND"))
    return build.op("Mul", build.clip(build.op("Mul", units, unit), -largest, largest), scale)


def multi_threshold(build: Lowering) -> ir.Value:
    exact = build.parameter(1, "thresholds")
    if exact.ndim != 2 or not exact.size:
        raise build.refusal(f"has thresholds of shape {exact.shape}, not a row for each channel")
    with np.errstate(over="ignore"):  # rounded up, a threshold is reached by the same values as before
        rounded = build.number(exact)
        thresholds = np.where(rounded < exact, np.nextafter(rounded, build.number(np.inf)), rounded)
    shape = [-1, *[1] * (len(build.shape) - 1 - _channel_axis(build, len(exact)))] if len(exact) > 1 else []
    count = build.count_reached(build.x, [column.reshape(shape) for column in thresholds.T])
    return build.affine(count, attribute(build.node, "out_scale", 1.0), attribute(build.node, "out_bias", 0.0))


def _channel_axis(build: Lowering, channels: int) -> int:
    """Three axes with no layout named are NWC, as the package's releases take them, unless only NCW fits."""
    layout, last = attribute(build.node, "data_layout", ""), len(build.shape) - 1
    if layout:
        axes = [last if layout.endswith("C") else layout.index("C") if "C" in layout else 1]
    else:
        axes = [2, 1] if last == 2 else [min(1, last)]
    for axis in axes:
        if 0 <= axis <= last and (build.shape[axis] == channels or not isinstance(build.shape[axis], int)):
            return axis
    raise build.refusal(f"has thresholds for {channels} channels, which axis {axes[0]} of its input does not have")


def _bits(build: Lowering, index: int) -> Array:
    bits = build.parameter(index, "bit width")
    if not (bits >= 1).all():
        raise build.refusal(f"has a bit width of {bits.min():g}")
    return bits


def _clip_to_bits(build: Lowering, y: ir.Value, bits: Array) -> ir.Value:
    """The defaults are the specification's. The package runs no Quant that omits these attributes."""
    narrow = bool(attribute(build.node, "narrow", 0))
    if attribute(build.node, "signed", 1):
        return build.clip(y, narrow - 2 ** (bits - 1), 2 ** (bits - 1) - 1)
    return build.clip(y, 0, 2**bits - 1 - narrow)

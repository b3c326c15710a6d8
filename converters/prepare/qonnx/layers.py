"""QONNX's products and windows. The Transposes that these put around a standard op are only views to the trace.

XnorPopcountMatMul  ((2x − 1) @ (2w − 1) + K) / 2, which counts the K places where bits agree
Im2Col              each window of an NHWC image as one pixel, ordered by row, column and channel
QuantAvgPool2d      a window's sum, less as many low bits as bring its largest value down to `obits`
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import attribute, constant, dims, input_at
from bnnrt.converters.prepare.qonnx.builder import Lowering

_WINDOWS = "windows"  # a key of `Value.meta`
_PAD_INPUT_OPSET = 11


class Windows(NamedTuple):
    """What an Im2Col's result was cut from. FINN writes a convolution as a product with that result."""

    image: ir.Value  # padded, and with its channels first
    kernel: list[int]
    strides: list[int]
    dilations: list[int]


def channels_last(build: Lowering) -> ir.Value:
    """A Conv's filters have their channels last too."""
    node, rank = build.node, len(build.shape)
    op_type, rest = node.op_type.removesuffix("NHWC"), list(node.inputs[1:])
    if op_type == "Conv":
        rest[0] = _to_first(build, build.operand(1), rank)
    y = build.op(op_type, _to_first(build, build.x, rank), *rest, **node.attributes)
    return _to_last(build, _named(build, y), rank)


def shifted_pool(build: Lowering) -> ir.Value:
    kernel, stride, bits_in, bits_out = map(build.required, ("kernel", "stride", "ibits", "obits"))
    last = attribute(build.node, "data_layout") == "NHWC"
    x = _to_first(build, build.x) if last else build.x
    mean = build.op("AveragePool", x, kernel_shape=[kernel] * 2, strides=[stride] * 2)
    sums = build.round(build.op("Mul", mean, build.number(kernel**2)))
    shift = max(((2**bits_in - 1) * kernel**2).bit_length() - bits_out, 0)
    y = build.op("Floor", build.op("Mul", sums, build.number(2.0**-shift)))
    return _to_last(build, y) if last else y


def xnor_popcount(build: Lowering) -> ir.Value:
    """The op is defined only on bits. Reading them by a comparison shows that, even where they are a model's input."""
    weights = build.operand(1)
    shape = dims(build.node.inputs[1])
    if shape is None or len(shape) != 2:
        raise build.refusal("has a second operand that is not a matrix of known size")
    sums = product(build, build.affine(weights, 2, -1), lambda x: build.affine(build.test("Greater", x, 0.5), 2, -1))
    return build.affine(sums, 0.5, shape[0] / 2)


def product(build: Lowering, weights: ir.Value, prepare: Callable[[ir.Value], ir.Value] = lambda x: x) -> ir.Value:
    """`prepare(x) @ weights` for an elementwise `prepare`, as a Conv if x holds an image's windows."""
    windows = windows_of(build.node)
    if windows is None:
        return _named(build, build.op("MatMul", prepare(build.x), weights))
    outputs = (dims(build.node.inputs[1]) or ())[1]
    filters = build.op("Reshape", weights, np.array([*windows.kernel, -1, outputs], np.int64))
    filters = build.op("Transpose", filters, perm=[3, 2, 0, 1])
    y = build.op("Conv", prepare(windows.image), filters, strides=windows.strides, dilations=windows.dilations)
    return _to_last(build, _named(build, y))


def windows_of(node: ir.Node) -> Windows | None:
    """For a product of an Im2Col's result and a constant matrix."""
    x, matrix = input_at(node, 0), constant(input_at(node, 1))
    return x.meta.get(_WINDOWS) if x is not None and matrix is not None and matrix.ndim == 2 else None


def patches(build: Lowering) -> ir.Value:
    """Gathers the windows' pixels. Where only products read them, `product` leaves these nodes unused."""
    node = build.node
    kernel, strides = list(build.required("kernel_size")), list(build.required("stride"))
    dilations, pads = list(attribute(node, "dilations", [1, 1])), attribute(node, "pad_amount", [0] * 4)
    sizes = [size for size in build.shape[1:] if isinstance(size, int)]
    if (len(sizes), len(kernel), len(strides), len(dilations), len(pads)) != (3, 2, 2, 2, 4):
        raise build.refusal("is not a two-dimensional window on an NHWC image of known size, such as --shape gives")
    image = _to_first(build, build.x)
    if any(pads):
        sides, fill = [0, 0, *pads[:2], 0, 0, *pads[2:]], float(attribute(node, "pad_value", 0))
        if build.opset < _PAD_INPUT_OPSET:
            image = build.op("Pad", image, pads=sides, value=fill)
        else:
            image = build.op("Pad", image, np.array(sides, np.int64), build.number(fill))

    y = image
    counts: list[int] = []
    for axis in (1, 0):  # each becomes two: the window, and the tap within it
        taps = np.arange(kernel[axis], dtype=np.int64) * dilations[axis]
        starts = np.arange(0, sizes[axis] + pads[axis] + pads[axis + 2] - taps[-1], strides[axis], dtype=np.int64)
        y = build.op("Gather", y, starts[:, None] + taps, axis=2 + axis)
        counts.insert(0, len(starts))
    y = build.op("Transpose", y, perm=[0, 2, 4, 3, 5, 1])
    y = build.op("Reshape", y, np.array([0, *counts, math.prod(kernel) * sizes[2]], np.int64))
    y.meta[_WINDOWS] = Windows(image, kernel, strides, dilations)
    return y


def _to_first(build: Lowering, x: ir.Value, rank: int = 4) -> ir.Value:
    return build.op("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]) if rank > 2 else x


def _to_last(build: Lowering, x: ir.Value, rank: int = 4) -> ir.Value:
    return build.op("Transpose", x, perm=[0, *range(2, rank), 1]) if rank > 2 else x


def _named(build: Lowering, result: ir.Value) -> ir.Value:
    """The report and --keep-float know a layer by the name that it has in the file."""
    if node := result.producer():
        node.name = build.node.name or build.node.outputs[0].name
    return result

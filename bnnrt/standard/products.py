"""The cores that multiply. Whole sums are exact in float32, in whatever order a host takes them."""

import math

import numpy as np

from bnnrt.core.layers import Array, Layer, Slide, Window
from bnnrt.core.packing import filters
from bnnrt.standard.windows import geometry, settled
from bnnrt.standard.wires import Wire, Writer, by_channel


def weighted(layer: Layer, image: Wire) -> Wire:
    given = filters(layer).transpose(0, 3, 1, 2)
    given = given.reshape(len(given), -1) if _is_dense(layer) else given
    weights = image.writer.constant(given) if given.dtype == np.float32 else _unpacked(image.writer, given, layer)
    if not layer.op.is_binary:
        image = image if layer.zero_points is None else image - by_channel(layer.zero_points)
        return _sums(layer, image, weights).fenced()
    totals = given.reshape(len(given), -1).sum(1)
    if layer.zero_points is None:  # Σ a·w = Σ (a − pad value)·w + pad value·Σ w, and the first pads with zeros
        return _whole(_sums(layer, image - layer.pad_value, weights, layer.groups), layer.pad_value * totals)

    # (M − z′·P) + T, as in docs/ops.md
    zeros, raised = layer.zero_points[1:], image - layer.inputs[0].encoding.low
    v = _whole(_sums(layer, raised, weights, layer.groups))
    if zeros.any():
        inputs = _whole(_sums(layer, raised, image.writer.ones(layer.groups, *given.shape[1:]), layer.groups))
        if layer.groups > 1:
            inputs = inputs.picked(1, np.arange(len(given)) * layer.groups // len(given))
        v -= inputs * by_channel(zeros)
    return v + _offsets(layer, image, weights, totals)


def paired(layer: Layer, left: Wire, right: Wire) -> Wire:
    """Attention's products. Tokens are [N, channels, 1, tokens], so a head is a view of them."""
    heads = 0, layer.groups, layer.inputs[1].channels // layer.groups, 0
    if layer.scores:
        return _whole(left.reshaped(*heads).transposed(0, 1, 3, 2).op("MatMul", right.reshaped(*heads)))
    return _whole(right.reshaped(*heads).op("MatMul", left.transposed(0, 1, 3, 2))).reshaped(0, layer.channels, 1, 0)


def _is_dense(layer: Layer) -> bool:
    return layer.groups == 1 and layer.window == Window(*map(Slide, layer.inputs[0].extent))


def _sums(layer: Layer, image: Wire, weights: Wire, groups: int = 1) -> Wire:
    if _is_dense(layer):
        return image.op("Flatten").op("Gemm", weights, np.zeros(1), transB=1).reshaped(0, 0, 1, 1)
    image, window = settled(image, layer.window, layer.inputs[0].extent)
    return image.op("Conv", weights, **geometry(window), **({"group": groups} if groups > 1 else {}))


def _whole(sums: Wire, more: Array | None = None) -> Wire:
    """Rounding keeps a later scale out of the weights, and mends the sums of a host that convolves by an FFT."""
    return (sums + (0.5 if more is None else by_channel(more + 0.5))).op("Floor")


def _offsets(layer: Layer, image: Wire, weights: Wire, totals: Array) -> Wire | Array:
    """T. With padding it differs between pixels, and a host folds it to a constant where their number is fixed."""
    assert layer.zero_points is not None
    port, points = layer.inputs[0], layer.zero_points.astype(np.float64)
    low, everywhere = port.encoding.low - points[0], totals - points[1:] * layer.fan_in
    if not layer.window.padded:
        return by_channel(low * everywhere)
    ones, taps = image.writer.ones(1, 1, *image.extent(port.extent)), (layer.window.y.size, layer.window.x.size)
    sums, counts = (
        _whole(_sums(layer, ones, own)).cast(np.float64)
        for own in (weights.op("ReduceSum", axes=[1]), image.writer.ones(1, 1, *taps) * (port.channels // layer.groups))
    )
    inside = sums - counts * by_channel(points[1:])
    offsets = inside * low
    if layer.pad_value:
        offsets -= (inside - by_channel(everywhere)) * layer.pad_value
    return offsets.cast(np.float32)


def _unpacked(writer: Writer, weights: Array, layer: Layer) -> Wire:
    """A byte holds as many weights as fit, and a table gives them back. A host does that once, as it loads."""
    coding, base = layer.coding, len(layer.coding.levels)
    places = base ** np.arange(8 // math.log2(base), dtype=np.uint8)
    ranks = np.pad(((weights - coding.low) // coding.gain).view(np.uint8).ravel(), (0, -weights.size % len(places)))
    table = np.array(coding.levels, np.int8)[np.arange(base ** len(places))[:, None] // places % base]
    codes = writer.constant(ranks.reshape(-1, len(places)) @ places).cast(np.int32)
    numbers = writer.constant(table).cast(np.float32).picked(0, codes)
    if len(ranks) > weights.size:
        numbers = numbers.reshaped(-1).sliced(0, 0, weights.size)
    return numbers.reshaped(*weights.shape)

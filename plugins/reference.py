"""What every layer computes, in plain NumPy. The CPU and GPU kernels are tested against this, bit for bit."""

from collections.abc import Iterator, Sequence
from typing import Any, assert_never

import numpy as np

from bnnrt.core.layers import Array, Layer, Op, Reduce, Shortcut, Step, Window
from bnnrt.core.packing import decode, encode, filters, pack


def run(layer: Layer, operands: Sequence[Array]) -> list[Array]:
    """The layer's results, in the order of `layer.results`."""
    images = [decode(tensor, port) for tensor, port in zip(operands, layer.operands, strict=True)]
    v = _core(layer, np.concatenate(images[: len(layer.inputs)], axis=-1))
    bits = []
    for step, rows in layer.epilogue():
        rows = rows if step is Step.SIGN else rows.astype(v.dtype)
        match step:
            case Step.SCALE:
                v = v * rows[0]
            case Step.SHIFT:
                v = v + rows[0]
            case Step.ROUND:
                v = v.astype(np.float16)
            case Step.AFFINE:
                v = (v.astype(np.float64) * rows[0] + rows[1]).astype(v.dtype)
            case Step.FLOOR:
                v = np.where(v < rows[0], rows[0], v)
            case Step.CEILING:
                v = np.where(v > rows[0], rows[0], v)
            case Step.PRELU:
                v = np.where(v < 0, v * rows[0], v)
            case Step.SHORTCUT:
                assert layer.shortcut
                v = v + _shortcut(layer.shortcut, images[-1], layer.channels).astype(v.dtype)
            case Step.SIGN:
                *thresholds, below, invert = rows
                planes = [np.any(list(_taps((v >= t) ^ (below != 0), layer.pool, False)), axis=0) for t in thresholds]
                bits = [np.concatenate([pack(plane ^ (invert != 0)) for plane in planes], axis=-1)]
            case _:
                assert_never(step)
    values = [encode(v, layer.values).reshape(len(v), *layer.result_shapes[0])] if layer.values else []
    return values + bits


def _core(layer: Layer, image: Array) -> Array:
    if layer.op.is_softmax:
        shifted = image.astype(np.float64) - image.max(-1, keepdims=True)
        logarithm = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        return (np.exp(logarithm) if layer.op is Op.ROW_SOFTMAX else logarithm).astype(np.float32)
    if layer.weights is None:
        return _pool(image, layer.window, layer.reduce)
    weights = filters(layer).astype(np.float64).reshape(layer.groups, layer.channels // layer.groups, -1)
    image = image.astype(np.float64) - (0 if layer.zero_points is None else layer.zero_points)
    fill = layer.pad_value if layer.fills is None else layer.fills
    patches = np.stack(list(_taps(image, layer.window, fill)), axis=-2)
    sums = [
        group.reshape(-1, layer.fan_in) @ weights[index].T
        for index, group in enumerate(np.split(patches, layer.groups, axis=-1))
    ]
    return np.concatenate(sums, axis=-1).reshape(len(image), *layer.extent, layer.channels).astype(np.float32)


def _shortcut(shortcut: Shortcut, image: Array, channels: int) -> Array:
    pooled = _pool(image, shortcut.window, shortcut.reduce)[..., np.arange(shortcut.span) % shortcut.port.channels]
    return np.pad(pooled, [(0, 0)] * 3 + [(shortcut.first, channels - shortcut.first - shortcut.span)])


def _pool(image: Array, window: Window, reduce: Reduce) -> Array:
    if reduce is Reduce.MAX:
        return np.max(list(_taps(image, window, -np.inf)), axis=0)
    total: Any = sum(_taps(image, window, 0), np.float32(0))  # in float32, tap by tap, as the kernels add
    return total / sum(_taps(np.ones_like(image), window, reduce is Reduce.MEAN), np.float32(0))


def _taps(image: Array, window: Window, fill: float | Array) -> Iterator[Array]:
    """For each tap of the window, row by row, what it sees at every output pixel."""
    y, x = window
    height, width = window.outputs(*image.shape[1:3])
    sides = [(0, 0), (y.before, y.after), (x.before, x.after), (0, 0)]
    inside = np.pad(np.ones_like(image[:1, ..., :1], bool), sides)
    padded = np.where(inside, np.pad(image, sides), np.asarray(fill, image.dtype))
    for row, column in np.ndindex(y.size, x.size):
        yield padded[:, row * y.dilation :: y.stride, column * x.dilation :: x.stride][:, :height, :width]

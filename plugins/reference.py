"""What every layer computes, in plain NumPy. The CPU and GPU kernels are tested against this: bit for bit, but for
the transcendental steps, RowNorm and LineSoftmax."""

from collections.abc import Iterator, Sequence
from typing import Any, assert_never

import numpy as np

from bnnrt.core import sizes
from bnnrt.core.curves import curve
from bnnrt.core.layers import (
    BROADCAST,
    UNIT_WINDOW,
    Array,
    Encoding,
    Layer,
    Norm,
    Op,
    Reduce,
    Shortcut,
    Shuffle,
    Slide,
    Step,
    Window,
)
from bnnrt.core.packing import decode, encode, filters, pack


def run(layer: Layer, operands: Sequence[Array]) -> list[Array]:
    """The layer's results, in the order of `layer.results`."""
    if layer.varies:
        layer = sizes.sized(layer, list(map(sizes.extent_in, layer.operands, (x.shape[1:] for x in operands))))
    images = [decode(tensor, port) for tensor, port in zip(operands, layer.operands, strict=True)]
    inputs = images[: len(layer.inputs)]
    v = _product(layer, *inputs) if layer.op is Op.BINARY_MAT_MUL else _core(layer, np.concatenate(inputs, axis=-1))
    v = _shuffled(v, layer.shuffle, layer.channels) if layer.shuffle else v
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
                assert layer.bits
                bits = [_bits(v, rows, layer.bits.encoding, layer.pool)]
            case Step.GATE:
                v = v * images[len(layer.inputs)]
            case Step.HARD_SWISH | Step.SIGMOID | Step.TANH | Step.SWISH | Step.GELU | Step.GELU_TANH:
                v = curve(step, v)
            case _:
                assert_never(step)
    values = [encode(v, layer.values).reshape(len(v), *layer.result_shapes[0])] if layer.values else []
    return values + bits


def _bits(v: Array, rows: Array, encoding: Encoding, pool: Window) -> Array:
    def pooled(codes: Array, ones: int) -> Array:
        below, invert = ones * (rows[-2:] != 0)
        return np.max(list(_taps(codes ^ below, pool, 0)), axis=0) ^ invert

    tests = [(v >= threshold).astype(np.int64) for threshold in rows[:-2]]
    if not encoding.positional:
        return np.concatenate([pack(pooled(test, 1)) for test in tests], axis=-1)
    # Digit d of a count changes at every 2^d-th threshold.
    count = sum(sum(tests[2**digit - 1 :: 2**digit]) % 2 << digit for digit in encoding.exponents)
    count = pooled(np.asarray(count), len(tests))
    return np.concatenate([pack(count >> digit & 1) for digit in encoding.exponents], axis=-1)


def _product(layer: Layer, left: Array, right: Array) -> Array:
    def in_heads(tokens: Array) -> Array:
        return tokens.reshape(len(tokens), tokens.shape[2], layer.groups, -1)

    if layer.scores:
        return np.einsum("nthd,nshd->ntsh", in_heads(left), in_heads(right)) + np.float32(0)
    return np.einsum("ntsh,nshd->nthd", left, in_heads(right)).reshape(len(left), 1, -1, layer.channels) + np.float32(0)


def _shuffled(image: Array, shuffle: Shuffle, channels: int) -> Array:
    (rows, height, width, count), (y, x) = image.shape, shuffle
    phases = np.tile(image, shuffle.phases * channels // count).reshape(
        rows, height, width, y.factor, x.factor, channels
    )
    whole = phases.swapaxes(2, 3).reshape(rows, height * y.factor, width * x.factor, channels)
    return whole[:, y.before :, x.before :][:, : y.outputs(height), : x.outputs(width)]


def _normalised(image: Array, norm: Norm) -> Array:
    deviations = image - image.mean(-1, np.float64, keepdims=True) * norm.centres
    return (deviations / np.sqrt((deviations**2).mean(-1, keepdims=True) + norm.epsilon)).astype(np.float32)


def _core(layer: Layer, image: Array) -> Array:
    if layer.norm:
        return _normalised(image, layer.norm)
    if layer.op is Op.LINE_SOFTMAX:
        powers = np.exp(image.astype(np.float64) - image.max(2, keepdims=True))
        return (powers if layer.reduce is Reduce.MAX else powers / powers.sum(2, keepdims=True)).astype(np.float32)
    if layer.op.is_softmax:
        shifted = image.astype(np.float64) - image.max(-1, keepdims=True)
        logarithm = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
        return (np.exp(logarithm) if layer.op is Op.ROW_SOFTMAX else logarithm).astype(np.float32)
    if layer.weights is None:
        image = image[..., list(layer.picks)] if layer.picks else image
        if not layer.border:
            return _pool(image, layer.window, layer.reduce)
        sides = [(0, 0), *((slide.before, slide.after) for slide in layer.window), (0, 0)]
        return _pool(np.pad(image, sides, layer.border.name.lower()), UNIT_WINDOW, layer.reduce)  # type: ignore[call-overload]
    if layer.is_few_bit:
        return _few_bit_sums(layer, image)
    image = image.astype(np.float64) - (0 if layer.zero_points is None else layer.zero_points)
    fill = layer.pad_value if layer.fills is None else layer.fills
    return _sums(layer, image, filters(layer), fill).astype(np.float32)


def _sums(layer: Layer, image: Array, weights: Array, fill: float | Array = 0) -> Array:
    weights = weights.astype(np.float64).reshape(layer.groups, layer.filter_count // layer.groups, -1)
    patches = np.stack(list(_taps(image, layer.window, fill)), axis=-2)
    sums = [
        group.reshape(-1, layer.fan_in) @ weights[index].T
        for index, group in enumerate(np.split(patches, layer.groups, axis=-1))
    ]
    return np.concatenate(sums, axis=-1).reshape(*patches.shape[:3], layer.filter_count)


def _few_bit_sums(layer: Layer, image: Array) -> Array:
    """Σ (a − zero)(w − filter's zero), as two whole sums and a term that no input changes."""
    weights, low = filters(layer), layer.inputs[0].encoding.low
    ones, points = np.ones_like(weights), layer.zero_points
    zero, zeros = (0.0, np.zeros(len(weights), np.float32)) if points is None else (float(points[0]), points[1:])
    products, inputs = (_sums(layer, image - low, own).astype(np.float32) for own in (weights, ones))
    inside, outside = (
        _sums(layer, taps, weights, fill) - _sums(layer, taps, ones, fill) * zeros
        for taps, fill in ((np.ones_like(image[:1]), 0), (np.zeros_like(image[:1]), 1))
    )
    return products - zeros * inputs + ((low - zero) * inside + layer.pad_value * outside).astype(np.float32)


def _shortcut(shortcut: Shortcut, image: Array, channels: int) -> Array:
    window = Window(*(Slide() if slide == BROADCAST else slide for slide in shortcut.window))
    pooled = _pool(image, window, shortcut.reduce)[..., np.arange(shortcut.span) % shortcut.port.channels]
    sides = max(shortcut.first, 0), channels - shortcut.first - shortcut.span
    return np.pad(pooled, [(0, 0)] * 3 + [sides])[..., -channels:]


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

"""A layer's epilogue, with a node for each rounding."""

import math
from collections.abc import Sequence
from typing import assert_never

import numpy as np

from bnnrt.core.layers import ANY, UNIT_WINDOW, Array, Layer, Reduce, Shortcut, Step
from bnnrt.standard.cores import channels
from bnnrt.standard.windows import pooled
from bnnrt.standard.wires import Wire, by_channel


def epilogue(layer: Layer, v: Wire, images: Sequence[Wire]) -> list[Wire]:
    """The images of the layer's results, from its core and the images of its operands."""
    bits = []
    for step, rows in layer.epilogue():
        match step:
            case Step.SCALE:
                v *= by_channel(rows[0])
            case Step.SHIFT:
                v += by_channel(rows[0])
            case Step.FLOOR:
                v = v.limited("Max", by_channel(rows[0]))
            case Step.CEILING:
                v = v.limited("Min", by_channel(rows[0]))
            case Step.PRELU:
                v = v.op("PRelu", by_channel(rows[0]))
            case Step.SHORTCUT:
                assert layer.shortcut
                v += _shortcut(layer.shortcut, images[-1], layer.channels)
            case Step.SIGN:
                bits = [_levels(layer, v, rows)]
            case Step.GATE:
                v *= images[len(layer.inputs)]
            case Step.HARD_SWISH:
                v *= (v * (1 / 6) + 0.5).limited("Max", 0).limited("Min", 1)
            case Step.SIGMOID:
                v = v.op("Sigmoid")
            case Step.TANH:
                v = v.op("Tanh")
            case Step.SWISH:
                v *= v.op("Sigmoid")
            case Step.GELU:
                v *= (v * math.sqrt(0.5)).op("Erf") * 0.5 + 0.5
            case Step.GELU_TANH:
                v *= (v * (v * v * 0.044715 + 1) * math.sqrt(2 / math.pi)).op("Tanh") * 0.5 + 0.5
            case Step.AFFINE | Step.ROUND:
                raise AssertionError("no model stores that step")
            case _:
                assert_never(step)
    return [v] * bool(layer.values) + bits


def _shortcut(shortcut: Shortcut, image: Wire, count: int) -> Wire:
    port, first, span, window, reduce = shortcut
    picks = (np.arange(max(-first, 0), span) % port.channels).tolist()
    image = pooled(image, window, port.extent, reduce)
    if port.channels == 1 and len(picks) == count:
        return image
    return channels(image, picks, port.channels).padded([max(first, 0), 0, 0], [count - first - span, 0, 0])


def _levels(layer: Layer, v: Wire, rows: Array) -> Wire:
    """A level's rank is the number of thresholds that v reaches, and flipping its bits counts from the other end."""
    assert layer.bits
    encoding, (below, invert) = layer.bits.encoding, rows[-2:] != 0

    def flipped(rank: Wire, flips: Array, gain: int, low: int) -> Wire:
        return rank * by_channel(gain * (1 - 2 * flips)) + by_channel(low + gain * encoding.thresholds * flips)

    first, *rest = (_reaches(v, thresholds).cast(np.float32) for thresholds in rows[:-2])
    rank = first.op("Sum", *rest) if rest else first
    if layer.pool == UNIT_WINDOW:
        return flipped(rank, below ^ invert, encoding.gain, encoding.low)
    # From 1, since ONNX Runtime would take padding with zeros into a MaxPool that may not allow it.
    extent = (ANY, ANY) if layer.varies else layer.extent
    rank = pooled(flipped(rank, below, 1, 1), layer.pool, extent, Reduce.MAX, lowest=1) - 1
    return flipped(rank, invert, encoding.gain, encoding.low)


def _reaches(v: Wire, thresholds: Array) -> Wire:
    """v ≥ threshold, also on a host that misreads a NaN, which is never reached, or that flushes subnormal numbers to
    zero. The least of those stands for v > 0."""
    never, subnormal = np.isnan(thresholds), (thresholds > 0) & (thresholds < np.finfo(np.float32).tiny)
    above = v.test("Greater", by_channel(np.where(subnormal, np.nextafter(thresholds, 0), np.inf)))
    if subnormal.all():
        return above
    reached = _at_least(v, by_channel(np.where(never | subnormal, np.inf, thresholds)))
    reached = reached.op("Or", above) if subnormal.any() else reached
    return reached.op("And", by_channel(~never)) if never.any() else reached


def _at_least(v: Wire, limit: Array) -> Wire:
    """Before opset 12, that is where v is a number and not less."""
    if v.writer.opset >= 12:
        return v.test("GreaterOrEqual", limit)
    return v.test("Greater", 0).op("Or", v.test("Less", 1)).op("Xor", v.test("Less", limit))

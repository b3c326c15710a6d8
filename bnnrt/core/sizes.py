"""Layers whose height or width varies. They take those from their operands, as plugins/native/cpu/layer.cpp does."""

import enum
import math
from collections.abc import Sequence
from dataclasses import replace

from bnnrt.core.expressions import maximum
from bnnrt.core.layers import ANY, SAME, Layer, Port, Slide, Window

Extent = tuple[int, int]


class Axis(enum.IntEnum):
    """In a `values_shape`, in place of a size that varies."""

    HEIGHT = -1
    WIDTH = -2
    PIXELS = -3


def extent_in(port: Port, shape: Sequence[int]) -> Extent:
    """Of a sample of this shape. Where both sizes vary it must be the port's own; otherwise any shape serves."""
    if ANY not in port.extent:
        return port.extent
    if port.extent == (ANY, ANY):
        return shape[1 - port.channels_last], shape[2 - port.channels_last]
    length = math.prod(shape) // (port.depth * (port.height or 1) * (port.width or 1))
    return port.height or length, port.width or length


def sized(layer: Layer, extents: Sequence[Extent]) -> Layer:
    """The layer on operands of these heights and widths."""
    ports = [_with(port, extent) for port, extent in zip(layer.operands, extents, strict=True)]
    inputs, shortcut = tuple(ports[: len(layer.inputs)]), layer.shortcut
    layer = replace(
        layer,
        inputs=inputs,
        window=_over(layer.window, inputs[0].extent),
        gate=layer.gate and ports[len(inputs)],
        shortcut=shortcut and shortcut._replace(port=ports[-1], window=_over(shortcut.window, ports[-1].extent)),
    )
    (height, width), pool = layer.extent, _over(layer.pool, layer.extent)
    axes: dict[int, int] = {Axis.HEIGHT: height, Axis.WIDTH: width, Axis.PIXELS: height * width}
    return replace(
        layer,
        values=layer.values and _with(layer.values, layer.extent),
        values_shape=tuple(axes.get(size, size) for size in layer.values_shape),
        bits=layer.bits and _with(layer.bits, pool.outputs(height, width)),
        pool=pool,
    )


def _with(port: Port, extent: Extent) -> Port:
    return port._replace(height=port.height or extent[0], width=port.width or extent[1])


def _over(window: Window, extent: Extent) -> Window:
    return Window(*map(along, window, extent))


def along(slide: Slide, length: int) -> Slide:
    """With numbers for ANY and SAME."""
    if slide.size == ANY:
        return Slide(length)
    if not slide.is_same:
        return slide
    total = maximum(0, (slide.size - 1) * slide.dilation - (length - 1) % slide.stride)
    before = total // 2 if slide.after == SAME else total - total // 2
    return slide._replace(before=before, after=total - before)

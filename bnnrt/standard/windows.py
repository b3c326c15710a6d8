"""What moves or joins an image's pixels: padding, pools, borders and shuffles. An `extent` may be ANY."""

from typing import Any

import numpy as np

from bnnrt.core.layers import ANY, BROADCAST, Border, Reduce, Shuffle, Slide, Window
from bnnrt.core.sizes import Extent, along
from bnnrt.standard.wires import END, Size, Wire, joined, times


def settled(image: Wire, window: Window, extent: Extent, fill: float = 0) -> tuple[Wire, Window]:
    """With numbers for SAME padding. Where they depend on a size that varies, the image comes back padded."""
    slides = []
    for axis, (slide, length) in enumerate(zip(window, extent, strict=True), 2):
        if slide.is_same and length == ANY and slide.stride > 1:
            image, slide = _padded_same(image, axis, slide, fill), slide._replace(before=0, after=0)
        slides.append(along(slide, length or 1))
    return image, Window(*slides)


def geometry(window: Window) -> dict[str, Any]:
    """As the attributes of a Conv or a pool."""
    sizes, strides, dilations, before, after = zip(*window, strict=True)
    usual = {"strides": (1, 1), "dilations": (1, 1), "pads": (0, 0, 0, 0)}
    given = {"kernel_shape": sizes, "strides": strides, "dilations": dilations, "pads": before + after}
    return {name: own for name, own in given.items() if own != usual.get(name)}


def pooled(image: Wire, window: Window, extent: Extent, reduce: Reduce, lowest: float = -np.inf) -> Wire:
    """`lowest` pads a maximum."""
    axes = _covered(window, extent)
    rest = Window(*(Slide() if axis in axes or own == BROADCAST else own for axis, own in enumerate(window, 2)))
    if reduce is Reduce.MAX:
        image = image.op("ReduceMax", axes=axes) if axes else image
        return _maximum(*_padded(image, rest, extent, lowest))
    height, width = image.extent(extent)
    total = _sum_along(image, axes, extent) if axes else image
    total = _sum_of_taps(*_padded(total, rest, extent, 0))
    count = times(height if 2 in axes else 1, width if 3 in axes else 1)
    if reduce is Reduce.MEAN_INSIDE and rest.padded:
        ones = image.writer.ones(1, 1, 1 if 2 in axes else height, 1 if 3 in axes else width)
        return total / (_sum_of_taps(*_padded(ones, rest, extent, 0)) * _number(count))
    return total / _number(times(count, rest.taps))


def bordered(image: Wire, window: Window, border: Border) -> Wire:
    y, x = window
    if border is not Border.WRAP:
        return image.padded([0, y.before, x.before], [0, y.after, x.after], mode=border.name.lower())
    for axis, slide in enumerate(window, 2):  # Pad wraps only from opset 19
        before = [image.sliced(axis, -slide.before)] if slide.before else []
        after = [image.sliced(axis, 0, slide.after)] if slide.after else []
        image = joined([*before, image, *after], axis)
    return image


def shuffled(image: Wire, shuffle: Shuffle, channels: int, extent: Extent) -> Wire:
    """The image has those channels for each phase."""
    (y, x), (height, width) = shuffle, image.extent(extent)
    if y.factor == x.factor:
        image = image.op("DepthToSpace", blocksize=y.factor)
    else:
        image = image.reshaped(0, y.factor, x.factor, channels, height, width).transposed(0, 3, 4, 1, 5, 2)
        image = image.reshaped(0, channels, height * y.factor, width * x.factor)
    return image.sliced(2, y.before, -y.after or END).sliced(3, x.before, -x.after or END)


def _padded_same(image: Wire, axis: int, slide: Slide, fill: float) -> Wire:
    """The padding before follows the length modulo the stride, and more after would change no output. So this pads by
    a window less one pixel in each possible way, and picks one. Unlike auto_pad, that serves every op and dilation."""
    befores = [along(slide, slide.stride + remainder).before for remainder in range(slide.stride)]
    options, choices = np.unique(befores, return_inverse=True)
    total, here = (slide.size - 1) * slide.dilation, np.arange(1, 4) == axis
    ways = [image.padded((own * here).tolist(), ((total - own) * here).tolist(), fill) for own in options]
    if len(ways) == 1:
        return ways[0]
    choice = image.writer.constant(choices).picked(0, image.length(axis) % slide.stride)
    return joined([way.op("Unsqueeze", axes=[0]) for way in ways], 0).picked(0, choice).op("Squeeze", axes=[0])


def _padded(image: Wire, window: Window, extent: Extent, fill: float) -> tuple[Wire, Window]:
    """By a node of its own, since a pool's padding must be less than its size."""
    image, (y, x) = settled(image, window, extent, fill)
    return image.padded([0, y.before, x.before], [0, y.after, x.after], fill), Window(Slide(*y[:3]), Slide(*x[:3]))


def _covered(window: Window, extent: Extent) -> list[int]:
    """The axes that the window takes whole. A fixed one counts only if the order of the taps stays."""
    sides = list(enumerate(zip(window, extent, strict=True), 2))
    whole = [axis for axis, (own, length) in sides if own._replace(stride=1) == Slide(length) != Slide()]
    in_order = all(axis in whole or own.size == 1 for axis, (own, _) in sides)
    return [axis for axis, (own, _) in sides if own.size == ANY or (in_order and axis in whole)]


def _maximum(image: Wire, window: Window) -> Wire:
    if window == Window():
        return image
    if image.writer.opset >= 10 or "dilations" not in geometry(window):
        return image.op("MaxPool", **geometry(window)).fenced()
    first, *rest = _taps(image, window)
    return first.op("Max", *rest)


def _sum_along(image: Wire, axes: list[int], extent: Extent) -> Wire:
    """A running sum adds in our order, where ReduceSum's is the host's."""
    if image.writer.opset < 11:
        return image.op("ReduceSum", axes=axes)
    image = image.reshaped(0, 0, 1, times(*image.extent(extent))) if len(axes) == 2 else image
    return image.op("CumSum", image.writer.constant(axes[-1], np.int64)).sliced(axes[-1], -1)


def _sum_of_taps(image: Wire, window: Window) -> Wire:
    """Tap by tap, where AveragePool's order is the host's."""
    first, *rest = _taps(image, window)
    return sum(rest, first)


def _taps(image: Wire, window: Window) -> list[Wire]:
    """What each tap of an unpadded window sees, row by row."""
    if window == Window():
        return [image]
    taps, steps = [], [slide.stride for slide in window]
    for place in np.ndindex(window.y.size, window.x.size):
        starts = [index * slide.dilation for index, slide in zip(place, window, strict=True)]
        ends = [start - (own.size - 1) * own.dilation or END for start, own in zip(starts, window, strict=True)]
        if image.writer.opset >= 10:
            taps.append(image.op("Slice", starts=starts, ends=ends, axes=[2, 3], steps=steps))
        else:
            tap = image.op("Slice", starts=starts, ends=ends, axes=[2, 3])
            taps.append(tap.op("AveragePool", kernel_shape=[1, 1], strides=steps))
    return taps


def _number(size: Size) -> Wire | int:
    return size.cast(np.float32) if isinstance(size, Wire) else size

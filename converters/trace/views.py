"""How a value's axes relate to an image's channels and pixels. These questions are answered by value, on indices."""

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import RESHAPES, attribute, dims, is_elementwise, lengths, op_of, varies
from bnnrt.converters.trace.tensors import Extent, View
from bnnrt.core.layers import Array

MAX_SAMPLE_ELEMENTS = 1 << 28
_LOOKAHEAD = 100  # nodes


def sample_shape(value: ir.Value | None) -> tuple[int, ...] | None:
    """The shape less the leading axis, if that much is fixed and the value can be an image."""
    shape = dims(value)
    if value is None or value.dtype is None or not shape or len(shape) < 2 or any(map(varies, shape[1:])):
        return None
    return shape[1:] if 0 < math.prod(shape[1:]) <= MAX_SAMPLE_ELEMENTS else None


def extent_of(shape: Sequence[int], channels_last: bool) -> Extent:
    channels, *pixels = (shape[-1], *shape[:-1]) if channels_last else shape
    if len(pixels) > 2 and lengths.count(pixels):
        return Extent(channels, 1, math.prod(pixels))
    return Extent(channels, math.prod(pixels[:-1]), pixels[-1] if pixels else 1)


def is_laid_out(view: View, extent: Extent, channels_last: bool) -> bool:
    either_order = extent.channels == 1 or extent.height * extent.width == 1
    return view.tensor.extent == extent and (either_order or view.channels_last == channels_last)


def tells_sizes(shape: Sequence[int], extent: Extent, channels_last: bool) -> bool:
    """Whether a layer can find the image's sizes in a value of this shape, and that shape from them."""
    channels, *pixels = extent
    if isinstance(channels, lengths.Length):
        return False
    if lengths.count(pixels) == 2:
        return list(shape) == ([*pixels, channels] if channels_last else [channels, *pixels])
    known = (*pixels, math.prod(pixels))
    return all(size in known for size in shape if isinstance(size, lengths.Length))


def as_image(array: Array, extent: Extent, channels_last: bool) -> Array:
    """Rows that are views of an image, as [rows, height, width, channels]."""
    channels, height, width = extent
    if channels_last:
        return array.reshape(-1, height, width, channels)
    return array.reshape(-1, channels, height, width).transpose(0, 2, 3, 1)


def transposed(view: View, shape: Sequence[int], perm: Sequence[int]) -> View | None:
    """The view after a Transpose, unless it is in neither order."""
    indices = np.arange(math.prod(shape), dtype=np.int32)
    moved = indices.reshape(1, *shape).transpose(perm).ravel()
    extent = view.tensor.extent
    for channels_last in (False, True):
        if np.array_equal(as_image(moved, extent, channels_last), as_image(indices, extent, view.channels_last)):
            return View(view.tensor, channels_last)
    return None


def per_channel(array: Array, view: View, shape: Sequence[int]) -> Array | None:
    """A constant that broadcasts over a value of this sample shape: a scalar, an entry for each channel, or neither."""
    if array.ndim > len(shape) + 1 or (array.ndim > len(shape) and len(array) != 1):
        return None
    if array.size == 1:
        return array.reshape(())
    places = np.broadcast_to(array, (1, *shape))
    image = as_image(places, view.tensor.extent, view.channels_last)
    first = image[0, 0, 0]
    return first.copy() if (image == first).all() else None


def broadcast_extent(own: Sequence[int], view: View, shape: Sequence[int]) -> Extent | None:
    """That of a value of the shape `own`, if it is broadcast over all or none of the pixels, and of the channels."""
    whole, indices = view.tensor.extent, np.arange(math.prod(own), dtype=np.int32)
    seen = as_image(np.broadcast_to(indices.reshape(own), shape), whole, view.channels_last)
    for extent in (whole, Extent(whole.channels), whole._replace(channels=1), Extent(1)):
        if math.prod(extent) == math.prod(own) and (seen == as_image(indices, extent, view.channels_last)).all():
            return extent
    return None


def likely_layout(value: ir.Value, shape: tuple[int, ...]) -> tuple[Extent, bool]:
    """For a value from the host: the extent and order in which the nodes after it read it. Channels never vary."""
    plain = [(extent_of(shape, last), last) for last in (False, True)]
    options = (own for own in (_as_read(value, shape), *plain) if tells_sizes(shape, *own))
    return next(options, (Extent(1, 1, math.prod(shape)), False))


def _as_read(value: ir.Value, shape: tuple[int, ...]) -> tuple[Extent, bool]:
    swapped = False
    for _ in range(_LOOKAHEAD):
        node = next((use.node for use in value.uses() if op_of(use.node) not in ("Shape", "Size")), None)
        op, result = op_of(node) if node else "", sample_shape(node.outputs[0]) if node else None
        if node is None or result is None:
            break
        if op == "Transpose" and len(result) == 2:
            swapped = not swapped
        elif op == "Transpose":
            channels_last = list(attribute(node, "perm", ())) == [0, 3, 1, 2]
            return extent_of(shape, channels_last), channels_last
        elif op == "MatMul":
            return extent_of(shape, not swapped), not swapped
        elif op in RESHAPES and not swapped and math.prod(result) == math.prod(shape):
            shape = result
        elif not is_elementwise(node) and op != "Pad":
            break
        value = node.outputs[0]
    return extent_of(shape, swapped), swapped

"""Nodes that make more pixels: transposed convolutions, pixel shuffles, and pixels that are repeated.

Along an axis, a transposed convolution adds input i times tap k to place u = i·stride + k·dilation. With
u = q·stride + r, phase r of pixel q is an ordinary convolution, of every stride-th tap in reverse. So it is one
convolution with the filters of all phases, and then a shuffle, from whose ends the padding is cropped.
"""

import math

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import attribute, constant, dims
from bnnrt.converters.graph.evaluate import CannotEvaluate, evaluate
from bnnrt.converters.trace.tensors import Extent, Tensor, Upsampled
from bnnrt.converters.trace.views import as_image, extent_of
from bnnrt.core.layers import MAX_FACTOR, Array, Shuffle, Slide, Spread, ceil_div


def phases_of(node: ir.Node, axis: int, size: int, length: int, outputs: int) -> tuple[Slide, Spread, Array] | None:
    """For one spatial axis. The array has the source's tap at each place of each phase's filter, or else −1."""
    rank = len(dims(node.outputs[0]) or ()) - 2
    stride, gap = (attribute(node, name, [1] * rank)[axis] for name in ("strides", "dilations"))
    first, width = attribute(node, "pads", [0] * rank)[axis], ceil_div((size - 1) * gap + 1, stride)
    last = (length + width - 1) * stride - first - outputs
    if type(last) is not int or first < 0 or stride > MAX_FACTOR:
        return None
    before, after = (min(crop // stride, width - 1) for crop in (first, last))  # whole pixels that need no sums
    taps, between = np.divmod(np.arange(stride)[:, None] + stride * np.arange(width)[::-1], gap)
    slide = Slide(width, before=width - 1 - before, after=width - 1 - after)
    spread = Spread(stride, first - before * stride, last - after * stride)
    return slide, spread, np.where((taps < size) & (between == 0), taps, -1)


def upsampled(node: ir.Node, image: Tensor, result: tuple[int, ...]) -> Upsampled | None:
    """By running the node on indices."""
    assert isinstance(node.graph, ir.Graph)
    (channels, *after), (inputs, *before) = extent_of(result, False), image.extent
    factors = [int(new) // int(old) for new, old in zip(after, before, strict=True)]
    if [old * factor for old, factor in zip(before, factors, strict=True)] != after or max(factors) > MAX_FACTOR:
        return None
    if any((own % 1).any() for own in map(constant, node.inputs[1:]) if own is not None):  # though nearly whole
        return None
    dtype = np.float64 if node.op_type == "DepthToSpace" else np.int32  # for which ONNX Runtime has each
    indices = np.arange(math.prod(image.extent), dtype=dtype).reshape(1, *(dims(node.inputs[0]) or ())[1:])
    try:
        (moved,) = evaluate(node, [indices, *map(constant, node.inputs[1:])], node.graph.opset_imports[""])
    except CannotEvaluate:
        return None
    blocks = as_image(moved, Extent(channels, *after), False).reshape(before[0], factors[0], before[1], factors[1], -1)
    phases = blocks.swapaxes(1, 2).reshape(*before, -1)
    picks = phases[0, 0].astype(int) // math.prod(map(int, before))
    if (phases != as_image(indices, image.extent, False)[0][..., picks]).any():
        return None
    plain = (picks == np.arange(len(picks)) % inputs).all() and inputs in (channels, len(picks))
    shuffle, listed = Shuffle(*map(Spread, factors)), () if plain else tuple(picks.tolist())
    return Upsampled(node.outputs[0], Extent(channels, *after), False, [image], shuffle=shuffle, picks=listed)

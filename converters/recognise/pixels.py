"""Recognises a normalised uint8 image by value: each channel is `scale * (pixel - zero point)`, however that is spelt.

A pixel has only 256 levels, so the source's own nodes are run on all of them, and a line is fitted to the results.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph.evaluate import CannotEvaluate
from bnnrt.converters.recognise.functions import Function
from bnnrt.converters.recognise.weights import tolerance
from bnnrt.converters.trace.tensors import Map, Tensor, root_of
from bnnrt.core.layers import MAX_ZERO_POINT, Array

_LEVELS = np.arange(256, dtype=np.uint8)
_MIDDLE = 127.5


class Normalised(NamedTuple):
    pixels: Tensor
    scales: Array  # float64, for each channel; all the same if only rounding tells them apart
    zero_points: Array


class Unfolded(NamedTuple):
    reason: str


def recognise(image: Tensor) -> Normalised | Unfolded:
    root = root_of(image)
    if not (root.is_pixels and isinstance(image, Map)):
        maker = root.value.producer()
        return Unfolded(f"{maker.op_type} {maker.name!r} lies between them" if maker else "its input is no uint8 image")
    try:
        with np.errstate(invalid="ignore", divide="ignore"):
            scales, zero_points, straight = map(np.concatenate, zip(*_lines(image), strict=True))
    except CannotEvaluate:
        return Unfolded("the nodes between them cannot be evaluated")
    if not straight.all():
        return Unfolded("the nodes between them do more than scale and shift it")
    if (far := np.flatnonzero(np.abs(zero_points) > MAX_ZERO_POINT)).size:
        cause = "is shifted too far beyond its range" if scales[far[0]] else "has a scale of zero, but a shift"
        return Unfolded(f"channel {far[0]} {cause}")
    alike = np.ptp(scales) <= tolerance(image.dtype) / 8 * abs(scales.mean())
    return Normalised(root, np.full_like(scales, scales.mean()) if alike else scales, zero_points.astype(np.float32))


def _lines(image: Map) -> Iterator[tuple[Array, Array, Array]]:
    """For a block of channels at a time: the scales, the zero points, and whether the values lie on those lines."""
    graph, x = image.node.graph, _LEVELS[:, None] - _MIDDLE
    assert isinstance(graph, ir.Graph)
    for block in Function(image.root, image, graph.opset_imports[""]).blocks(len(_LEVELS)):
        y = block(block.spread(_LEVELS))[image].astype(np.float64)
        scales, middles = (x * (y - y[0])).sum(0) / (x * x).sum(), y.mean(0)
        straight = np.abs(scales * x + middles - y).max(0) <= tolerance(image.dtype) * np.abs(y).max(0)
        # A level that the source makes exactly zero stays so, since a sign after the layer may keep that zero.
        zero_points = np.where((y == 0).any(0), (y == 0).argmax(0), _MIDDLE - middles / scales)
        yield scales, zero_points, straight & np.isfinite(y).all(0)

"""Nodes that only choose among an image's channels. Their result is traced back to the layers that made each channel,
so that nothing between them needs to be stored."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import constant, dims
from bnnrt.converters.graph.evaluate import CannotEvaluate, evaluate
from bnnrt.converters.trace.tensors import Concat, Extent, Pick, Tensor, View
from bnnrt.converters.trace.views import as_image
from bnnrt.core.layers import MAX_INPUTS

Channel = tuple[Tensor, int]


def pick_of(node: ir.Node, view: View, shape: Sequence[int]) -> Pick | None:
    """By running the node on two rows of indices."""
    assert isinstance(node.graph, ir.Graph)
    image, (channels, height, width) = view.tensor, view.tensor.extent
    indices = np.arange(2 * math.prod(shape), dtype=np.int32).reshape(2, *shape)
    try:
        (moved,) = evaluate(node, [indices, *map(constant, node.inputs[1:])], node.graph.opset_imports[""])
    except CannotEvaluate:
        return None
    count, spare = divmod(moved.size, 2 * height * width)
    if spare or not count or len(moved) != 2 or math.prod((dims(node.outputs[0]) or ())[1:]) != count * height * width:
        return None
    after = as_image(moved, Extent(count, height, width), view.channels_last)
    picks = after[0, 0, 0] // (1 if view.channels_last else height * width)
    if picks.max() >= channels or (after != as_image(indices, image.extent, view.channels_last)[..., picks]).any():
        return None
    return picked(node.outputs[0], view.channels_last, [(image, pick) for pick in picks.tolist()])


def picked(value: ir.Value, channels_last: bool, channels: list[Channel]) -> Pick:
    for _ in range(2):  # a Concat may hold Picks
        expansions = {image: _origins(image) for image in {image for image, _ in channels}}
        earlier = [expansions[image][index] for image, index in channels]
        channels = earlier if len({image for image, _ in earlier}) <= MAX_INPUTS else channels
    inputs = list(dict.fromkeys(image for image, _ in channels))
    firsts = dict(zip(inputs, itertools.accumulate((own.extent.channels for own in inputs), initial=0), strict=False))
    picks = tuple(firsts[image] + index for image, index in channels)
    return Pick(value, inputs[0].extent._replace(channels=len(picks)), channels_last, inputs, picks=picks)


def channels_of(images: Sequence[Tensor]) -> list[Channel]:
    return [(image, index) for image in images for index in range(image.extent.channels)]


def _origins(image: Tensor) -> list[Channel]:
    channels = channels_of(image.inputs if isinstance(image, Concat | Pick) else [image])
    return [channels[pick] for pick in image.picks] if isinstance(image, Pick) else channels

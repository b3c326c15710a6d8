"""A layer's core, from the images of its data inputs."""

from collections.abc import Sequence

import numpy as np

from bnnrt.core.layers import ANY, Layer, Norm, Op, Reduce
from bnnrt.standard import products, windows
from bnnrt.standard.wires import Wire, joined


def core(layer: Layer, images: Sequence[Wire]) -> Wire:
    if layer.op is Op.BINARY_MAT_MUL:
        return products.paired(layer, *images)
    image = joined(images, 1)
    if layer.norm:
        return _normalised(image, layer.norm)
    if layer.op is Op.LINE_SOFTMAX:
        if layer.reduce is Reduce.MAX:
            return (image - image.op("ReduceMax", axes=[3])).op("Exp")
        return image.op("Softmax", axis=3)
    image = products.weighted(layer, image) if layer.op.has_weights else _moved(layer, image)
    if layer.op.is_softmax:  # before opset 13, it takes all the axes from its own on
        return image.transposed(0, 2, 3, 1).op(layer.op.removeprefix("Row"), axis=3).transposed(0, 3, 1, 2)
    if not layer.shuffle:
        return image
    extent = (ANY, ANY) if layer.varies else layer.window.outputs(*layer.inputs[0].extent)
    return windows.shuffled(image, layer.shuffle, layer.channels, extent)


def channels(image: Wire, picks: Sequence[int], count: int) -> Wire:
    """Those of the image's `count` channels."""
    if list(picks) != list(range(picks[0], picks[0] + len(picks))):
        return image.picked(1, picks)
    return image if len(picks) == count else image.sliced(1, picks[0], picks[-1] + 1)


def _moved(layer: Layer, image: Wire) -> Wire:
    count = sum(port.channels for port in layer.inputs)
    image = channels(image, np.resize(layer.picks or range(count), layer.filter_count).tolist(), count)
    if layer.border:
        return windows.bordered(image, layer.window, layer.border)
    return windows.pooled(image, layer.window, layer.inputs[0].extent, layer.reduce)


def _normalised(image: Wire, norm: Norm) -> Wire:
    deviations = image - image.op("ReduceMean", axes=[1]) if norm.centres else image
    return deviations / ((deviations * deviations).op("ReduceMean", axes=[1]) + norm.epsilon).op("Sqrt")

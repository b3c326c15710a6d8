"""Recognises a PReLU that is spelt with several nodes, and writes it as one, which an epilogue can take.

Keras gives relu(x) − a·relu(−x); people write where(x > 0, x, a·x) and max(x, 0) + a·min(x, 0). Each is a function of
one value for each channel, with a = −f(−1), and is replaced only if it gives the very numbers that PRelu does.
"""

import numpy as np

from bnnrt.converters.graph import Builder, dims, prune
from bnnrt.converters.graph.evaluate import CannotEvaluate
from bnnrt.converters.recognise import functions
from bnnrt.converters.recognise.functions import Function
from bnnrt.converters.recognise.nans import tests_itself
from bnnrt.converters.recognise.steps import steps_of
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import Map, Tensor
from bnnrt.converters.trace.views import extent_of
from bnnrt.core.layers import Array


def respell(trace: Trace) -> bool:
    """Returns whether the graph has changed, and so needs a new trace."""
    found = [
        (tensor, slopes)
        for tensor in trace.tensors.values()
        if isinstance(tensor, Map) and len(tensor.inputs) > 1 and (slopes := _slopes(tensor, trace.opset)) is not None
    ]
    for tensor, slopes in reversed(found):  # a later one may read an earlier one's value
        build = Builder(tensor.node)
        build.finish(build.op("PRelu", tensor.parent.value, slopes))
    prune(trace.graph)
    return bool(found)


def _only_compared(tensor: Tensor) -> bool:
    """Whether all that reads it ends in elementwise nodes that no epilogue could take."""
    return all(
        isinstance(reader, Map) and (steps_of(reader) is None or _only_compared(reader)) for reader in tensor.consumers
    )


def _slopes(tensor: Map, opset: int) -> Array | None:
    """In the shape that broadcasts over the tensor's value."""
    start, shape = tensor.parent, dims(tensor.value) or ()
    alike = (dims(start.value), start.channels_last, start.dtype) == (shape, tensor.channels_last, tensor.dtype)
    if not alike or not tensor.is_float or extent_of(shape[1:], tensor.channels_last) != tensor.extent:
        return None
    function, channels = Function(start, tensor, opset), tensor.extent.channels
    domain = functions.floats(2**14)
    if any(map(tests_itself, function.tensors)):
        return None
    try:
        # where(x > 0, x, 0) makes 0 of NaN, which PRelu does not. Left as it is, it becomes part of the sign after it.
        nans = np.full((1, channels), np.nan, tensor.dtype)
        if _only_compared(tensor) and not np.isnan(function(nans)[tensor]).all():
            return None
        slopes = -function(np.full((1, channels), -1, tensor.dtype))[tensor]
        for points in (np.array([-3, 3]), domain.value(domain.grid)):  # the first turns most others away cheaply
            for block in function.blocks(len(points)):
                x = block.spread(points.astype(tensor.dtype))
                with np.errstate(over="ignore", invalid="ignore"):
                    if not np.array_equal(block(x)[tensor], np.where(x < 0, slopes[:, block.channels] * x, x)):
                        return None
    except CannotEvaluate:
        return None
    return slopes.reshape(channels, *[1] * (0 if tensor.channels_last else len(shape) - 2))

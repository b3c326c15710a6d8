"""Recognises by value an activation that is spelt with several nodes: two slopes, hard-swish, swish or GELU.

Each is a·f(b·x) for one of those functions f. Two values of a channel give its a and b, and the source's nodes must
then agree with the steps on a whole grid, to within their rounding.
"""

from collections.abc import Iterator

import numpy as np

from bnnrt.converters.graph.evaluate import CannotEvaluate
from bnnrt.converters.recognise import functions
from bnnrt.converters.recognise.functions import Function
from bnnrt.converters.recognise.nans import tests_itself
from bnnrt.converters.recognise.weights import tolerance
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import Map, Steps
from bnnrt.core.curves import curve
from bnnrt.core.layers import Array, Step

_FAR = 32  # where each of them is a line


def mark(trace: Trace) -> None:
    """Gives each such tensor its `curve`, and makes it its parent's consumer in place of the nodes between them."""
    for tensor in trace.tensors.values():
        if (
            isinstance(tensor, Map)
            and len(tensor.inputs) > 1
            and tensor.is_float
            and tensor.dtype == tensor.parent.dtype
        ):
            function = Function(tensor.parent, tensor, trace.opset)
            try:
                with np.errstate(all="ignore"):
                    tensor.curve = _curve(function)
            except CannotEvaluate:
                continue
            inner = set(function.tensors)
            if tensor.curve and all(inner.issuperset(own.consumers) for own in function.tensors[:-1]):
                tensor.parent.consumers[:] = [*(own for own in tensor.parent.consumers if own not in inner), tensor]


def _curve(function: Function) -> Steps | None:
    dtype = function.end.dtype
    if any(map(tests_itself, function.tensors)):
        return None
    few = np.array([-1, 1, _FAR, -3, 3, np.nan], dtype)
    domain = functions.floats(_FAR if dtype == np.float16 else 2**10)  # a half soon overflows in x³
    left, right, far, *_, nans = function(function.spread(few))[function.end].astype(np.float64)
    if not np.isnan(nans).all():  # where(x > 0, x, 0) makes 0 of NaN, which no step does
        return None
    grids = few[:-1], domain.value(domain.grid).astype(dtype)  # the first turns most others away cheaply
    options = _candidates(-left, right, far / _FAR)
    return next((steps for steps in options if all(_agrees(function, steps, points) for points in grids)), None)


def _candidates(left: Array, right: Array, gain: Array) -> Iterator[Steps]:
    """From the slopes up to −1, up to 1 and far out."""
    mirrored = right == 0
    sides, outer = np.where(mirrored, -1, 1), np.where(mirrored, -left, right)
    yield [(Step.SCALE, sides), (Step.PRELU, np.where(mirrored, 0, left / right)), (Step.SCALE, outer)]
    for step in (Step.HARD_SWISH, Step.GELU, Step.GELU_TANH, Step.SWISH):
        yield [(step, 0), (Step.SCALE, gain)]
    steepness = -np.log(gain / right - 1)
    yield [(Step.SCALE, steepness), (Step.SWISH, 0), (Step.SCALE, gain / steepness)]


def _agrees(function: Function, steps: Steps, points: Array) -> bool:
    for block in function.blocks(len(points)):
        x = block.spread(points)
        v, size = x.astype(np.float32), np.abs(x, dtype=np.float64)
        for step, row in steps:
            own = np.broadcast_to(row, function.end.extent.channels)[block.channels]
            v = curve(step, v) if step.is_curve else np.where(v < 0, v * own, v) if step is Step.PRELU else v * own
            size = size * np.abs(own) if step is Step.SCALE else size
        # A curve's tail is a difference of large terms in the source.
        allowed = tolerance(points.dtype) * np.maximum(np.abs(v), size * any(step.is_curve for step, _ in steps))
        if not (np.abs(block(x)[block.end] - v) <= allowed + 16 * np.finfo(points.dtype).smallest_subnormal).all():
            return False
    return True

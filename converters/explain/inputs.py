"""Looks back from a layer for the nearest sign or quantiser, and finds why its levels do not serve.

Like the recogniser it asks by value, but for any few levels, be they uneven or each channel's own.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from bnnrt.converters.explain.operand import Operand, bits_for, listed, named
from bnnrt.converters.graph import LINEAR, ROUNDINGS, activations, is_jump, op_of
from bnnrt.converters.graph.evaluate import CannotEvaluate
from bnnrt.converters.recognise import awaits_sign, ladders
from bnnrt.converters.recognise.functions import Function
from bnnrt.converters.recognise.on_bits import input_of
from bnnrt.converters.recognise.products import upstream
from bnnrt.converters.recognise.signs import Activation, Recogniser, added_levels
from bnnrt.converters.recognise.weights import tolerance
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import Concat, Gate, Linear, Map, Sum, Tensor, tensors_between
from bnnrt.core.layers import Array, Encoding

_MOST_LEVELS = 256
_FARTHEST = 32  # steps back from a layer, since a residual stream leads all the way to the first
_SAMPLE = slice(8)  # of the channels
_SAME = 1e-4  # of the largest level. Closer ones are one, which a straight-through estimator has blurred
_SIZES = np.concatenate([np.geomspace(2**-20, 2**10, 2048), np.arange(0.25, 300, 0.5)])
_GRID = np.sort(np.concatenate([-_SIZES, [0], _SIZES]))

_SIGN = "Put a sign straight before it, such as `where(x >= 0, 1, -1)`."
_LOST = (
    "Put a sign straight before it. If the module has one, export has lost it: "
    "for `x.data = x.data.sign()`, write `x = x + (x.sign() - x).detach()`."
)


class Inputs:
    def __init__(self, trace: Trace, recogniser: Recogniser) -> None:
        self._trace, self._recogniser = trace, recogniser
        self._quantised = functools.cache(self._quantiser)

    def of_layer(self, linear: Linear, weights: Operand) -> Operand:
        if activation := input_of(linear, self._recogniser):
            return _recognised(activation)
        found = self.of_value(activations(linear.node)[0])
        *way, origin = upstream(linear.inputs[0])
        ready = not weights.cure and weights.bits <= Encoding.TERNARY.planes
        if found.cure == _SIGN and ready and isinstance(origin, Linear | Sum | Concat) and all(map(awaits_sign, way)):
            return found._replace(cure=_LOST)
        if not found.cure and found.bits <= Encoding.UINT4.planes:
            return found._replace(cure="Quantise straight before it, as `s * round(clip(x / s, low, high))`.")
        return found

    def of_value(self, value: ir.Value) -> Operand:
        stop = None
        for tensor, between in itertools.islice(self._way_back(value), _FARTHEST):
            stop = stop or between
            if not (isinstance(tensor, Map) and (found := self._quantised(tensor))):
                continue
            if between is None:
                return found
            if between.op_type == "Pad":
                cure = "Pad its input in one place only, with zero or with one of its levels."
            else:
                cure = f"Move the sign or the quantiser past that {between.op_type}, to straight before the layer."
            levels = f"{found.levels}, as far as {named(tensor.node)}"
            return Operand(levels, found.bits, " ".join(filter(None, [found.cure, cure])), named(between))
        return Operand("floats", cure=_SIGN, stop=named(stop) if stop else "the model's input")

    def _way_back(self, value: ir.Value) -> Iterator[tuple[Tensor | None, ir.Node | None]]:
        """Nearest first, as far as other layers. Beside each is the first node after it that does any arithmetic."""
        pending: deque[tuple[ir.Value, ir.Node | None]] = deque([(value, None)])
        seen = set()
        while pending:
            value, between = pending.popleft()
            if value in seen:
                continue
            seen.add(value)
            node = value.producer()
            tensor = self._trace.tensors.get(node) if node else None
            yield tensor, between
            if node is None or op_of(node) in ("Shape", "Size"):
                continue
            if op_of(node) in LINEAR:
                yield None, node
                continue
            only_moves = added_levels(node) in (set(), {0}) and node.op_type != "Concat"
            given = [tensor.parent.value] if isinstance(tensor, Map) else activations(node)
            given = [tensor.inputs[0].value] if isinstance(tensor, Gate) else given
            pending += ((own, between if only_moves else node) for own in given[: 1 if only_moves else None])

    def _quantiser(self, end: Map) -> Operand | None:
        """From the fewest nodes before it that make few levels of any float."""
        start: Tensor = end
        rounding = None
        while isinstance(start, Map) and end.depth - start.depth < _FARTHEST:
            start = start.parent
            run = tensors_between(start, end)
            jumps = [tensor for tensor in run if is_jump(tensor.node)]
            rounding = next((named(tensor.node) for tensor in jumps if tensor.node.op_type in ROUNDINGS), None)
            results = self._results(start, end) if jumps and start.is_float else None
            if results is not None and not (rounding and _is_unclipped(results)):
                if activation := self._recogniser.activation(end):
                    return _recognised(activation)
                return _faulted(results, jumps[-1], run[run.index(jumps[-1]) + 1 :])
        many = f"levels that nothing clips to {_MOST_LEVELS} or fewer"
        return Operand(many, _MOST_LEVELS.bit_length(), stop=rounding) if rounding else None

    def _results(self, start: Tensor, end: Map) -> Array | None:
        """[grid, some channels], if each has few levels."""
        function = Function(start, end, self._trace.opset, channels=_SAMPLE)
        try:
            results = function(function.spread(_GRID.astype(start.dtype)))[end]
        except CannotEvaluate:
            return None
        results = np.nan_to_num(results.astype(np.float32), posinf=0, neginf=0)
        return results if all(len(_levels(column)) <= _MOST_LEVELS for column in results.T) else None


def _recognised(activation: Activation) -> Operand:
    own, signs = activation.staircase, [x for x in activation.function.tensors if x.node.op_type == "Sign"]
    levels = np.sort(own.scale * (np.array(own.encoding.levels) - own.zero))
    jumps = [tensor for tensor in activation.function.tensors if is_jump(tensor.node)]
    stop, zero = named(jumps[-1].node) if jumps else None, own.encoding is Encoding.TERNARY and len(signs) == 1
    return Operand(listed(levels), own.encoding.planes, None, stop, own.is_plain, zero)


def _faulted(results: Array, jump: Tensor, after: list[Tensor]) -> Operand:
    """Few levels that the recogniser did not take."""
    if scaling := next(filter(_varies_by_channel, after), None):
        levels = max(map(_levels, results.T), key=len)
        cure = (
            f"Give that {scaling.node.op_type} one constant for all channels, or move it before the sign or quantiser."
        )
        return Operand(
            f"{listed(levels)} in one channel, and others in others", bits_for(len(levels)), cure, named(scaling.node)
        )
    levels, end = _levels(results), [jump, *after][-1]
    blur = max(tolerance(end.dtype) / 8, _SAME / 4)
    if (rungs := int(ladders.rungs(levels[None], blur, _MOST_LEVELS - 1)[0])) >= 0 and rungs < 2 * len(levels):
        return Operand(
            listed(np.linspace(levels[0], levels[-1], rungs + 1)), bits_for(rungs + 1), stop=named(jump.node)
        )
    cure = "Space the levels of its input evenly, as `s * round(clip(x / s, low, high))` does."
    return Operand(f"{listed(levels)}, unevenly spaced", bits_for(len(levels)), cure, named(end.node))


def _is_unclipped(results: Array) -> bool:
    """Whether they still change at an end of the grid."""
    sides = np.split(results[np.abs(_GRID) > _GRID[-1] / 2], 2)
    return any((np.ptp(side, axis=0) > _SAME * np.abs(results).max(0)).any() for side in sides)


def _levels(values: Array) -> Array:
    values = np.unique(values)
    return values[np.diff(values, prepend=-np.inf) > _SAME * np.abs(values).max()]


def _varies_by_channel(tensor: Tensor) -> bool:
    return isinstance(tensor, Map) and any(
        isinstance(x, np.ndarray) and (x != x.flat[0]).any() for x in tensor.operands
    )

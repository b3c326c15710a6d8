"""Queries, keys and values as Reshapes of tokens [n, t, h·d].

The elementwise nodes that the source has among the moves that split the heads are done on those tokens, so that a sign
there joins the layer before it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import Builder, activations, constant, dims, lengths
from bnnrt.converters.graph.evaluate import CannotEvaluate
from bnnrt.converters.prepare import moves
from bnnrt.core.layers import Array


class Operand(NamedTuple):
    value: ir.Value  # [n, h, t, d], or [n·h, t, d]
    turned: bool = False  # its last two axes are the other way round

    @property
    def extent(self) -> tuple[int, int]:
        *_, tokens, depth = dims(self.value) or ()
        return (depth, tokens) if self.turned else (tokens, depth)


def seems_binary(operand: ir.Value) -> bool:
    """Whether its elementwise nodes give only −α, 0 and α, in their first channel. The classifier decides later."""
    for start, way in _ways_to(operand):
        if way and start.dtype:
            sizes = np.geomspace(2**-8, 2**6, 256)
            values = {start: np.concatenate([-sizes, sizes]).astype(start.dtype.numpy())}
            values[start][0] = 0
            try:
                sizes = np.abs(moves.elementwise(way, values)[operand].astype(np.float64))
            except CannotEvaluate:
                return False
            if np.isin(np.round(sizes / (sizes.max() or np.nan) * 32), (0, 32)).all():
                return True
    return False


def with_leading(value: ir.Value, sizes: list[int], replaced: int, build: Builder) -> ir.Value:
    """With those sizes in place of its first axes."""
    kept = build.op("Gather", build.op("Shape", value), np.array([replaced, replaced + 1]))
    return build.op("Reshape", value, build.op("Concat", np.array(sizes), kept, axis=0))


def unfolded(value: ir.Value, heads: int, build: Builder) -> ir.Value:
    """With the heads apart from the batch."""
    return value if len(dims(value) or ()) == 4 else with_leading(value, [-1, heads], 1, build)


def in_heads(operand: Operand, heads: int, build: Builder) -> ir.Value:
    """As [n, t, h, d]."""
    tokens = next(filter(None, (_hoisted(operand, heads, *way, build) for way in _ways_to(operand.value))), None)
    if tokens is None:
        perm = [0, 3, 1, 2] if operand.turned else [0, 2, 1, 3]
        turned = build.op("Transpose", unfolded(operand.value, heads, build), perm=perm)
        tokens = build.op("Reshape", turned, np.array([0, 0, heads * operand.extent[1]]))
    return build.op("Reshape", tokens, np.array([0, 0, heads, operand.extent[1]]))


def _ways_to(end: ir.Value) -> Iterator[tuple[ir.Value, list[ir.Node]]]:
    """Each tensor from which only moves and elementwise nodes make it, the nearest first, and those nodes."""
    assert isinstance(end.graph, ir.Graph)
    order: dict[ir.Node | None, int] = {node: place for place, node in enumerate(end.graph)}
    frontier, way = {end}, list[ir.Node]()
    while True:
        value = max(frontier, key=lambda own: order.get(own.producer(), -1))
        frontier.remove(value)
        if not frontier:
            yield value, way
        if (node := value.producer()) is None:
            return
        if moves.is_move(node) and not frontier:
            frontier.add(activations(node)[0])
        elif graphs.is_elementwise(node) and {dims(own) for own in activations(node)} == {dims(value)}:
            frontier.update(activations(node))
        else:
            return
        way = [node, *way]


def _hoisted(operand: Operand, heads: int, start: ir.Value, way: list[ir.Node], build: Builder) -> ir.Value | None:
    """The operand as tokens, if `start` is tokens among whose channels the way only picks."""
    shape, (count, depth) = dims(start) or (), operand.extent
    if len(shape) != 3 or shape[1] != count or shape[0] * heads * count * depth != math.prod(dims(operand.value) or ()):
        return None

    def as_tokens(places: dict[ir.Value, Array]) -> Array:
        found = places[operand.value].swapaxes(-1, -2) if operand.turned else places[operand.value]
        samples, tokens, _ = places[start].shape
        return found.reshape(-1, heads, tokens, depth).swapaxes(1, 2).reshape(samples, tokens, -1)

    probed = [moves.followed(start, way, probe) for probe in moves.PROBES]
    places, channels = probed[-1], shape[2]
    picks = as_tokens(places)[0, 0]
    if lengths.count([channels]) or picks.max() >= channels:
        return None
    if any((as_tokens(own) != own[start][..., picks]).any() for own in probed):
        return None

    rows: dict[tuple[ir.Node, int], Array] = {}
    for node in filter(graphs.is_elementwise, way):
        for index, array in enumerate(map(constant, node.inputs)):
            if array is not None and (array.ndim > 1 or array.size > 1):
                if (row := _by_channel(array, places[node.outputs[0]] % channels, channels)) is None:
                    return None
                rows[node, index] = row[picks] if row.ndim else row

    takes_all = np.array_equal(picks, np.arange(channels))
    twins: dict[ir.Value | None, ir.Value] = {start: start if takes_all else build.op("Gather", start, picks, axis=2)}
    for node in way:
        if graphs.is_elementwise(node):
            inputs = (rows.get((node, index), twins.get(x, x)) for index, x in enumerate(node.inputs))
            twins[node.outputs[0]] = build.op(node.op_type, *inputs, **node.attributes)
        else:
            twins.update(dict.fromkeys(node.outputs, twins[node.inputs[0]]))
    return twins[operand.value]


def _by_channel(array: Array, channel_at: Array, channels: int) -> Array | None:
    """A constant as a scalar, or with an entry for each channel, if it varies with nothing else."""
    if array.size == 1:
        return array.reshape(())
    spread, row = np.broadcast_to(array, channel_at.shape), np.zeros(channels, array.dtype)
    row[channel_at] = spread
    return row if np.array_equal(row[channel_at], spread) else None

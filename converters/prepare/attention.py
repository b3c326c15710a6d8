"""Writes a product of two activations in the one form that the trace reads, however its heads were split.

    scores = Einsum("nthd,nshd->nhts", queries, keys)        Einsum("nhts,nshd->nthd", attention, values)

Queries, keys and values are Reshapes of tokens [n, t, h·d]. The elementwise nodes that the source has among the moves
that split the heads are done on those tokens, so that a sign there joins the layer before it.
"""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import Builder, activations, attribute, constant, dims, lengths, op_of
from bnnrt.converters.prepare import moves
from bnnrt.core.layers import Array

SCORES, MIX = "nthd,nshd->nhts", "nhts,nshd->nthd"
SOURCE_OP = "source op"  # a key of such an Einsum's `meta`

_FIRST_OPSET = 12  # with Einsum
_AS_MAT_MUL = ("abc,acd->abd", "abcd,abde->abce")
_WITH_KEYS_IN_ROWS = ("abc,adc->abd", "abcd,abed->abce")


class Operand(NamedTuple):
    value: ir.Value  # [n, h, t, d], or [n·h, t, d]
    turned: bool = False  # its last two axes are the other way round

    @property
    def extent(self) -> tuple[int, int]:
        *_, tokens, depth = dims(self.value) or ()
        return (depth, tokens) if self.turned else (tokens, depth)


class Pair(NamedTuple):
    node: ir.Node
    left: Operand
    right: Operand
    heads: int
    scores: bool


def pairs(graph: ir.Graph) -> Iterator[Pair]:
    """The products that can be written so."""
    rows = (dims(graph.inputs[0]) or (0,))[0] if graph.inputs else 0
    for node in graph if rows and graph.opset_imports[""] >= _FIRST_OPSET else ():
        if not _multiplies_activations(node) or (form := _form(node)) not in _AS_MAT_MUL + _WITH_KEYS_IN_ROWS:
            continue
        (left, right), in_rows = activations(node), form in _WITH_KEYS_IN_ROWS
        outer, *others = ((dims(value) or ())[:-2] for value in (left, right, node.outputs[0]))
        heads, spare = math.prod(outer) // rows, math.prod(outer) % rows
        if spare or not heads or others != [outer] * 2 or outer not in ((rows, heads), (rows * heads,)):
            continue
        scores = in_rows or not _follows_scores(left)
        pair = Pair(node, Operand(left), Operand(right, scores and not in_rows), heads, scores)
        if not lengths.count([heads, pair.right.extent[1]]) and not any(map(graphs.varies, pair.right.extent)):
            yield pair


def respell(graph: ir.Graph, results: Container[str]) -> None:
    """The products that have those results."""
    for node, left, right, heads, scores in [pair for pair in pairs(graph) if pair.node.outputs[0].name in results]:
        left, right = (own._replace(value=x) for own, x in zip((left, right), activations(node), strict=True))
        build, name, op = Builder(node), node.name, node.op_type
        first = _in_heads(left, heads, build) if scores else _unfolded(left.value, heads, build)
        product = build.op("Einsum", first, _in_heads(right, heads, build), equation=SCORES if scores else MIX)
        result = product if scores else build.op("Transpose", product, perm=[0, 2, 1, 3])
        if len(dims(node.outputs[0]) or ()) == 3:
            result = _with_leading(result, [-1], 2, build)
        einsum = next(added for added in build.finish(result) if added.op_type == "Einsum")
        einsum.name, einsum.meta[SOURCE_OP] = name, op  # for the report
    graphs.prune(graph)


def _multiplies_activations(node: ir.Node) -> bool:
    return op_of(node) in ("MatMul", "Einsum") and len(activations(node)) == len(node.inputs) == 2


def _form(node: ir.Node) -> str:
    """Its equation, with the letters in the order of their first use."""
    if node.op_type == "MatMul":
        return _AS_MAT_MUL[len(dims(node.outputs[0]) or ()) > 3]
    equation = attribute(node, "equation").replace(" ", "")
    letters = dict.fromkeys(filter(str.isalpha, equation))
    return equation.translate({ord(letter): ord("a") + place for place, letter in enumerate(letters)})


def _follows_scores(value: ir.Value) -> bool:
    """Whether it comes from a product of activations, with no layer between."""
    pending, seen = [value.producer()], set()
    while pending:
        if (node := pending.pop()) is None or node in seen or op_of(node) in ("Shape", "Size"):
            continue
        if _multiplies_activations(node):
            return True
        seen.add(node)
        pending += [] if op_of(node) in graphs.LINEAR else node.predecessors()
    return False


def _with_leading(value: ir.Value, sizes: list[int], replaced: int, build: Builder) -> ir.Value:
    """With those sizes in place of its first axes."""
    kept = build.op("Gather", build.op("Shape", value), np.array([replaced, replaced + 1]))
    return build.op("Reshape", value, build.op("Concat", np.array(sizes), kept, axis=0))


def _unfolded(value: ir.Value, heads: int, build: Builder) -> ir.Value:
    return value if len(dims(value) or ()) == 4 else _with_leading(value, [-1, heads], 1, build)


def _in_heads(operand: Operand, heads: int, build: Builder) -> ir.Value:
    """As [n, t, h, d]."""
    tokens = next(filter(None, (_hoisted(operand, heads, *way, build) for way in _ways_to(operand.value))), None)
    if tokens is None:
        perm = [0, 3, 1, 2] if operand.turned else [0, 2, 1, 3]
        turned = build.op("Transpose", _unfolded(operand.value, heads, build), perm=perm)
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
    places, channels = moves.followed(start, way), shape[2]
    found = places[operand.value].swapaxes(-1, -2) if operand.turned else places[operand.value]
    found = found.reshape(-1, heads, int(count), depth).swapaxes(1, 2).reshape(*places[start].shape[:2], -1)
    picks = found[0, 0]
    if lengths.count([channels]) or picks.max() >= channels or (found != places[start][..., picks]).any():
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

"""What lies between the scores and their product with the values, done on scores of four axes [n, h, t, s].

Where the source compares a softmax with a share of its largest term, it becomes a comparison of their quotient with a
constant, which one layer can do.
"""

import math
from collections.abc import Container

import numpy as np
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import Builder, activations, attribute, constant, dims, op_of, setting
from bnnrt.converters.prepare.attention.heads import unfolded
from bnnrt.core.layers import Array, Reduce

DIVIDES_BY = "divides by"  # a key of the `meta` of a node that ends a softmax here: the Reduce of its terms

# Where all their inputs are scaled alike, the results of the first are scaled too, and those of the others stay.
_SCALED = {"Abs", "Add", "Identity", "Max", "Min", "Neg", "Relu", "Sub", "Sum"}
_UNMOVED = graphs.COMPARISONS | {"Sign"}


def in_lines(attention: ir.Value, scores: Container[ir.Value], heads: int, build: Builder) -> ir.Value:
    way, start = _way_back(attention, scores, heads)
    if start is None:
        return unfolded(attention, heads, build)
    twins: dict[ir.Value | None, ir.Value | Array] = {start: start}

    def twin(value: ir.Value | None, node: ir.Node) -> ir.Value | Array | None:
        if value is None or value in twins:
            return twins.get(value)
        shape = dims(value) or ()
        folded = len(shape) == len(dims(node.outputs[0]) or ()) == 3 and shape[0] != 1
        return unfolded(value, heads, build) if folded else value

    peak = _peak(way)
    for node in way:
        result, x = node.outputs[0], twins.get(node.inputs[0])
        if node is peak:
            assert result.dtype
            twins[result] = np.ones((), result.dtype.numpy())
        elif node.op_type == "Softmax":
            twins[result] = shares = _marked(build.op("Softmax", x, axis=-1), Reduce.MEAN)
            if peak:
                twins[result] = _marked(build.op("Div", shares, _largest(peak, shares, build)), Reduce.MAX)
        elif node.op_type == "ReduceMax":
            twins[result] = _largest(node, x, build)
        elif graphs.is_elementwise(node):
            twins[result] = build.op(node.op_type, *(twin(value, node) for value in node.inputs), **node.attributes)
        else:
            twins[result] = twins[node.inputs[0]]
    found = twins[attention]
    assert isinstance(found, ir.Value)
    return found


def _way_back(end: ir.Value, scores: Container[ir.Value], heads: int) -> tuple[list[ir.Node], ir.Value | None]:
    """The nodes that make it from scores, in order, and those scores. Masks join them from the side."""
    assert isinstance(end.graph, ir.Graph)
    wanted, nodes, starts = {end}, list[ir.Node](), []
    for node in reversed(end.graph):
        if (result := node.outputs[0]) in wanted and result in scores:
            starts.append(result)
        elif result in wanted and _keeps_lines(node, dims(end) or (), heads):
            nodes.insert(0, node)
            wanted.update(activations(node) if graphs.is_elementwise(node) else filter(None, node.inputs[:1]))
    reached = graphs.downstream(nodes, starts)
    if len(starts) != 1 or end not in reached:
        return [], None
    return [node for node in nodes if node.outputs[0] in reached], starts[0]


def _keeps_lines(node: ir.Node, whole: tuple[int, ...], heads: int) -> bool:
    op, shape = op_of(node), dims(node.outputs[0]) or ()
    last = (-1, len(shape) - 1)
    if len(shape) not in (3, 4) or shape[-2:] not in (whole[-2:], (whole[-2], 1)) or len(node.outputs) > 1:
        return False
    if op in ("Reshape", "Identity"):
        before, lines = dims(node.inputs[0]) or shape, math.prod(whole[:-2])  # respelt scores have no shape yet
        return before[-2:] == shape[-2:] and {before[:-2], shape[:-2]} <= {(lines,), (lines // heads, heads)}
    if op == "Softmax":
        assert isinstance(node.graph, ir.Graph)
        return attribute(node, "axis", -1 if node.graph.opset_imports[""] >= 13 else 1) in last
    if op == "ReduceMax":
        return bool(attribute(node, "keepdims", 1)) and list(setting(node, "axes", 1) or ()) in ([own] for own in last)
    return graphs.is_elementwise(node)


def _peak(way: list[ir.Node]) -> ir.Node | None:
    """The ReduceMax of the one softmax, if what follows them gives the same when both are scaled."""
    others = [node for node in way if node.op_type in ("Softmax", "ReduceMax")]
    if [node.op_type for node in others] != ["Softmax", "ReduceMax"] or others[1].inputs[0] is not others[0].outputs[0]:
        return None
    degrees: dict[ir.Value | None, float] = {node.outputs[0]: 1 for node in others}
    for node in way:
        if node not in others:
            degrees[node.outputs[0]] = _degree(node, degrees)
    return others[1] if degrees[way[-1].outputs[0]] == 0 else None


def _degree(node: ir.Node, known: dict[ir.Value | None, float]) -> float:
    """The power of a softmax's scale in the node's result, or NaN if it depends on that scale in any other way."""
    given = [known.get(value, 0) for value in node.inputs]
    if node.op_type in ("Mul", "Div"):
        return given[0] + (given[1] if node.op_type == "Mul" else -given[1])
    if node.op_type == "Reshape" or (node.op_type == "Cast" and ir.DataType(attribute(node, "to")).is_floating_point()):
        return given[0]
    zeros = [(array := constant(value)) is not None and not array.any() for value in node.inputs]
    degree, *others = {own for own, zero in zip(given, zeros, strict=True) if not zero} or {0}
    if others or math.isnan(degree):
        return math.nan
    if node.op_type in _SCALED or degree == 0:
        return degree
    return 0 if node.op_type in _UNMOVED else math.nan


def _largest(like: ir.Node, x: ir.Value | Array | None, build: Builder) -> ir.Value:
    return (
        build.op("ReduceMax", x, axes=[-1]) if "axes" in like.attributes else build.op("ReduceMax", x, np.array([-1]))
    )


def _marked(value: ir.Value, reduce: Reduce) -> ir.Value:
    node = value.producer()
    assert node
    node.meta[DIVIDES_BY] = reduce
    return value

"""Plainer nodes that compute exactly what a node does, where the nodes around it show as much."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import RESHAPES, Builder, activations, attribute, constant, dims, op_of, setting
from bnnrt.converters.prepare import einsum
from bnnrt.converters.prepare.batch import batches
from bnnrt.core.layers import MAX_INPUTS

_ORDERS = {"Less": "<", "LessOrEqual": "<=", "Equal": "=", "GreaterOrEqual": ">=", "Greater": ">"}


def replace(node: ir.Node) -> list[ir.Node]:
    """Returns the nodes that have taken its place, if any have. Its shapes must have been inferred."""
    rule = _RULES.get(op_of(node))
    return rule(node) if rule else []


def _cast(node: ir.Node) -> list[ir.Node]:
    x, like = node.inputs
    build = Builder(node)
    return build.finish(build.op("Cast", x, to=int(like.dtype))) if like and like.dtype else []


def _nothing_added(node: ir.Node) -> list[ir.Node]:
    """PyTorch puts an Expand before each Tile, and in older opsets a Pad before each AveragePool, needed or not."""
    shape, build = dims(node.inputs[0]), Builder(node)
    pads = setting(node, "pads", 1) if node.op_type == "Pad" else []
    if shape is None or shape != dims(node.outputs[0]) or pads is None or any(pads):
        return []
    if len(given := activations(node)) > 1 and node.graph and len({*map(batches(node.graph).get, given)}) > 1:
        return []  # one row, repeated for those of another input
    return build.finish(build.op("Identity", node.inputs[0]))


def _padded_average(node: ir.Node) -> list[ir.Node]:
    """That Pad's zeros count towards the mean."""
    pad = node.inputs[0].producer() if node.inputs[0] else None
    if not pad or op_of(pad) != "Pad" or attribute(pad, "mode", "constant") != "constant" or len(pad.inputs) > 3:
        return []
    pads, fill, window = setting(pad, "pads", 1), setting(pad, "value", 2, 0), attribute(node, "kernel_shape")
    own = any(attribute(node, "pads", ())) or attribute(node, "auto_pad", "NOTSET") != "NOTSET"
    if own or attribute(node, "ceil_mode") or pads is None or fill is None or np.any(fill):
        return []
    sides = np.reshape(pads, (2, -1))
    if sides[:, :2].any() or sides.min() < 0 or (sides[:, 2:] >= window).any():
        return []
    build, padding = Builder(node), {"pads": sides[:, 2:].ravel().tolist(), "count_include_pad": 1}
    return build.finish(build.op("AveragePool", pad.inputs[0], **{**node.attributes, **padding}))


def _repeated_channels(node: ir.Node) -> list[ir.Node]:
    """`x.repeat(1, 2, 1, 1)` is the Concat that an epilogue takes as its shortcut."""
    repeats = setting(node, "repeats", 1) or []
    axes = [axis for axis, count in enumerate(repeats) if count != 1]
    if axes not in ([1], [len(repeats) - 1]) or not axes[0] or not 1 < repeats[axes[0]] <= MAX_INPUTS:
        return []
    build = Builder(node)
    return build.finish(build.op("Concat", *[node.inputs[0]] * repeats[axes[0]], axis=axes[0]))


def _unflattened_product(node: ir.Node) -> list[ir.Node]:
    """TensorFlow's Dense makes rows of all axes but the last, multiplies them, and restores those axes."""
    result = node.inputs[0]
    product = result.producer() if result else None
    if not result or not product or op_of(product) != "MatMul" or len(result.uses()) > 1 or result.is_graph_output():
        return []
    rows, weights = product.inputs
    flatten = rows.producer() if rows else None
    if not flatten or op_of(flatten) not in ("Flatten", "Reshape") or constant(weights) is None:
        return []
    before, after = dims(flatten.inputs[0]), dims(node.outputs[0])
    if not before or not after or before[:-1] != after[:-1] or dims(weights) != (before[-1], after[-1]):
        return []
    if (dims(rows) or ())[-1:] != before[-1:]:
        return []
    build = Builder(node)
    (whole,) = build.finish(build.op("MatMul", flatten.inputs[0], weights))
    whole.name = product.name
    return [whole]


def _taken_branch(node: ir.Node) -> list[ir.Node]:
    """PyTorch's `squeeze(axis)` is an If on that axis's size. With the size known, it is one node."""
    condition = constant(node.inputs[0])
    if condition is None or len(node.outputs) > 1:
        return []
    branch = attribute(node, "then_branch" if condition.all() else "else_branch")
    nodes = [inner for inner in branch if op_of(inner) != "Constant"]
    if len(nodes) != 1 or op_of(nodes[0]) not in RESHAPES or nodes[0].outputs[0] is not branch.outputs[0]:
        return []
    operands = [
        stored.numpy() if value and (stored := ir.convenience.get_const_tensor(value)) is not None else value
        for value in nodes[0].inputs
    ]
    build = Builder(node)
    return build.finish(build.op(nodes[0].op_type, *operands, **nodes[0].attributes))


def _overwritten_fill(node: ir.Node) -> list[ir.Node]:
    """`y = x.new(x.size()); y[x >= 0] = 1; y[x < 0] = -1` exports whatever y's memory held, though none is read."""
    mask, chosen, earlier = node.inputs
    first = earlier.producer() if earlier else None
    if not mask or not first or op_of(first) != "Where" or constant(first.inputs[2]) is None:
        return []
    (one, orders), (other, more_orders) = _comparison(first.inputs[0]), _comparison(mask)
    if one != other or orders | more_orders != set("<=>") or first.outputs[0].shape != mask.shape:
        return []
    build = Builder(node)
    return build.finish(build.op("Where", mask, chosen, first.inputs[1]))


def _comparison(mask: ir.Value | None) -> tuple[list[object], set[str]]:
    """What a mask compares, and the orders of the two for which it holds."""
    negated = False
    while mask and (node := mask.producer()):
        if op_of(node) in _ORDERS:
            operands = [x if (array := constant(x)) is None else array.tolist() for x in node.inputs]
            return list(operands), set(_ORDERS[node.op_type]) ^ set("<=>" * negated)
        if op_of(node) not in ("Not", "Cast") or mask.dtype != ir.DataType.BOOL:
            break
        mask, negated = node.inputs[0], negated ^ (node.op_type == "Not")
    return [], set()


_RULES: dict[str, Callable[[ir.Node], list[ir.Node]]] = {
    "AveragePool": _padded_average,
    "CastLike": _cast,
    "Einsum": einsum.lower,
    "Expand": _nothing_added,
    "If": _taken_branch,
    "Pad": _nothing_added,
    "Reshape": _unflattened_product,
    "Tile": _repeated_channels,
    "Where": _overwritten_fill,
}

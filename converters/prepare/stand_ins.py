"""Plainer nodes that compute exactly what a node does, where the nodes around it show as much."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph import RESHAPES, Builder, activations, attribute, constant, dims, lengths, op_of, setting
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


def _restored_axes(node: ir.Node) -> list[ir.Node]:
    """`x.flatten(1).mean(1).view(-1, 1, 1, 1)` passes through a tensor of the batch alone, which is no image."""
    means, shape = node.inputs[0], dims(node.outputs[0])
    reduce = means.producer() if means else None
    if not means or not reduce or op_of(reduce) not in ("ReduceMean", "ReduceSum") or not shape or len(shape) < 2:
        return []
    before = dims(reduce.inputs[0]) or ()
    axes = sorted(axis % max(len(before), 1) for axis in setting(reduce, "axes", 1) or ())
    if (
        axes != list(range(1, len(before)))
        or dims(means) != shape[:1]
        or len(means.uses()) > 1
        or means.is_graph_output()
    ):
        return []
    reduce.attributes["keepdims"] = ir.AttrInt64("keepdims", 1)
    means.shape, build = lengths.shape_of([shape[0], *[1] * len(axes)]), Builder(node)
    return build.finish(build.op("Reshape", means, np.array([-1, *shape[1:]], np.int64)))


def _chained_reduction(node: ir.Node) -> list[ir.Node]:
    """`x.mean(3).mean(2)` is one mean."""
    inner, before, after = node.inputs[0] and node.inputs[0].producer(), dims(node.inputs[0]), dims(node.outputs[0])
    if not inner or op_of(inner) != node.op_type or not before or not after or not node.graph:
        return []
    shape, first, second = dims(inner.inputs[0]), setting(inner, "axes", 1), setting(node, "axes", 1)
    keeps = {attribute(own, "keepdims", 1) for own in (inner, node)}
    if not shape or not first or not second or len(keeps) > 1 or len(inner.outputs[0].uses()) > 1:
        return []
    gone = {axis % len(shape) for axis in first}
    left = [axis for axis in range(len(shape)) if 1 in keeps or axis not in gone]
    axes, build = sorted(gone | {left[axis] for axis in second}), Builder(node)
    if len(node.inputs) > 1:
        return build.finish(build.op(node.op_type, inner.inputs[0], np.array(axes, np.int64), **node.attributes))
    return build.finish(build.op(node.op_type, inner.inputs[0], **{**node.attributes, "axes": axes}))


def _expanded_factor(node: ir.Node) -> list[ir.Node]:
    """`x * gate.expand_as(x)` is broadcast anyway."""
    for x, factor in (node.inputs, node.inputs[::-1]):
        expand = factor.producer() if factor else None
        if expand and op_of(expand) == "Expand" and (shape := dims(x)) and shape == dims(factor):
            small = dims(expand.inputs[0]) or ()
            if len(small) == len(shape) and small[0] == shape[0] and constant(expand.inputs[0]) is None:
                build = Builder(node)
                return build.finish(build.op("Mul", x, expand.inputs[0]))
    return []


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
    "Mul": _expanded_factor,
    "Pad": _nothing_added,
    "ReduceMean": _chained_reduction,
    "ReduceSum": _chained_reduction,
    "Reshape": lambda node: _unflattened_product(node) or _restored_axes(node),
    "Tile": _repeated_channels,
    "Unsqueeze": _restored_axes,
    "Where": _overwritten_fill,
}

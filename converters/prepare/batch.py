"""The batch axis: proving that a graph treats each row alone, so that a fixed batch may vary.

Each tensor has one axis that holds the rows, one after the other, and a row may take several of its places: attention
moves that axis from the front for a while, and `x.reshape(-1, features)` merges it with the next.
"""

import math
import re

import numpy as np
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import attribute, constant, dims, lengths, op_of, reads, setting, varies
from bnnrt.core.layers import Array

BATCH_NAME = "batch name"  # a key of an input's `meta`
HOLDS_BATCH = "holds batch"  # one of a tensor that is computed from shapes, where other axes vary too

_PER_SAMPLE = frozenset(
    """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LpPool LRN MaxPool SpaceToDepth""".split()  # noqa: SIM905
)
_DEFAULT_AXIS = {"ArgMax": 0, "ArgMin": 0} | dict.fromkeys(
    ["Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "RMSNormalization", "Softmax", "TopK"], -1
)
_COPIES = frozenset({"Dropout", "Identity"})
_SHAPE_OPERANDS = {"Expand": 1, "Reshape": 1, "Resize": 3}
_NO_END = 10**9  # tf2onnx ends `x[:]` here, and PyTorch later


def batches(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """For each tensor that depends on a varying batch, the first one whose rows it shares.

    Inputs share their rows if their first axes have one name. Where two batches meet, either may be a single row that
    is broadcast, so a new one begins.
    """
    named: dict[object, ir.Value] = {}
    firsts = {
        value: named.setdefault(value.meta.get(BATCH_NAME) or value, value)
        for value in graph.inputs
        if varies((dims(value) or (0,))[0])
    }
    for node in graph:
        if met := {firsts[value] for value in reads(node) if value in firsts}:
            firsts.update(dict.fromkeys(node.outputs, met.pop() if len(met) == 1 else node.outputs[0]))
    return firsts


def common_batch(graph: ir.Graph) -> int | None:
    """The batch of a graph in which row i of every tensor depends only on row i of the inputs."""
    batches = {(dims(value) or (None,))[0] for value in (*graph.inputs, *graph.outputs)}
    batch = batches.pop()
    if batches or not batch:
        return None
    axes = _row_axes(graph, batch)
    return batch if axes and all(axes.get(value) == 0 for value in graph.outputs) else None


def free_batch(graph: ir.Graph, batch: int) -> None:
    """Lets the fixed batch of such a graph vary."""
    axes = _row_axes(graph, batch)
    for value in graph.inputs:
        value.meta[BATCH_NAME] = "batch"
    for value, axis in axes.items():
        sizes = list(dims(value) or ())
        sizes[axis] = sizes[axis] // batch * graphs.ANY_BATCH
        value.shape = lengths.shape_of(sizes)
    for node in list(filter(graphs.activations, graph)):
        op, build, x, shape = op_of(node), graphs.Builder(node), node.inputs[0], dims(node.outputs[0]) or ()
        if op in graphs.RESHAPES - _COPIES and (target := graphs.reshape_target(dims(x) or (), shape)) is not None:
            build.finish(build.op("Reshape", x, target))
        elif op == "Expand":
            sizes = [1 if isinstance(size, lengths.Length) else size for size in shape[1:]]
            build.finish(build.op("Expand", x, np.array([1, *sizes], np.int64)))
        elif op == "Resize" and graphs.input_at(node, 3):  # its sizes name the batch
            build.finish(build.op("Resize", *node.inputs[:2], *_any_batch_sizes(node, build), **node.attributes))


def _any_batch_sizes(node: ir.Node, build: graphs.Builder) -> list[ir.Value | Array | None]:
    """A Resize's scales and sizes. Only whole factors are sure to give the same sizes and coordinates."""
    before, after = (np.array(dims(value), np.int64) for value in (node.inputs[0], node.outputs[0]))
    if not (after % before).any() and not lengths.count(dims(node.inputs[0]) or ()):
        return [(after // before).astype(np.float32)]
    rows = build.op("Gather", build.op("Shape", node.inputs[0]), np.zeros(1, np.int64))
    return [node.inputs[2], build.op("Concat", rows, after[1:], axis=0)]


def _row_axes(graph: ir.Graph, batch: int) -> dict[ir.Value, int]:
    """Nothing, if some node may mix rows."""
    axes = dict.fromkeys(graph.inputs, 0)
    rowless = _rowless(graph) if batch == graphs.ANY_BATCH else set()
    for node in (node for node in graph if constant(node.outputs[0]) is None and node.outputs[0] not in rowless):
        given = [value for value in graphs.activations(node) if value not in rowless]
        if not all(_serves_all_rows(node, value) for value in rowless.intersection(node.inputs)):
            return {}
        used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
        if not given or not used or not all(map(dims, (*given, *used))):
            return {}
        places = {(axes[value], (dims(value) or ())[axes[value]]) for value in given}
        axis, size = places.pop()
        if places or (found := _moved_axis(node, given, used, axis, batch)) is None:
            return {}
        if op_of(node) not in graphs.RESHAPES and any((dims(value) or ())[found:][:1] != (size,) for value in used):
            return {}
        axes.update(dict.fromkeys(used, found))
    return axes


def _rowless(graph: ir.Graph) -> set[ir.Value]:
    """Shapes, and what is computed from constants and from other sizes than the batch, as a table of positions is."""
    shapes: set[ir.Value] = set()
    shared: set[ir.Value] = set()
    for node in graph:
        given = [value for value in reads(node) if constant(value) is None]
        if given and all(value in shared for value in given) and not op_of(node).startswith(graphs.RANDOM):
            shared.update(node.outputs)
        for value in (value for value in node.outputs if HOLDS_BATCH in value.meta):
            (shapes if value.meta[HOLDS_BATCH] else shared).add(value)
    return shapes | shared


def _serves_all_rows(node: ir.Node, value: ir.Value) -> bool:
    if op_of(node) in _SHAPE_OPERANDS:
        return graphs.input_at(node, _SHAPE_OPERANDS[node.op_type]) is value
    own, rank = dims(value), len(dims(node.outputs[0]) or ())
    alike = own is not None and (len(own) < rank or own[0] == 1)
    return graphs.is_elementwise(node) and alike and not value.meta.get(HOLDS_BATCH)


def _moved_axis(node: ir.Node, given: list[ir.Value], used: list[ir.Value], axis: int, batch: int) -> int | None:
    """Where the rows are in the node's results. Our layers need them first, so elsewhere they may only be moved."""
    op, before, after = op_of(node), dims(given[0]) or (), dims(used[0]) or ()
    rank = len(before)
    if op in graphs.REARRANGEMENTS and given == [node.inputs[0]] and (op == "Split" or used == [node.outputs[0]]):
        if op == "Transpose":
            return list(attribute(node, "perm", range(rank)[::-1])).index(axis)
        if op in graphs.RESHAPES:
            outer = math.prod(before[:axis])
            if op == "Reshape" and batch != graphs.ANY_BATCH and not _may_be_freed(before, after, axis):
                return None
            return next(
                (i for i, size in enumerate(after) if math.prod(after[:i]) == outer and size % batch == 0), None
            )
        if op == "Slice":
            return None if cut(node, axis, rank) != 1 else axis
        along = attribute(node, "axis", 0) % rank
        return None if along == axis else axis + (len(after) - rank) * (along < axis)
    return 0 if axis == 0 and _treats_rows_alone(node, given, used) else None


def _may_be_freed(before: tuple[int, ...], after: tuple[int, ...], axis: int) -> bool:
    """A Reshape can leave only one size open, so beside a Length the batch must be copied."""
    return not lengths.count(after) or (axis == 0 and before[0] == after[0])


def cut(node: ir.Node, axis: int, rank: int) -> int | None:
    """A Slice's step along an axis, or None if it also crops that at some size."""
    starts, ends = setting(node, "starts", 1), setting(node, "ends", 2)
    axes, strides = setting(node, "axes", 3, range(len(starts))), setting(node, "steps", 4, [1] * len(starts))
    cuts = {along % rank: own for along, *own in zip(axes, starts, ends, strides, strict=True)}
    start, end, step = cuts.get(axis, (0, _NO_END, 1))
    return None if start or end < _NO_END else step


def _treats_rows_alone(node: ir.Node, given: list[ir.Value], used: list[ir.Value]) -> bool:
    """For a node whose tensors all have their rows first, and as many of them."""
    op, ranks = op_of(node), [len(dims(value) or ()) for value in (*given, *used)]
    rank, same_rank = ranks[0], len(set(ranks)) == 1

    def spares_batch(axes: list[int] | None) -> bool:
        return bool(axes) and all(axis % rank for axis in axes or ())

    def shared_by_rows(value: ir.Value | None) -> bool:
        array = constant(value)
        return array is None or array.ndim < ranks[-1] or len(array) == 1

    if graphs.is_elementwise(node):
        return same_rank and all(map(shared_by_rows, node.inputs))
    if op == "Concat":
        return len(given) == len(node.inputs) and spares_batch([attribute(node, "axis")])
    if op == "MatMul" and len(given) == 2:
        return same_rank and rank > 2
    if op == "Einsum" and len(given) == len(node.inputs):
        terms = re.split(",|->", attribute(node, "equation").replace(" ", ""))
        return len(terms) > len(given) and all(term.rfind(terms[0][:1]) == 0 for term in terms)
    if op == "Gather" and given == [node.inputs[1]]:  # an embedding
        return attribute(node, "axis", 0) == 0
    if given != [node.inputs[0]]:
        return False
    if op in _PER_SAMPLE:
        return used == [node.outputs[0]] and not attribute(node, "training_mode")
    if op in _DEFAULT_AXIS:
        return spares_batch([attribute(node, "axis", _DEFAULT_AXIS[op])])
    if op.startswith("Reduce"):
        return spares_batch(setting(node, "axes", 1))
    match op:
        case "Gemm":
            return not attribute(node, "transA") and shared_by_rows(graphs.input_at(node, 2))
        case "MatMul":
            return rank > 1 and len(dims(node.inputs[1]) or ()) == 2
        case "Pad":
            pads, axes = setting(node, "pads", 1), setting(node, "axes", 3)
            return spares_batch(axes) if axes else pads[0] == pads[rank] == 0
        case "Resize" | "Upsample":
            return _resizes_rows_alone(node)
    return op in ("Expand", "Tile") and same_rank


def _resizes_rows_alone(node: ir.Node) -> bool:
    crops = attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or attribute(node, "axes") or attribute(node, "keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    return bool(graphs.input_at(node, 3)) or setting(node, "scales", min(max(len(node.inputs) - 1, 1), 2))[0] == 1

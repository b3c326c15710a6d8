"""The batch axis: proving that a graph treats each row alone, so that a fixed batch may vary."""

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graphs import (
    ELEMENTWISE,
    RESHAPES,
    Builder,
    activations,
    attribute,
    constant,
    dims,
    input_at,
    op_of,
    setting,
)

# Shapes are inferred with this prime in place of a batch that varies, so a size depends on the batch if it divides it.
ANY_BATCH = 1_000_003

_PER_SAMPLE = frozenset(
    """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LpPool LRN MaxPool SpaceToDepth""".split()  # noqa: SIM905
)
_DEFAULT_AXIS = {"ArgMax": 0, "ArgMin": 0, "Gather": 0, "Split": 0} | dict.fromkeys(
    ["Hardmax", "LayerNormalization", "LogSoftmax", "LpNormalization", "Softmax", "TopK"], -1
)


def varies(size: int) -> bool:
    return size != 0 and size % ANY_BATCH == 0


def common_batch(graph: ir.Graph) -> int | None:
    """The batch of a graph in which row i of every tensor depends only on row i of the inputs."""
    batches = {(dims(value) or (None,))[0] for value in (*graph.inputs, *graph.outputs)}
    batch = batches.pop()
    constant_output = any(value.const_value is not None for value in graph.outputs)
    if batches or not batch or constant_output:
        return None
    return batch if all(_treats_rows_alone(node, batch) for node in graph) else None


def free_batch(graph: ir.Graph) -> None:
    """Lets the fixed batch of such a graph vary."""
    for node in list(graph):
        if op_of(node) == "Reshape" or (op_of(node) == "Squeeze" and setting(node, "axes", 1) is None):
            build, shape = Builder(node), dims(node.outputs[0])
            assert shape
            build.finish(build.op("Reshape", node.inputs[0], np.array([-1, *shape[1:]], np.int64)))
    for value in (*graph.inputs, *(value for node in graph for value in node.outputs)):
        if shape := dims(value):
            value.shape = ir.Shape([ANY_BATCH, *shape[1:]])


def _treats_rows_alone(node: ir.Node, batch: int) -> bool:
    op, given = op_of(node), activations(node)
    used = [value for value in node.outputs if value.uses() or value.is_graph_output()]
    shapes = [dims(value) for value in (*given, *used)]
    if not given or not all(shape and shape[0] == batch for shape in shapes):
        return False
    rank, out_rank = len(shapes[0] or ()), len(shapes[-1] or ())
    same_rank = all(len(shape or ()) == rank for shape in shapes)

    def spares_batch(axes: list[int] | None, rank: int = rank) -> bool:
        return bool(axes) and all(axis % rank for axis in axes or ())

    def shared_by_rows(value: ir.Value | None) -> bool:
        array = constant(value)
        return array is None or array.ndim < out_rank or len(array) == 1

    if op in ELEMENTWISE:
        return same_rank and all(map(shared_by_rows, node.inputs))
    if op == "Concat":
        return len(given) == len(node.inputs) and spares_batch([attribute(node, "axis")])
    if op == "MatMul" and len(given) == 2:
        return same_rank and rank > 2
    if given != [node.inputs[0]]:
        return False
    if op in _PER_SAMPLE or op in ("Dropout", "Identity"):
        return used == [node.outputs[0]] and not attribute(node, "training_mode")
    if op in _DEFAULT_AXIS:
        return spares_batch([attribute(node, "axis", _DEFAULT_AXIS[op])])
    if op.startswith("Reduce"):
        return spares_batch(setting(node, "axes", 1))
    match op:
        case "Gemm":
            return not attribute(node, "transA") and shared_by_rows(input_at(node, 2))
        case "MatMul":
            return rank > 1 and len(dims(node.inputs[1]) or ()) == 2
        case "Flatten":
            return attribute(node, "axis", 1) in (1, 1 - rank)
        case "Squeeze" | "Unsqueeze":
            axes = setting(node, "axes", 1)
            return axes is None or spares_batch(np.ravel(axes).tolist(), max(rank, out_rank))
        case "Transpose":
            return attribute(node, "perm", [rank - 1])[0] == 0
        case "Slice":
            return spares_batch(setting(node, "axes", 3))
        case "Pad":
            pads, axes = setting(node, "pads", 1), setting(node, "axes", 3)
            return spares_batch(axes) if axes else pads[0] == pads[rank] == 0
        case "Resize" | "Upsample":
            scales = constant(node.inputs[-1]) if len(node.inputs) in (2, 3) else None
            return scales is not None and len(scales) == rank and scales[0] == 1
    return op in RESHAPES

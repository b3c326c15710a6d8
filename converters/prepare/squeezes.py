"""`x.squeeze()` takes the batch axis too when there is one row, and our layers need that axis.

So the axis stays, wherever the nodes after it then compute the same numbers, and only the outputs lose it.
"""

import numpy as np
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import attribute, constant, dims, lengths, op_of, reads, setting, varies

SQUEEZED = "squeezed"  # a key of an output's `meta`


def keep_batch(graph: ir.Graph) -> None:
    """Shapes must have been inferred. Where the axis cannot stay they are forgotten, which leaves all to the host."""
    for node in list(graph):
        bare = op_of(node) == "Squeeze" and graphs.input_at(node, 1) is None and not attribute(node, "axes")
        if not bare or graphs.ANY_BATCH not in (shape := dims(node.outputs[0]) or ()):
            continue
        outputs = (
            None if any(map(varies, shape[1:])) or lengths.count(shape) else _outputs_without_batch(node.outputs[0])
        )
        if outputs is None:
            for value in graphs.downstream(graph, node.outputs):
                value.shape = None
            continue
        names, build = {value.name for value in outputs}, graphs.Builder(node)
        reshape = build.op("Reshape", node.inputs[0], np.array([-1, *shape[1:]], np.int64))
        build.finish(reshape)
        for value in graph.outputs:
            if value.name in names:
                value.meta[SQUEEZED] = True


def _outputs_without_batch(squeezed: ir.Value) -> list[ir.Value] | None:
    """None, if some node would compute other numbers with the axis than without."""
    assert isinstance(squeezed.graph, ir.Graph)
    thin = {squeezed}
    for node in squeezed.graph:
        if thin.intersection(reads(node)):
            if (stays_thin := _stays_thin(node, thin)) is None:
                return None
            thin.update(node.outputs[:stays_thin])
    outputs = [value for value in squeezed.graph.outputs if value in thin]
    return None if any(1 in (dims(value) or (1,)) for value in outputs) else outputs


def _stays_thin(node: ir.Node, thin: set[ir.Value]) -> bool | None:
    """Whether the result lacks the axis too. False also where the source cannot run one row, as anything then does."""
    op, rank = op_of(node), len(dims(node.outputs[0]) or ())
    others = [value for value in reads(node) if value not in thin]
    if graphs.is_elementwise(node) or op in ("Identity", "Dropout"):
        if any(len(dims(value) or ()) < rank for value in thin.intersection(node.inputs)):
            return None
        return all(len(dims(value) or ()) < rank for value in others)
    if op in ("Gemm", "BatchNormalization", "Conv"):
        return False
    if node.inputs[0] not in thin or any(constant(value) is None for value in others):
        return None
    if op == "MatMul":
        return True if others and len(dims(others[0]) or ()) == 2 else None
    if op == "Reshape":
        return False if 0 not in (setting(node, "shape", 1) or [0]) else None
    if op in ("Softmax", "LogSoftmax", "LayerNormalization", "ArgMax"):
        axis = attribute(node, "axis", 0 if op == "ArgMax" else -1)
        return True if -rank < axis < 0 or (op == "ArgMax" and axis == -1) else False if axis == rank - 1 > 0 else None
    return None

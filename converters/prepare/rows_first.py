"""Sequence-first layouts. Our layers need the batch first, so what treats each token alone is computed that way.

Each such node is put between two Transposes, most of which then cancel.
"""

import numpy as np
import onnx_ir as ir

from bnnrt.converters import graph as graphs
from bnnrt.converters.graph import ANY_BATCH, activations, attribute, constant, dims, op_of, setting, varies
from bnnrt.converters.prepare.moves import has_sure_shape
from bnnrt.core.layers import Array

SOURCE_RESULT = "source result"  # a key of the `meta` of such a node: the name that its second Transpose took

_SWAP = [1, 0, 2]
_OVER_AN_AXIS = ("LayerNormalization", "RMSNormalization")


def respell(graph: ir.Graph) -> list[str]:
    """Returns the results of the products among them. Without one, nothing changes."""
    found = list(filter(_treats_tokens_alone, graph))
    products = [str(node.outputs[0].name) for node in found if node.op_type == "MatMul"]
    for node in found if products else ():
        build, name = graphs.Builder(node), node.name
        inputs = [_turned(value, build) for value in node.inputs]
        turned = build.op(node.op_type, *inputs, **node.attributes)
        *_, computing, _ = build.finish(build.op("Transpose", turned, perm=_SWAP))
        computing.name, computing.meta[SOURCE_RESULT] = name, node.outputs[0].name  # for the report and the options
    return products


def _is_sequence_first(value: ir.Value) -> bool:
    shape = dims(value) or ()
    return has_sure_shape(value) and len(shape) == 3 and shape[1] == ANY_BATCH and not any(map(varies, shape[::2]))


def _treats_tokens_alone(node: ir.Node) -> bool:
    op, given = op_of(node), activations(node)
    if len(node.outputs) > 1 or not given or not _is_sequence_first(node.outputs[0]):
        return False
    if graphs.is_elementwise(node):
        return all(len(dims(value) or ()) == 3 for value in given)
    if given != [node.inputs[0]] or not _is_sequence_first(given[0]):
        return False
    if op in _OVER_AN_AXIS:
        return attribute(node, "axis", -1) in (-1, 2) and all(len(dims(own) or ()) < 2 for own in node.inputs[1:])
    if op.startswith("Reduce"):
        return list(setting(node, "axes", 1) or ()) in ([-1], [2])
    return op == "MatMul" and len(dims(node.inputs[1]) or ()) == 2


def _turned(value: ir.Value | None, build: graphs.Builder) -> ir.Value | Array | None:
    """Weights, and constants of fewer axes than the tokens', stay as they are."""
    if value is None or len(dims(value) or ()) < 3:
        return value
    array = constant(value)
    return build.op("Transpose", value, perm=_SWAP) if array is None else np.ascontiguousarray(array.transpose(_SWAP))

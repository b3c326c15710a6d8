"""The types and shapes of one node's results."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx import helper, shape_inference

from bnnrt.converters.graph import attribute, lengths, op_of, reads, subgraphs
from bnnrt.core.errors import BnnrtError, one_line
from bnnrt.core.layers import Array

# Before this opset, ONNX counts a pool's last window even if it starts in the padding. No runtime does.
_TRUE_CEIL_MODE = 22


def infer(node: ir.Node, known: Mapping[str, Array], opset: int) -> dict[str, onnx.TypeProto]:
    """`known` holds the inputs whose values may decide a shape. What cannot be inferred is left out.

    A node that does not take its inputs stays as it is, and the host will say what is wrong with it.
    """
    return infer_at(0, node, known, opset) or {}


def infer_at(probe: int, node: ir.Node, known: Mapping[str, Array], opset: int) -> dict[str, onnx.TypeProto] | None:
    """None, if the node does not take its inputs at that probe."""
    given = {str(value.name): value for value in reads(node) if value.graph is node.graph}
    if not op_of(node) or any(value.type is None for value in given.values()):
        return {}
    types = {name: _type_at(value, probe) for name, value in given.items()}
    data = {name: onnx.numpy_helper.from_array(array, name) for name, array in known.items()}
    try:
        version = max(opset, _TRUE_CEIL_MODE) if attribute(node, "ceil_mode") else opset
        schema = onnx.defs.get_schema(node.op_type, version)
        if schema.has_type_and_shape_inference_function and not subgraphs(node):
            return shape_inference.infer_node_outputs(schema, ir.to_proto(node), types, data)
        # Only a whole model's inference looks into subgraphs, and into ops that are defined by a function.
        inputs = [helper.make_value_info(name, type_) for name, type_ in types.items()]
        graph = helper.make_graph([ir.to_proto(node)], "node", inputs, [], list(data.values()))
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])
        return {info.name: info.type for info in shape_inference.infer_shapes(model).graph.value_info}
    except onnx.checker.ValidationError as error:
        raise BnnrtError(f"{node.op_type} {node.name!r} is not a valid node: {one_line(error)}") from error
    except onnx.defs.SchemaError:
        return {}
    except shape_inference.InferenceError:
        return None


def _type_at(value: ir.Value, probe: int) -> onnx.TypeProto:
    proto = ir.serde.serialize_value(value).type
    for axis, size in zip(proto.tensor_type.shape.dim, lengths.sizes_in(value.shape), strict=False):
        if size is not None:
            axis.dim_value = lengths.at(size, probe)
    return proto

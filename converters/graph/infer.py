"""The types and shapes of one node's results."""

from collections.abc import Mapping

import onnx
import onnx_ir as ir
from onnx import helper, shape_inference

from bnnrt.converters.graph import attribute, op_of, reads, subgraphs
from bnnrt.core.errors import BnnrtError, one_line
from bnnrt.core.layers import Array

# Before this opset, ONNX counts a pool's last window even if it starts in the padding. No runtime does.
_TRUE_CEIL_MODE = 22


def infer(node: ir.Node, known: Mapping[str, Array], opset: int) -> dict[str, onnx.TypeProto]:
    """`known` holds the inputs whose values may decide a shape. What cannot be inferred is left out."""
    given = {str(value.name): value for value in reads(node) if value.graph is node.graph}
    if not op_of(node) or any(value.type is None for value in given.values()):
        return {}
    types = {name: ir.serde.serialize_value(value).type for name, value in given.items()}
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
    except (onnx.defs.SchemaError, shape_inference.InferenceError):
        return {}  # the node stays as it is, and the host will say what is wrong with it

"""Runs single nodes in ONNX Runtime, so that constants and thresholds round exactly as they do in the source."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array
from bnnrt.core.sessions import onnxruntime

_NIBBLES = {"int4": (-8, 7), "uint4": (0, 15)}


class CannotEvaluate(Exception):
    """ONNX Runtime has no kernel for the node, or rejects its inputs."""


def evaluate(node: ir.Node, inputs: Sequence[Array | None], opset: int) -> list[Array]:
    attributes = tuple(ir.to_proto(attribute).SerializeToString() for attribute in node.attributes.values())
    nibbles = [x.dtype.name for x in inputs if x is not None and x.dtype.name.endswith("int4")]
    if nibbles and node.op_type in ("QuantizeLinear", "DequantizeLinear"):  # a session takes no array of those
        inputs = [x.astype(np.int8) if x is not None and x.dtype.name in nibbles else x for x in inputs]
        (result,) = evaluate(node, inputs, opset)
        return [result.clip(*_NIBBLES[nibbles[0]]) if node.op_type == "QuantizeLinear" else result]
    types = tuple(None if array is None else array.dtype for array in inputs)
    try:
        session = _session(node.op_type, attributes, types, len(node.outputs), opset)
        return session.run(None, {f"x{i}": np.asarray(x, order="C") for i, x in enumerate(inputs) if x is not None})
    except BnnrtError:
        raise
    except Exception as error:  # its exceptions share no other base
        raise CannotEvaluate(str(error)) from error


@functools.lru_cache(maxsize=512)
def _session(
    op_type: str, attributes: tuple[bytes, ...], types: tuple[np.dtype[Any] | None, ...], outputs: int, opset: int
) -> Any:
    names = ["" if dtype is None else f"x{i}" for i, dtype in enumerate(types)]
    node = helper.make_node(op_type, names, [f"y{i}" for i in range(outputs)])
    node.attribute.extend(map(onnx.AttributeProto.FromString, attributes))
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
        for name, dtype in zip(names, types, strict=True)
        if dtype is not None
    ]
    graph = helper.make_graph([node], op_type, inputs, [onnx.ValueInfoProto(name=name) for name in node.output])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    options = onnxruntime().SessionOptions()
    options.graph_optimization_level = onnxruntime().GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.enable_cpu_mem_arena, options.log_severity_level = 1, False, 4
    return onnxruntime().InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=False
    )

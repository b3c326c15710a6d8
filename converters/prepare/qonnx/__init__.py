"""Lowers QONNX's ops to standard ones of the model's opset, from 8 on. They mean what the qonnx package computes."""

from collections.abc import Callable

import onnx
import onnx_ir as ir

from bnnrt.converters.graph import op_of, subgraphs
from bnnrt.converters.prepare.qonnx import layers, quantisers
from bnnrt.converters.prepare.qonnx.builder import Lowering
from bnnrt.core.errors import BnnrtError

_GENERAL = ("qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas", "qonnx", "finn")
_CHANNELS_LAST = ("qonnx.custom_op.channels_last", "finn.custom_op.channels_last")
_HARDWARE = "finn.custom_op.fpgadataflow"  # how the names of such domains begin
DOMAINS = _GENERAL + _CHANNELS_LAST

# For each op, its lowering and how many inputs it may have.
_Rules = dict[str, tuple[Callable[[Lowering], ir.Value], tuple[int, ...]]]
_GENERAL_RULES: _Rules = {
    "BipolarQuant": (quantisers.bipolar, (2,)),
    "DebugMarker": (lambda build: build.op("Identity", build.x), (1,)),
    "FloatQuant": (quantisers.minifloat, (6,)),
    "Im2Col": (layers.patches, (1,)),
    "IntQuant": (quantisers.integer, (4,)),
    "MaxPoolNHWC": (layers.channels_last, (1,)),
    "MultiThreshold": (quantisers.multi_threshold, (2,)),
    "Quant": (quantisers.integer, (4,)),
    "QuantAvgPool2d": (layers.shifted_pool, (1,)),
    "Trunc": (quantisers.truncation, (5, 6)),
    "XnorPopcountMatMul": (layers.xnor_popcount, (2,)),
}
_CHANNELS_LAST_RULES: _Rules = {
    "BatchNormalization": (layers.channels_last, (5,)),
    "Conv": (layers.channels_last, (2, 3)),
    "MaxPool": (layers.channels_last, (1,)),
}


def is_quantiser(node: ir.Node) -> bool:
    """Whether the node is for `lower`, which refuses those that no host could run and it cannot lower."""
    return _is_qonnx(node) or _nested(node) is not None or _multiplies_patches(node)


def lower(node: ir.Node) -> list[ir.Node]:
    """The input's type and shape must have been inferred, and the parameters folded."""
    if inner := _nested(node):
        raise BnnrtError(f"QONNX's {inner.op_type} {inner.name!r} lies inside a {node.op_type}, which is not supported")
    if _multiplies_patches(node):
        build = Lowering(node)
        return build.finish(layers.product(build, build.operand(1)))
    if node.domain.startswith(_HARDWARE):
        raise BnnrtError(
            f"{node.op_type} {node.name!r} is one of FINN's hardware layers: convert the model from before that step"
        )
    rules = _CHANNELS_LAST_RULES if node.domain in _CHANNELS_LAST else _GENERAL_RULES
    if node.op_type not in rules:
        raise BnnrtError(
            f"{node.op_type} {node.name!r} is not supported: of {node.domain}, only {', '.join(rules)} are"
        )
    rule, counts = rules[node.op_type]
    if len(node.inputs) not in counts or None in node.inputs[: counts[0]] or len(node.outputs) != 1:
        raise BnnrtError(
            f"{node.op_type} {node.name!r} is not a valid node: it takes {' or '.join(map(str, counts))} inputs "
            "and has one output"
        )
    build = Lowering(node)
    return build.finish(rule(build))


def _is_qonnx(node: ir.Node) -> bool:
    if op_of(node) in _GENERAL_RULES:  # some exporters give no domain
        return not onnx.defs.has(node.op_type)
    return node.domain in DOMAINS or node.domain.startswith(_HARDWARE)


def _nested(node: ir.Node) -> ir.Node | None:
    return next((inner for graph in subgraphs(node) for inner in graph.all_nodes() if _is_qonnx(inner)), None)


def _multiplies_patches(node: ir.Node) -> bool:
    return op_of(node) == "MatMul" and layers.windows_of(node) is not None

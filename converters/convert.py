"""The converter's passes, in order: tidy, simplify, trace, classify, fuse."""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bnnrt import nodes
from bnnrt.converters import prepare, qonnx, slopes
from bnnrt.converters.batch import ANY_BATCH
from bnnrt.converters.classify import Classifier
from bnnrt.converters.fold import Folder
from bnnrt.converters.fuse import Fuser
from bnnrt.converters.graphs import LINEAR, activations, constant, dims, op_of
from bnnrt.converters.read import STORED_BYTES
from bnnrt.converters.record import Record
from bnnrt.converters.report import LOST_SIGN_HINT, LayerReport
from bnnrt.converters.source_runner import has_halves
from bnnrt.converters.squeezes import SQUEEZED
from bnnrt.converters.trace import Trace
from bnnrt.converters.views import sample_shape
from bnnrt.converters.weights import BinaryWeights, recognise
from bnnrt.converters.winograd import Picker, Rule
from bnnrt.converters.write import stamp_versions
from bnnrt.converters.zeros import zero_arrives
from bnnrt.errors import BnnrtError
from bnnrt.layers import Encoding

_INPUT_KINDS = {Encoding.SIGNS: "±1", Encoding.FLAGS: "{0, 1}", Encoding.TERNARY: "ternary"}


class Zero(enum.StrEnum):
    KEEP = "keep"  # but for those that are rounding accidents
    PLUS = "plus"
    EXACT = "exact"


@dataclass(frozen=True)
class Options:
    shapes: prepare.Shapes = field(default_factory=dict)
    zero: Zero = Zero.KEEP
    keep_float: tuple[str, ...] = ()
    winograd: Rule = Rule.AUTO

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Options":
        """As a record or a manifest holds them."""
        return cls(fields["shapes"], Zero(fields["zero"]), tuple(fields["keep_float"]), Rule(fields["winograd"]))


def is_converted(model: ir.Model) -> bool:
    return Record.of(model) is not None or any(node.domain == nodes.DOMAIN for node in model.graph)


def runnable(source: ir.Model, shapes: prepare.Shapes) -> ir.Model:
    """The source as ONNX Runtime can time it. A QONNX model is simplified, and may get a batch that varies."""
    model = source.clone()
    prepare.tidy(model, shapes)
    if any(qonnx.is_quantiser(node) or op_of(node) == "Einsum" for node in model.graph):
        declared = _declared(model.graph)
        prepare.simplify(model)
        prepare.restore_shapes(model.graph, declared)
        stamp_versions(model)
        return model
    return as_written(source, shapes)


def as_written(source: ir.Model, shapes: prepare.Shapes, lowered: Collection[str] = ()) -> ir.Model:
    """The source with only QONNX and those ops lowered, which takes its constants to be evaluated."""
    model = source.clone()
    prepare.tidy(model, shapes)
    if any(qonnx.is_quantiser(node) or op_of(node) in lowered for node in model.graph):
        declared = _declared(model.graph)
        prepare.fold(model.graph, {"If", *lowered})  # no shape is known after an If
        prepare.restore_shapes(model.graph, declared)
    elif has_halves(model.graph):
        Folder(model.graph).run_on_constants()  # in one session it would compute the weights in float32
    stamp_versions(model)
    return model


def convert(source: ir.Model, options: Options, pick: Picker) -> ir.Model:
    model, squeezed = nodes.unsqueezed(source).clone(), nodes.squeezed_outputs(source.graph)
    graph, source_bytes = model.graph, source.meta.get(STORED_BYTES, 0)
    prepare.tidy(model, options.shapes)
    declared = _declared(graph)
    independent_rows = prepare.simplify(model)
    squeezed += [str(value.name) for value in graph.outputs if value.meta.get(SQUEEZED)]

    trace = Trace(graph)
    if slopes.respell(trace) or trace.misplaced:
        trace = Trace(graph, trace.misplaced)
    linears = [node for node in ir.traversal.RecursiveGraphIterator(graph) if op_of(node) in LINEAR]
    reasons = {node: _why_untraced(node, graph) for node in linears if node not in trace.tensors}
    kept = [trace.tensors[node] for node in _named(linears, options.keep_float) if node in trace.tensors]
    keeps_zero = {Zero.KEEP: zero_arrives(model.clone()), Zero.PLUS: None, Zero.EXACT: lambda _: True}[options.zero]
    classifier = Classifier(trace, kept, keeps_zero, pick)
    fuser = Fuser(trace, classifier)

    layers = [_describe(node, trace, classifier, fuser, reasons) for node in linears]
    notes = _notes(model, declared, classifier, layers, options)
    plus_signs = sorted({str(sign.value.name) for activation in fuser.activations for sign in activation.plus_signs})
    prepare.restore_shapes(graph, declared)
    nodes.add_squeezes(graph, squeezed)
    for node in graph:
        node.metadata_props.clear()  # exporters' stack traces, which can outweigh the packed weights
    graph.opset_imports[nodes.DOMAIN] = nodes.VERSION
    stamp_versions(model)
    Record(asdict(options), fuser.origins, plus_signs, layers, notes, source_bytes).store(model)
    model.metadata_props[nodes.INDEPENDENT_ROWS_KEY] = str(int(independent_rows))
    return model


def add_winograd(model: ir.Model, pick: Picker) -> ir.Model:
    """Converts a converted model's remaining float 3×3 layers. Our own nodes are, to this pass, like any others."""
    old = Record.of(model)
    if old is None or not any(layer.winograd and layer.op == "Conv" for layer in old.layers):
        return model
    options = Options.of(old.options)
    left = {name for node in model.graph if op_of(node) in LINEAR for name in (node.name, node.outputs[0].name)}
    result = convert(
        model, Options(zero=options.zero, keep_float=tuple(filter(left.__contains__, options.keep_float))), pick
    )
    new = Record.of(result)
    assert new
    result.metadata_props.update(model.metadata_props)
    changed = {layer.name: layer for layer in new.layers if layer.winograd or layer.op != layer.source_op}
    layers = [changed.get(layer.name, layer) for layer in old.layers]
    replace(old, origins=old.origins | new.origins, layers=layers).store(result)
    return result


def _declared(graph: ir.Graph) -> dict[str | None, ir.Shape | None]:
    return {value.name: value.shape for value in (*graph.outputs, *graph.inputs)}


def _named(linears: list[ir.Node], names: Sequence[str]) -> list[ir.Node]:
    by_name = {name: node for node in linears for name in (node.outputs[0].name, node.name)}
    for name in names:
        if name not in by_name:
            raise BnnrtError(f"--keep-float: no Conv, Gemm or MatMul is named {name!r}; `bnnrt convert` lists them")
    return [by_name[name] for name in names]


def _why_untraced(node: ir.Node, graph: ir.Graph) -> str:
    if node.graph is not graph:
        return "it lies inside an If, Loop or Scan"
    if node.op_type == "Einsum":
        return "it is not the product of a tensor and one constant matrix"
    if node.op_type == "ConvTranspose":
        return "transposed convolutions are not supported"
    if constant(node.inputs[0]) is not None:
        return "its weights are its first operand"
    if activations(node) != [node.inputs[0]]:
        return "its weights or bias are computed from the input"
    if sample_shape(node.inputs[0]) is None:
        return "the shape of its input is not known, or varies beyond the first axis"
    return "its geometry is not supported (three spatial axes, a transposed input, or weights that are no matrix)"


def _has_binary_weights(node: ir.Node) -> bool:
    """For a node whose geometry is not understood, so that any axis may be that of its output channels."""
    arrays = (array for array in map(constant, node.inputs[:2]) if array is not None)
    views = (np.moveaxis(array, axis, 0) for array in arrays for axis in range(array.ndim))
    return any(view.size > len(view) and isinstance(recognise(view), BinaryWeights) for view in views)


def _describe(
    node: ir.Node, trace: Trace, classifier: Classifier, fuser: Fuser, reasons: dict[ir.Node, str]
) -> LayerReport:
    name = node.name or str(node.outputs[0].name)
    if node in reasons:
        return LayerReport(name, node.op_type, node.op_type, reason=reasons[node], missed=_has_binary_weights(node))
    tensor = trace.tensors[node]
    product = classifier.products.get(tensor)
    fused = fuser.fused[tensor] if product else []
    if product and (activation := product.activation):
        kind = _INPUT_KINDS[activation.steps.encoding]
        return LayerReport(name, node.op_type, product.op.value, kind, fused, zero_is_plus=bool(activation.plus_signs))
    verdict = classifier.verdicts[tensor]
    op = product.op.value if product else node.op_type
    form, why = classifier.decisions.get(tensor, (None, None))
    return LayerReport(
        name, node.op_type, op, "float", fused, verdict.reason, verdict.missed, False, form and form.value, why
    )


def _notes(
    model: ir.Model,
    declared: dict[str | None, ir.Shape | None],
    classifier: Classifier,
    layers: list[LayerReport],
    options: Options,
) -> list[str]:
    notes = []
    if all(layer.reason for layer in layers):
        lost = model.producer_name in (None, "", "pytorch") and classifier.has_lost_signs()
        notes.append(LOST_SIGN_HINT if lost else "No layer is binary.")
    if count := sum(layer.zero_is_plus for layer in layers):
        why = (
            "as --zero plus asks"
            if options.zero == Zero.PLUS
            else "where it follows float arithmetic and is a rounding accident; --zero exact keeps it"
        )
        notes.append(f"Sign(0) is taken as +1 before {count} of the layers, {why}.")
    for value in model.graph.inputs[:1]:
        before, after = declared[value.name], dims(value)
        if before and after and isinstance(before[0], int):
            freed = after[0] == ANY_BATCH
            notes.append(
                f"The fixed batch of {before[0]} " + ("now varies." if freed else "stays: some node may mix rows.")
            )
    return notes

"""The converter's passes, in order: tidy, simplify, trace, classify, fuse."""

import enum
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import onnx_ir as ir

from bnnrt import nodes
from bnnrt.converters import prepare, qonnx
from bnnrt.converters.batch import ANY_BATCH
from bnnrt.converters.classify import Classifier
from bnnrt.converters.fuse import Fuser
from bnnrt.converters.graphs import LINEAR, activations, dims, op_of
from bnnrt.converters.read import STORED_BYTES
from bnnrt.converters.record import Record
from bnnrt.converters.report import LOST_SIGN_HINT, LayerReport
from bnnrt.converters.trace import Trace
from bnnrt.converters.views import sample_shape
from bnnrt.converters.write import stamp_versions
from bnnrt.converters.zeros import zero_arrives
from bnnrt.errors import BnnrtError
from bnnrt.layers import Encoding

_INPUT_KINDS = {Encoding.SIGNS: "±1", Encoding.FLAGS: "{0, 1}", Encoding.TERNARY: "ternary"}


class Zero(enum.StrEnum):
    KEEP = "keep"
    PLUS = "plus"


@dataclass(frozen=True)
class Options:
    shapes: prepare.Shapes = field(default_factory=dict)
    zero: Zero = Zero.KEEP
    keep_float: tuple[str, ...] = ()

    @classmethod
    def of(cls, record: Record) -> "Options":
        return cls(record.options["shapes"], Zero(record.options["zero"]), tuple(record.options["keep_float"]))


def is_converted(model: ir.Model) -> bool:
    return Record.of(model) is not None or any(node.domain == nodes.DOMAIN for node in model.graph)


def runnable(source: ir.Model, shapes: prepare.Shapes) -> ir.Model:
    """The source as ONNX Runtime can run it. Only QONNX needs more than tidying, and loses its constant nodes too."""
    model = source.clone()
    prepare.tidy(model, shapes)
    if any(map(qonnx.is_quantiser, model.graph)):
        declared = _declared(model.graph)
        prepare.simplify(model)
        prepare.restore_shapes(model.graph, declared)
    stamp_versions(model)
    return model


def convert(source: ir.Model, options: Options) -> ir.Model:
    model = source.clone()
    graph, source_bytes = model.graph, source.meta[STORED_BYTES]
    prepare.tidy(model, options.shapes)
    declared = _declared(graph)
    independent_rows = prepare.simplify(model)

    trace = Trace(graph)
    linears = [node for node in graph if op_of(node) in LINEAR]
    reasons = {node: _why_untraced(node) for node in linears if node not in trace.tensors}
    kept = [trace.tensors[node] for node in _named(linears, options.keep_float) if node in trace.tensors]
    classifier = Classifier(trace, kept, zero_arrives(model.clone()) if options.zero == Zero.KEEP else None)
    fuser = Fuser(trace, classifier)

    layers = [_describe(node, trace, classifier, fuser, reasons) for node in linears]
    notes = _notes(graph, declared, classifier, layers, options)
    plus_signs = sorted({str(sign.value.name) for activation in fuser.activations for sign in activation.plus_signs})
    prepare.restore_shapes(graph, declared)
    for node in graph:
        node.metadata_props.clear()  # exporters' stack traces, which can outweigh the packed weights
    graph.opset_imports[nodes.DOMAIN] = nodes.VERSION
    stamp_versions(model)
    Record(asdict(options), fuser.origins, plus_signs, layers, notes, source_bytes).store(model, independent_rows)
    return model


def _declared(graph: ir.Graph) -> dict[str | None, ir.Shape | None]:
    return {value.name: value.shape for value in (*graph.outputs, *graph.inputs)}


def _named(linears: list[ir.Node], names: Sequence[str]) -> list[ir.Node]:
    by_name = {name: node for node in linears for name in (node.outputs[0].name, node.name)}
    for name in names:
        if name not in by_name:
            raise BnnrtError(f"--keep-float: no Conv, Gemm or MatMul is named {name!r}; `bnnrt convert` lists them")
    return [by_name[name] for name in names]


def _why_untraced(node: ir.Node) -> str:
    if node.op_type == "ConvTranspose":
        return "transposed convolutions are not supported"
    if activations(node) != [node.inputs[0]]:
        return "its weights or bias are computed from the input"
    if sample_shape(node.inputs[0]) is None:
        return "the shape of its input is not known, or varies beyond the first axis"
    return "its geometry is not supported (three spatial axes, a transposed input, or stacked weights)"


def _describe(
    node: ir.Node, trace: Trace, classifier: Classifier, fuser: Fuser, reasons: dict[ir.Node, str]
) -> LayerReport:
    name = node.name or str(node.outputs[0].name)
    if node in reasons:
        return LayerReport(name, node.op_type, node.op_type, reason=reasons[node])
    tensor = trace.tensors[node]
    product, fused = classifier.products.get(tensor), fuser.fused.get(tensor, [])
    if product and (activation := product.activation):
        kind = _INPUT_KINDS[activation.steps.encoding]
        return LayerReport(name, node.op_type, product.op.value, kind, fused, zero_is_plus=bool(activation.plus_signs))
    verdict = classifier.verdicts[tensor]
    op = product.op.value if product else node.op_type
    return LayerReport(name, node.op_type, op, fused=fused, reason=verdict.reason, missed=verdict.missed)


def _notes(
    graph: ir.Graph,
    declared: dict[str | None, ir.Shape | None],
    classifier: Classifier,
    layers: list[LayerReport],
    options: Options,
) -> list[str]:
    notes = []
    if all(layer.reason for layer in layers):
        lost = any(verdict.binary_weights and verdict.missed for verdict in classifier.verdicts.values())
        notes.append(LOST_SIGN_HINT if lost else "No layer is binary, so none was converted.")
    if count := sum(layer.zero_is_plus for layer in layers):
        why = (
            "as --zero plus asks"
            if options.zero == Zero.PLUS
            else "where it follows float arithmetic and is a rounding accident"
        )
        notes.append(f"Sign(0) is taken as +1 before {count} of the layers, {why}.")
    for value in graph.inputs[:1]:
        before, after = declared[value.name], dims(value)
        if before and after and isinstance(before[0], int):
            freed = after[0] == ANY_BATCH
            notes.append(
                f"The fixed batch of {before[0]} " + ("now varies." if freed else "stays: some node may mix rows.")
            )
    return notes

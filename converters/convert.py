"""The converter's passes, in order: tidy, simplify, trace, classify, fuse."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from bnnrt.converters import prepare
from bnnrt.converters.explain import Explainer
from bnnrt.converters.fuse import Plan
from bnnrt.converters.graph import ANY_BATCH, LINEAR, activations, constant, dims, op_of
from bnnrt.converters.graph.write import stamp_versions
from bnnrt.converters.prepare.attention import SOURCE_OP, candidates
from bnnrt.converters.prepare.batch import common_batch
from bnnrt.converters.prepare.probes import sample_shapes
from bnnrt.converters.prepare.read import STORED_BYTES
from bnnrt.converters.prepare.rows_first import SOURCE_RESULT
from bnnrt.converters.prepare.squeezes import SQUEEZED
from bnnrt.converters.recognise import FLOAT_INPUT, KEPT_VERDICT, Classifier, curves, pixels, slopes
from bnnrt.converters.recognise.products import unpadded, upstream
from bnnrt.converters.recognise.weights import BinaryWeights, recognise
from bnnrt.converters.recognise.winograd import Picker, Rule
from bnnrt.converters.recognise.zeros import zero_arrives
from bnnrt.converters.record import Record
from bnnrt.converters.report import LOST_SIGN_HINT, LayerReport, Verdict
from bnnrt.converters.trace import UNKNOWN, Trace
from bnnrt.converters.trace.tensors import Linear
from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Array, Encoding, Op

_INPUT_KINDS = {Encoding.SIGNS: "±1", Encoding.FLAGS: "{0, 1}", Encoding.TERNARY: "ternary"}
_IN_SUBGRAPH = Verdict(
    "it lies inside an If, Loop or Scan",
    cure="Take it out of the If, Loop or Scan: export by tracing, which unrolls them.",
)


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


def convert(source: ir.Model, options: Options, pick: Picker) -> ir.Model:
    model, squeezed = nodes.unsqueezed(source).clone(), nodes.squeezed_outputs(source.graph)
    graph, source_bytes = model.graph, source.meta.get(STORED_BYTES, 0)
    prepare.tidy(model, options.shapes)
    declared = prepare.declared_shapes(graph)
    independent_rows = prepare.simplify(model)
    squeezed += [str(value.name) for value in graph.outputs if value.meta.get(SQUEEZED)]

    if turned := prepare.put_rows_first(graph):
        independent_rows = common_batch(graph) is not None

    named = _named(_linears(graph), options.keep_float)
    paired = [str(node.outputs[0].name) for node in candidates(graph) if node not in named]
    prepare.join_heads(graph, paired)

    trace, probes = Trace(graph), sample_shapes(graph)
    if slopes.respell(trace) or trace.misplaced:
        trace = Trace(graph, trace.misplaced)
    curves.mark(trace)
    linears, kept = _linears(graph), [trace.tensors[node] for node in named if node in trace.tensors]
    trace.refusals.update((node, KEPT_VERDICT) for node in named if node not in trace.tensors)
    keeps_zero = {Zero.KEEP: zero_arrives(model.clone(), probes), Zero.PLUS: None, Zero.EXACT: lambda _: True}[
        options.zero
    ]
    classifier = Classifier(trace, kept, keeps_zero, pick)
    plan = Plan(trace, classifier)
    explainer = Explainer(trace, classifier)
    layers = [explainer.completed(_describe(node, trace, classifier, plan), node) for node in linears]
    unfolded = list(_pixel_notes(trace, classifier))
    plan.write()

    plus_signs = sorted({str(sign.value.name) for activation in plan.activations for sign in activation.plus_signs})
    notes = [*_sign_notes(model, classifier, layers), *_zero_notes(layers, plus_signs, options.zero)]
    notes += [*unfolded, *_batch_notes(graph, declared)]
    prepare.restore_shapes(graph, declared)
    nodes.add_squeezes(graph, squeezed)
    for node in graph:
        node.metadata_props.clear()  # exporters' stack traces, which can outweigh the packed weights
    graph.opset_imports[nodes.DOMAIN] = nodes.version(graph)
    stamp_versions(model)
    record = Record(asdict(options), plan.origins, plus_signs, layers, notes, source_bytes)
    replace(record, probes=probes, rearranged=turned + paired).store(model)
    model.metadata_props[nodes.INDEPENDENT_ROWS_KEY] = str(int(independent_rows))
    return model


def _linears(graph: ir.Graph) -> list[ir.Node]:
    return [node for node in ir.traversal.RecursiveGraphIterator(graph) if op_of(node) in LINEAR]


def _named(linears: list[ir.Node], names: Sequence[str]) -> list[ir.Node]:
    by_name = {
        name: node for node in linears for name in (node.meta.get(SOURCE_RESULT, node.outputs[0].name), node.name)
    }
    for name in names:
        if name not in by_name:
            raise BnnrtError(
                f"--keep-float: no Conv, Gemm or MatMul is named {name!r}; `bnnrt convert --json` lists them"
            )
    return [by_name[name] for name in names]


def _has_binary_weights(node: ir.Node) -> bool:
    """For a node whose geometry is not understood, so that any axis may be that of its output channels."""
    arrays = (array for array in map(constant, node.inputs[:2]) if array is not None)
    views = (np.moveaxis(array, axis, 0) for array in arrays for axis in range(array.ndim))
    return any(view.size > len(view) and isinstance(recognise(view), BinaryWeights) for view in views)


def _describe(node: ir.Node, trace: Trace, classifier: Classifier, plan: Plan) -> LayerReport:
    report = LayerReport(node.name or str(node.outputs[0].name), node.meta.get(SOURCE_OP, node.op_type), node.op_type)
    if (tensor := trace.tensors.get(node)) is None:
        verdict = trace.refusals.get(node, _IN_SUBGRAPH)
        missed = verdict != KEPT_VERDICT and _has_binary_weights(node)
        return replace(report, reason=verdict.reason, missed=missed, cure=verdict.cure)
    if pairing := classifier.pairings.get(tensor):
        inputs, others = (_INPUT_KINDS[own.staircase.encoding] for own in pairing.activations)
        report = replace(report, op=Op.BINARY_MAT_MUL.value, fused=plan.fused[tensor], inputs=f"{inputs} by {others}")
        return replace(report, zero_is_plus=any(own.plus_signs for own in pairing.activations))
    if product := classifier.products.get(tensor):
        report = replace(report, op=product.op.value, fused=plan.fused[tensor])
        if activation := product.activation:
            zeros = np.zeros(2) if product.zero_points is None else product.zero_points
            inputs, own = _kind(activation.staircase.encoding, zeros[:1]), _kind(product.coding, zeros[1:])
            return replace(
                report, inputs=inputs, zero_is_plus=bool(activation.plus_signs), weights=None if own == "±1" else own
            )
    (reason, missed, cure), (form, why) = classifier.verdicts[tensor], classifier.decisions.get(tensor, (None, None))
    *_, origin = upstream(tensor.inputs[0])
    maker = origin.value.producer()
    if reason == FLOAT_INPUT and maker and (refusal := trace.refusals.get(maker)) and refusal.reason != UNKNOWN:
        reason += f"; it comes from {maker.op_type} {maker.name!r}, which is the host's since {refusal.reason}"
    return replace(report, reason=reason, missed=missed, cure=cure, form=form and form.value, winograd=why)


def _kind(encoding: Encoding, zero_points: Array) -> str:
    if encoding.positional:
        return f"{encoding.planes}-bit"
    return ("offset " if zero_points.any() else "") + _INPUT_KINDS[encoding]


def _sign_notes(model: ir.Model, classifier: Classifier, layers: list[LayerReport]) -> Iterator[str]:
    if all(layer.reason for layer in layers):
        lost = model.producer_name in (None, "", "pytorch") and classifier.has_lost_signs()
        yield LOST_SIGN_HINT if lost else "No layer is binary."


def _zero_notes(layers: list[LayerReport], plus_signs: list[str], zero: Zero) -> Iterator[str]:
    if plus_signs:
        count = sum(layer.zero_is_plus for layer in layers)
        where = f"before {count} of the layers" if count else f"in {plus_signs[0]!r}"
        accident = "where it follows float arithmetic and is a rounding accident; --zero exact keeps it"
        yield f"Sign(0) is taken as +1 {where}, {'as --zero plus asks' if zero == Zero.PLUS else accident}."


def _pixel_notes(trace: Trace, classifier: Classifier) -> Iterator[str]:
    """For each first layer that reads a uint8 input as floats."""
    images = {value: value.name for value in trace.graph.inputs if value.dtype == ir.DataType.UINT8}
    for node in trace.graph:
        given = activations(node)
        if op_of(node) not in LINEAR:
            if given and all(value in images for value in given):
                images.update(dict.fromkeys(node.outputs, images[given[0]]))
        elif node.inputs[0] in images and isinstance(linear := trace.tensors.get(node), Linear):
            product = classifier.products.get(linear)
            if product is None or (product.image and not product.image.is_pixels):
                found = pixels.recognise(unpadded(linear)[0])
                why = found.reason if isinstance(found, pixels.Unfolded) else "that layer is the host's"
                yield f"The uint8 input {images[given[0]]!r} is not folded into {node.op_type} {linear.name!r}: {why}."


def _batch_notes(graph: ir.Graph, declared: Mapping[str | None, ir.Shape | None]) -> Iterator[str]:
    for value in graph.inputs[:1]:
        before, after = declared[value.name], dims(value)
        if before and after and isinstance(before[0], int):
            fate = "now varies" if after[0] == ANY_BATCH else "stays: some node may mix rows"
            yield f"The fixed batch of {before[0]} {fate}."

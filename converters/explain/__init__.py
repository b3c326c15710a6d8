"""Tells of a layer that stayed float what was seen, where recognition stopped, and what would cure it.

It only looks: nothing here decides what a layer becomes.
"""

from dataclasses import replace

import onnx_ir as ir

from bnnrt.converters.explain import weights
from bnnrt.converters.explain.inputs import Inputs
from bnnrt.converters.explain.operand import Operand, named
from bnnrt.converters.explain.totals import multiply_adds
from bnnrt.converters.graph import activations
from bnnrt.converters.recognise import KEPT, Classifier
from bnnrt.converters.report import LayerReport
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import Linear
from bnnrt.core.layers import MAX_PLANE_PAIRS

# By how the reason begins, where the fault is the layer's own.
_CURES = {
    KEPT: "Convert it without --keep-float.",
    "it computes in": "Export it in float32 or float16.",
    "it sums over": "Split it into layers that each sum fewer inputs, and add their results.",
    "its stride does not divide": "Make its filter's size a multiple of its stride.",
    "it lies inside": "Take it out of the If, Loop or Scan: export by tracing, which unrolls them.",
    "only images of one or two": "Write it as convolutions in two dimensions, or as a MatMul.",
    "it has groups": "Write it as a ConvTranspose for each group, and concatenate their results.",
    "its padding is not given": "Give its padding as `pads`, with no `auto_pad` or `output_shape`.",
    "its bias varies": "Add its bias in a node of its own.",
    "its weights or other": "Make its weights and its bias constants.",
    "its channels vary": "Fix the sizes that vary with --shape.",
}
_PLAINLY = (
    "Write it as a Conv, or as `x @ W` with a constant matrix, on a tensor of known shape whose batch comes first."
)
_AS_ATTENTION = "Write it as attention's product, of two [batch, heads, tokens, depth] tensors, in opset 12 or later."


class Explainer:
    def __init__(self, trace: Trace, classifier: Classifier) -> None:
        self._trace, self._classifier, self._inputs = trace, classifier, Inputs(trace, classifier.recogniser)

    def completed(self, report: LayerReport, node: ir.Node) -> LayerReport:
        report = replace(report, multiply_adds=multiply_adds(node, self._trace.graph))
        if report.reason is None:
            return report
        own = next((cure for start, cure in _CURES.items() if report.reason.startswith(start)), None)
        tensor, given = self._trace.tensors.get(node), activations(node)
        if isinstance(tensor, Linear) and tensor.is_float:
            second = weights.seen(tensor, self._classifier.weights_of(tensor))
            first = self._inputs.of_layer(tensor, second)
            narrower = _narrower(second, first)
            cures = [own, second.cure, first.cure, narrower]
            blamed = first if first.cure or (narrower and first.bits > 1) else None
        elif node.graph is self._trace.graph and node.op_type in ("MatMul", "Einsum") and len(given) == 2:
            first, second = (self._inputs.of_value(value) for value in given)
            faulty = {place: x for place, x in (("first", first), ("second", second)) if x.cure or not x.plain}
            which = "both operands" if len(faulty) > 1 else f"its {''.join(faulty)} operand"
            signs = f"Make {which} ±α, {{0, α}} or ternary, with a sign straight before the product."
            cures = [_CURES[KEPT] * (report.reason == KEPT), signs * bool(faulty)]
            cures, blamed = cures if any(cures) else [_AS_ATTENTION], next(iter(faulty.values()), None)
            second = second._replace(levels=f"none; its second operand holds {second.levels}")
        else:
            operands = "Its weights must be ±α, and its input a sign." * (not report.missed)
            return replace(report, stopped_at=named(node), cure=f"{own or _PLAINLY} {operands}".strip())
        return replace(
            report,
            weight_levels=second.levels,
            input_levels=first.levels,
            stopped_at=(blamed and blamed.stop) or named(node),
            cure=" ".join(filter(None, cures)),
        )


def _narrower(weights: Operand, inputs: Operand) -> str | None:
    """If they are too wide together, even once each is cured."""
    if weights.bits * inputs.bits <= MAX_PLANE_PAIRS:
        return None
    most = {"its input": MAX_PLANE_PAIRS // weights.bits, "its weights": MAX_PLANE_PAIRS // inputs.bits}
    most["both"] = 2 * (min(weights.bits, inputs.bits) > 2)
    ways = ", or ".join(f"{what} to {bits} bit{'s' * (bits > 1)}" for what, bits in most.items() if bits)
    zero = inputs.zero_of_sign and weights.bits <= MAX_PLANE_PAIRS
    return f"Quantise {ways}." + " The Sign's zero takes a second bit, which --zero plus saves." * zero

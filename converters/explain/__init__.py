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

_PLAINLY = (
    "Write it as a Conv, or as `x @ W` with a constant matrix, on a tensor of known shape whose batch comes first."
)
_AS_ATTENTION = "Write it as attention's product, of two [batch, heads, tokens, depth] tensors, in opset 12 or later."


class Explainer:
    def __init__(self, trace: Trace, classifier: Classifier) -> None:
        self._trace, self._classifier, self._inputs = trace, classifier, Inputs(trace, classifier.recogniser)

    def completed(self, report: LayerReport, node: ir.Node) -> LayerReport:
        """The report comes with the cure of its verdict, if that has one."""
        report = replace(report, multiply_adds=multiply_adds(node, self._trace.graph))
        if report.reason is None:
            return report
        tensor, given = self._trace.tensors.get(node), activations(node)
        if isinstance(tensor, Linear) and tensor.is_float:
            return self._of_layer(report, tensor)
        if node.graph is self._trace.graph and node.op_type in ("MatMul", "Einsum") and len(given) == 2:
            return self._of_pair(report, node)
        operands = None if report.missed else "Its weights must be ±α, and its input a sign."
        return replace(report, stopped_at=named(node), cure=_joined(report.cure or _PLAINLY, operands))

    def _of_layer(self, report: LayerReport, linear: Linear) -> LayerReport:
        filters = weights.seen(linear, self._classifier.weights_of(linear))
        image = self._inputs.of_layer(linear, filters)
        narrower = _narrower(filters, image)
        blames_input = image.cure or (narrower and image.bits > 1)
        return replace(
            report,
            weight_levels=filters.levels,
            input_levels=image.levels,
            stopped_at=image.stop if blames_input and image.stop else named(linear.node),
            cure=_joined(report.cure, filters.cure, image.cure, narrower),
        )

    def _of_pair(self, report: LayerReport, node: ir.Node) -> LayerReport:
        """A product of two activations, which no cure for a layer's weights suits."""
        first, second = map(self._inputs.of_value, activations(node))
        faulty = {place: x for place, x in (("first", first), ("second", second)) if x.cure or not x.plain}
        cure, stop = report.cure if report.reason == KEPT else None, None
        if faulty:
            place, blamed = next(iter(faulty.items()))
            which = "both operands" if len(faulty) > 1 else f"its {place} operand"
            cure = _joined(cure, f"Make {which} ±α, {{0, α}} or ternary, with a sign straight before the product.")
            stop = blamed.stop
        return replace(
            report,
            weight_levels=f"none; its second operand holds {second.levels}",
            input_levels=first.levels,
            stopped_at=stop or named(node),
            cure=cure or _AS_ATTENTION,
        )


def _joined(*cures: str | None) -> str:
    return " ".join(filter(None, cures))


def _narrower(weights: Operand, inputs: Operand) -> str | None:
    """If they are too wide together, even once each is cured."""
    if weights.bits * inputs.bits <= MAX_PLANE_PAIRS:
        return None
    most = {"its input": MAX_PLANE_PAIRS // weights.bits, "its weights": MAX_PLANE_PAIRS // inputs.bits}
    most["both"] = 2 * (min(weights.bits, inputs.bits) > 2)
    ways = ", or ".join(f"{what} to {bits} bit{'s' * (bits > 1)}" for what, bits in most.items() if bits)
    zero = inputs.zero_of_sign and weights.bits <= MAX_PLANE_PAIRS
    return f"Quantise {ways}." + " The Sign's zero takes a second bit, which --zero plus saves." * zero

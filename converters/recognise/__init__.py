"""Decides what each Conv, Gemm and MatMul becomes, and why the others stay float."""

from collections.abc import Callable, Collection
from dataclasses import replace

import numpy as np

from bnnrt.converters.graph import op_of
from bnnrt.converters.recognise import attention, few_bits, weights, winograd
from bnnrt.converters.recognise.on_bits import SPLIT, coding_of, on_bits
from bnnrt.converters.recognise.products import Product, Regions, direct, reads_pixels, suits_direct, upstream
from bnnrt.converters.recognise.signs import Core, Recogniser
from bnnrt.converters.recognise.steps import steps_of
from bnnrt.converters.recognise.weights import BinaryWeights, FloatWeights
from bnnrt.converters.report import Verdict
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import Concat, Linear, Map, Paired, Sum, Tensor
from bnnrt.core.layers import MAX_PLANE_PAIRS, Port, Step
from bnnrt.core.packing import float_encoding
from bnnrt.core.progress import track

FLOAT_INPUT = "its input is not binary"
KEPT = "--keep-float names it"
KEPT_VERDICT = Verdict(KEPT, cure="Convert it without --keep-float.")
_COMPARISONS = ("Sign", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MAX_FAN_IN = 1 << 23  # float32 holds every sum, and every ternary one


class Classifier:
    def __init__(
        self,
        trace: Trace,
        keep_float: Collection[Tensor],
        zero_arrives: Callable[[Map], bool] | None,
        pick: winograd.Picker,
    ) -> None:
        self.products: dict[Tensor, Product] = {}
        self.pairings: dict[Tensor, attention.Pairing] = {}
        self.verdicts: dict[Tensor, Verdict] = {}
        self._keep_float, self._regions, linears = keep_float, Regions(trace), trace.linears
        self._weights = {
            linear: weights.recognise(linear.weights) for linear in track(linears, "Reading weights", len(linears))
        }
        floats = (linear for linear in linears if linear.is_float and isinstance(self._weights[linear], FloatWeights))
        self._few_bits = {linear: found for linear in floats if (found := few_bits.recognise(linear.weights))}
        self.decisions = self._decide(linears, pick)

        # A float layer is ours only beside a binary or Winograd one, and a binary one's thresholds depend on whether
        # the layer before it is ours. So take every float layer that could be, and go again if any lies apart.
        self._hosted: set[Linear] = set()
        products = [tensor for tensor in trace.tensors.values() if isinstance(tensor, Linear | Paired)]
        taken = {linear for linear in linears if linear in self.decisions and self.decisions[linear].takes}
        while True:
            self.products.clear()
            self.pairings.clear()
            self._cores: dict[Tensor, Core] = {}  # whose raw sums can be thresholded
            self.recogniser = Recogniser(trace, self._cores, zero_arrives)
            for product in track(products, "Finding thresholds", len(products)):
                self._classify(product) if isinstance(product, Linear) else self._pair(product)
            apart = self._regions.apart(self.products.values(), taken)
            self._hosted |= apart
            if not any(p.activation and p.activation.start in apart for p in self.products.values()):
                break
        for linear in apart:
            del self.products[linear], self._cores[linear]

    def has_lost_signs(self) -> bool:
        """Whether ±α weights read what only a sign would be applied to: a hardtanh, or nothing that bends at all."""
        missed = (linear for linear, verdict in self.verdicts.items() if verdict == Verdict(FLOAT_INPUT, True))
        ways = [list(upstream(linear.inputs[0])) for linear in missed]
        return bool(ways) and all(
            isinstance(way[-1], Linear | Sum | Concat) and all(map(awaits_sign, way)) for way in ways
        )

    def weights_of(self, linear: Linear) -> BinaryWeights | few_bits.FewBitWeights | FloatWeights:
        return self._few_bits.get(linear, self._weights[linear])

    def _decide(self, linears: list[Linear], pick: winograd.Picker) -> dict[Tensor, winograd.Decision]:
        """For the 3×3 convolutions with float weights."""
        floats = [
            linear
            for linear in linears
            if winograd.is_3x3(linear) and linear.is_float and linear not in self._keep_float
            if isinstance(found := self._weights[linear], FloatWeights) and not found.nearly_binary
            if linear not in self._few_bits
        ]
        decisions: dict[Tensor, winograd.Decision] = {
            linear: winograd.Decision(None, why)
            for linear in floats
            if (why := winograd.obstacle(linear) or (reads_pixels(linear) and "it reads a uint8 image"))
        }
        able = [linear for linear in floats if linear not in decisions]
        towers = self._regions.towers(able)
        for linear in able:
            image = Port(float_encoding(linear.dtype), *linear.inputs[0].extent)
            candidate = winograd.Candidate(linear.name, image, len(linear.weights), linear.window, linear in towers)
            decisions[linear] = pick(candidate)
        return decisions

    def _pair(self, product: Paired) -> None:
        if product in self._keep_float:
            self.verdicts[product] = KEPT_VERDICT
        elif found := attention.pairing(product, self.recogniser):
            self.pairings[product] = self._cores[product] = found
        else:
            self.verdicts[product] = Verdict(attention.NOT_BINARY)

    def _classify(self, linear: Linear) -> None:
        found = self._weights[linear]
        binary = isinstance(found, BinaryWeights)
        if linear in self._keep_float:
            self.verdicts[linear] = KEPT_VERDICT
        elif not linear.is_float:
            cure = "Export it in float32 or float16."
            self.verdicts[linear] = Verdict(f"it computes in {linear.dtype}", binary, cure)
        elif linear.weights[0].size > _MAX_FAN_IN:
            self.verdicts[linear] = Verdict(f"it sums over {_MAX_FAN_IN:,} inputs", binary, SPLIT)
        elif isinstance(product := self._on_bits(linear), Product):
            self.products[linear] = product
            if product.gate is None:
                self._cores[linear] = product
        elif product:
            self.verdicts[linear] = product
        elif isinstance(found, FloatWeights) and found.nearly_binary and linear not in self._few_bits:
            self.verdicts[linear] = Verdict(found.reason, missed=True)
        else:
            self._classify_float(linear)

    def _on_bits(self, linear: Linear) -> Product | Verdict | None:
        found = self.weights_of(linear)
        return None if isinstance(found, FloatWeights) else on_bits(linear, found, self.recogniser)

    def _classify_float(self, linear: Linear) -> None:
        found, image = self._weights[linear], linear.inputs[0]
        *between, origin = upstream(image)
        signed = any(isinstance(own, Map) and own.node.op_type in _COMPARISONS for own in between)
        stem = (origin.value.is_graph_input() and not signed) or reads_pixels(linear)
        binary = isinstance(found, BinaryWeights)
        meant = (np.ptp(linear.weights) > 0) if isinstance(found, BinaryWeights) else found.nearly_binary
        widths = self._widths(linear)
        if widths and not binary and not ((own := self.recogniser.activation(image)) and own.staircase.is_plain):
            self.verdicts[linear] = Verdict(f"it is too wide: {widths}")
            self.decisions.pop(linear, None)
            return
        few_levels = binary or (linear in self._few_bits and not widths)
        reason = (FLOAT_INPUT if few_levels else weights.NOT_BINARY) + (f": {widths}" if widths else "")
        self.verdicts[linear] = Verdict(reason, missed=bool(meant) and not stem and linear.weights[0].size > 1)
        if (decision := self.decisions.get(linear)) and decision.takes:
            self.products[linear] = self._cores[linear] = replace(direct(linear, found), form=decision.form)
        elif linear not in self._hosted and suits_direct(linear, binary) and not self._is_integer(linear):
            self.products[linear] = self._cores[linear] = direct(linear, found)

    def _widths(self, linear: Linear) -> str | None:
        """If its weights and its input are both quantised."""
        found = self.weights_of(linear)
        own = few_bits.width(linear.weights) if isinstance(found, FloatWeights) else coding_of(found).planes
        inputs = own and self.recogniser.width(linear.inputs[0])
        return f"{own}-bit weights times {inputs}-bit inputs, where {MAX_PLANE_PAIRS} is the most" if inputs else None

    def _is_integer(self, linear: Linear) -> bool:
        """Whether the host dequantises both its operands, the input to more levels than bits can hold."""
        image = linear.inputs[0]
        dequantised = op_of(image.value.producer() or linear.node) == "DequantizeLinear"
        wide = winograd.is_quantised(linear) and isinstance(self._weights[linear], FloatWeights)
        return dequantised and wide and not self.recogniser.activation(image)


def awaits_sign(tensor: Tensor) -> bool:
    steps = steps_of(tensor) if isinstance(tensor, Map) else []
    limits = {Step.FLOOR: -1, Step.CEILING: 1}
    return steps is not None and all(
        step in (Step.SCALE, Step.SHIFT) or np.all(row == limits.get(step)) for step, row in steps
    )

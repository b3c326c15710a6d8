"""Decides what each Conv, Gemm and MatMul becomes, and why the others stay float."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bnnrt.converters import functions, weights, winograd
from bnnrt.converters.epilogue import steps_of
from bnnrt.converters.functions import Domain
from bnnrt.converters.graphs import op_of
from bnnrt.converters.signs import Activation, Recogniser
from bnnrt.converters.tensors import Concat, Linear, Map, Pad, Sum, Tensor
from bnnrt.converters.trace import Trace
from bnnrt.converters.weights import BinaryWeights, FloatWeights
from bnnrt.converters.windows import with_padding
from bnnrt.layers import Array, Encoding, Form, Op, Port, Step, Window
from bnnrt.packing import float_encoding
from bnnrt.progress import track

FLOAT_INPUT = "its input is not binary"
_COMPARISONS = ("Sign", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MAX_FAN_IN = 1 << 23  # float32 holds every sum, and every ternary one


@dataclass(frozen=True)
class Product:
    """A linear node that becomes one of our layers. Its value is `scales * sum + bias`."""

    linear: Linear
    weights: Array
    scales: Array
    window: Window
    activation: Activation | None = None  # of a binary layer
    image: Tensor | None = None  # of a float one
    form: Form | None = None

    @property
    def op(self) -> Op:
        if self.form:
            return Op.WINOGRAD_CONV
        return Op.DIRECT_CONV if self.image else Op.BINARY_CONV if self.linear.node.op_type == "Conv" else Op.BINARY_FC

    @property
    def reachable(self) -> Domain | None:
        if self.activation is None:
            return None
        # Signs keep the parity of their count, unless zero padding takes an odd number of them away.
        whole = not self.window.padded or self.activation.pad_value or self.linear.weights.shape[3] % 2 == 0
        return functions.sums(
            self.linear.weights[0].size, 2 if self.activation.steps.encoding is Encoding.SIGNS and whole else 1
        )

    def lift(self, sums: Array, channels: slice = functions.ALL) -> Array:
        return self.scales[channels] * sums + self.linear.bias[channels].astype(np.float32)


class Verdict(NamedTuple):
    reason: str  # why it is not a binary layer
    missed: bool = False  # it looks meant to be one


class Classifier:
    def __init__(
        self,
        trace: Trace,
        keep_float: Collection[Tensor],
        zero_arrives: Callable[[Map], bool] | None,
        pick: winograd.Picker,
    ) -> None:
        self.products: dict[Tensor, Product] = {}
        self.verdicts: dict[Tensor, Verdict] = {}
        self._trace, self._keep_float = trace, keep_float
        linears = [tensor for tensor in trace.tensors.values() if isinstance(tensor, Linear)]
        self._weights = {
            linear: weights.recognise(linear.weights) for linear in track(linears, "Reading weights", len(linears))
        }
        self._regions = _regions(trace)
        self.decisions = self._decide(linears, pick)

        # A float layer is ours only beside a binary or Winograd one, and a binary one's thresholds depend on whether
        # the layer before it is ours. So take every float layer that could be, and go again if any lies apart.
        self._hosted: set[Linear] = set()
        while True:
            self.products.clear()
            self.recogniser = Recogniser(trace, self.products, zero_arrives)
            for linear in track(linears, "Finding thresholds", len(linears)):
                self._classify(linear)
            apart = self._apart()
            self._hosted |= apart
            if not any(p.activation and p.activation.tap in apart for p in self.products.values()):
                break
        for linear in apart:
            del self.products[linear]

    def has_lost_signs(self) -> bool:
        """Whether ±α weights read what only a sign would be applied to: a hardtanh, or nothing that bends at all."""
        missed = (linear for linear, verdict in self.verdicts.items() if verdict == (FLOAT_INPUT, True))
        ways = [list(_upstream(linear.inputs[0])) for linear in missed]
        return bool(ways) and all(
            isinstance(way[-1], Linear | Sum | Concat) and all(map(_awaits_sign, way)) for way in ways
        )

    def _decide(self, linears: list[Linear], pick: winograd.Picker) -> dict[Tensor, winograd.Decision]:
        """For the 3×3 convolutions with float weights."""
        floats = [
            linear
            for linear in linears
            if winograd.is_3x3(linear) and linear.is_float and linear not in self._keep_float
            if isinstance(found := self._weights[linear], FloatWeights) and not found.nearly_binary
        ]
        decisions: dict[Tensor, winograd.Decision] = {
            linear: winograd.Decision(None, why) for linear in floats if (why := winograd.obstacle(linear))
        }
        able = [linear for linear in floats if linear not in decisions]
        fed, feeding = {self._regions[linear] for linear in able}, {self._regions[linear.inputs[0]] for linear in able}
        for linear in able:
            image = Port(float_encoding(linear.dtype), *linear.inputs[0].extent)
            in_tower = self._regions[linear.inputs[0]] in fed or self._regions[linear] in feeding
            name = linear.node.name or str(linear.value.name)
            decisions[linear] = pick(winograd.Candidate(name, image, len(linear.weights), linear.window, in_tower))
        return decisions

    def _apart(self) -> set[Linear]:
        def regions(product: Product) -> set[Tensor]:
            return {self._regions[tensor] for tensor in (product.linear, *product.linear.inputs)}

        binary = {region for product in self.products.values() if product.activation for region in regions(product)}
        towers = {region for product in self.products.values() if product.form for region in regions(product)}
        return {
            product.linear
            for product in self.products.values()
            if binary.isdisjoint(regions(product))
            if towers.isdisjoint(regions(product))
            or (winograd.is_3x3(product.linear) and winograd.obstacle(product.linear))
        }

    def _classify(self, linear: Linear) -> None:
        found, image = self._weights[linear], linear.inputs[0]
        binary = isinstance(found, BinaryWeights)
        if linear in self._keep_float:
            self.verdicts[linear] = Verdict("--keep-float names it")
        elif not linear.is_float or linear.weights[0].size > _MAX_FAN_IN:
            why = f"it computes in {linear.dtype}" if not linear.is_float else f"it sums over {_MAX_FAN_IN:,} inputs"
            self.verdicts[linear] = Verdict(why, missed=binary)
        elif isinstance(found, FloatWeights) and found.nearly_binary:
            self.verdicts[linear] = Verdict(found.reason, missed=True)
        elif isinstance(found, BinaryWeights) and (activation := self._activation(linear)):
            scale = np.float32(activation.steps.scale) * np.float32(linear.gain)
            signs = found.signs if scale >= 0 else _negated(linear)
            window = with_padding(linear.window, activation.padding)
            self.products[linear] = Product(linear, signs, found.scales * abs(scale), window, activation)
        else:
            *between, origin = _upstream(image)
            first = origin.value.is_graph_input()
            stem = first and not any(isinstance(own, Map) and own.node.op_type in _COMPARISONS for own in between)
            reason = found.reason if isinstance(found, FloatWeights) else FLOAT_INPUT
            self.verdicts[linear] = Verdict(reason, missed=binary and not stem and linear.weights[0].size > 1)
            small = linear.node.op_type != "Conv" or linear.window.taps == 1
            worth_taking = binary or ((first or small) and not self._is_integer(linear))
            if linear in self.decisions and (form := self.decisions[linear].form):
                self.products[linear] = replace(_direct(linear, found), form=form)
            elif linear.groups == 1 and linear not in self._hosted and linear.gain > 0 and worth_taking:
                self.products[linear] = _direct(linear, found)

    def _is_integer(self, linear: Linear) -> bool:
        """Whether the host dequantises both its operands, the input to more levels than bits can hold."""
        image = linear.inputs[0]
        dequantised = op_of(image.value.producer() or linear.node) == "DequantizeLinear"
        return dequantised and winograd.is_quantised(linear) and not self.recogniser.activation(image)

    def _activation(self, linear: Linear) -> Activation | None:
        image, is_conv = linear.inputs[0], linear.node.op_type == "Conv"
        activation = self.recogniser.activation(image, may_pad=is_conv)
        if activation and activation.pad_value and linear.window.padded:  # two rings of padding, with two values
            return self.recogniser.activation(image)
        return activation


def _upstream(image: Tensor) -> Iterator[Tensor]:
    """The image and those that it is made from, back to a layer, a junction or an input."""
    yield image
    while len(image.inputs) == 1 and not isinstance(image, Linear):
        image = image.inputs[0]
        yield image


def _awaits_sign(tensor: Tensor) -> bool:
    steps = steps_of(tensor) if isinstance(tensor, Map) else []
    limits = {Step.FLOOR: -1, Step.CEILING: 1}
    return steps is not None and all(
        step in (Step.SCALE, Step.SHIFT) or np.all(row == limits.get(step)) for step, row in steps
    )


def _negated(linear: Linear) -> Array:
    found = weights.recognise(linear.weights, negate=True)
    assert isinstance(found, BinaryWeights)
    return found.signs


def _direct(linear: Linear, found: BinaryWeights | FloatWeights) -> Product:
    image, window = linear.inputs[0], linear.window
    if isinstance(image, Pad) and image.fill == 0 and not image.pads_channels and linear.node.op_type == "Conv":
        window, image = with_padding(window, image.pixels), image.inputs[0]
    if isinstance(found, BinaryWeights):
        return Product(linear, found.signs, found.scales * np.float32(linear.gain), window, image=image)
    scales = np.full(len(linear.weights), linear.gain, np.float32)
    return Product(linear, np.ascontiguousarray(linear.weights, np.float32), scales, window, image=image)


def _regions(trace: Trace) -> dict[Tensor, Tensor]:
    """For each tensor, one that stands for all those joined to it by anything but a linear node."""
    leaders: dict[Tensor, Tensor] = {}

    def leader(tensor: Tensor) -> Tensor:
        while leaders.setdefault(tensor, tensor) is not tensor:
            leaders[tensor] = leaders[leaders[tensor]]
            tensor = leaders[tensor]
        return tensor

    for tensor in trace.tensors.values():
        for source in tensor.inputs:
            joined, own = leader(source), leader(tensor)
            if not isinstance(tensor, Linear):
                leaders[own] = joined
    return {tensor: leader(tensor) for tensor in list(leaders)}

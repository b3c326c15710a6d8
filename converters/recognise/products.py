"""The linear nodes that become layers of ours, and which of the float ones are worth it."""

import math
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from bnnrt.converters.recognise import functions, pixels, winograd
from bnnrt.converters.recognise.functions import Domain
from bnnrt.converters.recognise.signs import Activation
from bnnrt.converters.recognise.weights import BinaryWeights, FloatWeights
from bnnrt.converters.trace import Trace
from bnnrt.converters.trace.tensors import Linear, Pad, Tensor, Transposed
from bnnrt.converters.trace.windows import with_padding
from bnnrt.core.layers import Array, Encoding, Form, Op, Window
from bnnrt.core.packing import pack, unpack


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
    zero_points: Array | None = (
        None  # if that image is uint8, whose scales are then in the weights; or as a Layer has them
    )
    coding: Encoding = Encoding.SIGNS
    gate: Tensor | None = None  # that its input was multiplied by, and that its scaled sums are instead

    @property
    def op(self) -> Op:
        if isinstance(self.linear, Transposed):
            return Op.BINARY_CONV_TRANSPOSE
        if self.form:
            return Op.WINOGRAD_CONV
        return Op.DIRECT_CONV if self.image else Op.BINARY_CONV if self.linear.node.op_type == "Conv" else Op.BINARY_FC

    @property
    def bias(self) -> Array:
        return self.linear.bias

    @property
    def reachable(self) -> Domain | None:
        if self.activation is None:
            return None
        if self.zero_points is not None or self.coding is not Encoding.SIGNS or not self.activation.staircase.is_plain:
            return self._few_bit_sums(self.activation.staircase.ladder.reach)
        # Signs keep the parity of their count, unless zero padding takes an odd number of them away.
        every_tap = not isinstance(self.linear, Transposed) and (not self.window.padded or self.activation.pad_value)
        whole = every_tap or self.linear.weights.shape[3] % 2 == 0
        spacing = 2 if self.activation.staircase.encoding is Encoding.SIGNS and whole else 1
        return functions.sums(self.linear.weights[0].size, spacing)

    def _few_bit_sums(self, largest_input: float) -> Domain | None:
        """Zero points that are multiples of ½ make multiples of ¼. Any others make floats."""
        zeros = np.zeros(1) if self.zero_points is None else self.zero_points
        parts, weights = 4 if (zeros % 1).any() else 1, self.coding.levels[-1] + np.abs(zeros).max()
        largest = math.ceil(parts * self.linear.weights[0].size * max(largest_input, 1) * weights)
        if (2 * zeros % 1).any() or largest > 1 << 24:
            return None
        grid, value = functions.sums(largest, 1)
        return Domain(grid, lambda numbers: value(numbers) / parts)

    def lift(self, sums: Array, channels: slice = functions.ALL) -> Array:
        return self.scales[channels] * sums + self.linear.bias[channels].astype(np.float32)


class Regions:
    """Tensors share a region if anything but a linear node joins them."""

    def __init__(self, trace: Trace) -> None:
        self._leaders: dict[Tensor, Tensor] = {}
        for tensor in (tensor for tensor in trace.tensors.values() if not isinstance(tensor, Linear)):
            for source in tensor.inputs:
                self._leaders[self._leader(tensor)] = self._leader(source)

    def towers(self, linears: Collection[Linear]) -> set[Linear]:
        """Those that feed another of them, or are fed by one."""
        fed, feeding = {self._leader(own) for own in linears}, {self._leader(own.inputs[0]) for own in linears}
        return {own for own in linears if self._leader(own.inputs[0]) in fed or self._leader(own) in feeding}

    def apart(self, products: Collection[Product], direct: Container[Linear] = ()) -> set[Linear]:
        """A float layer is worth having only beside a binary one, or a 3×3 one that beats the host in a form or
        `direct`. These lie beside neither."""
        binary = self._around(p for p in products if p.activation)
        towers = self._around(p for p in products if p.form or p.linear in direct)
        return {
            p.linear
            for p in products
            if binary.isdisjoint(self._around([p]))
            if towers.isdisjoint(self._around([p])) or (winograd.is_3x3(p.linear) and winograd.obstacle(p.linear))
        }

    def _around(self, products: Iterable[Product]) -> set[Tensor]:
        return {self._leader(tensor) for p in products for tensor in (p.linear, *p.linear.inputs)}

    def _leader(self, tensor: Tensor) -> Tensor:
        while (above := self._leaders.setdefault(tensor, tensor)) is not tensor:
            self._leaders[tensor] = tensor = self._leaders[above]
        return tensor


def suits_direct(linear: Linear, binary_weights: bool) -> bool:
    """For a stem, a head, a 1×1 convolution, or ±α weights. cuDNN does the others better."""
    small = linear.node.op_type != "Conv" or linear.window.taps == 1
    first = list(upstream(linear.inputs[0]))[-1].value.is_graph_input()
    plain = linear.groups == 1 and linear.gain > 0 and not isinstance(linear, Transposed)
    return plain and (binary_weights or first or small or reads_pixels(linear))


def direct(linear: Linear, found: BinaryWeights | FloatWeights | None) -> Product:
    image, window = unpadded(linear)
    if isinstance(normalised := pixels.recognise(image), pixels.Normalised) and linear.groups == 1:
        return _on_pixels(linear, found, window, normalised)
    if isinstance(found, BinaryWeights):
        return Product(linear, found.signs, found.scales * np.float32(linear.gain), window, image=image)
    scales = np.full(len(linear.weights), linear.gain, np.float32)
    return Product(linear, np.ascontiguousarray(linear.weights, np.float32), scales, window, image=image)


def _on_pixels(
    linear: Linear, found: BinaryWeights | FloatWeights | None, window: Window, normalised: pixels.Normalised
) -> Product:
    """Weights of ±α stay signs, unless the channels' scales differ in size."""
    image, scales, zero_points = normalised
    if isinstance(found, BinaryWeights) and np.ptp(np.abs(scales)) == 0 and scales[0]:
        weights, gains = pack(unpack(found.signs, len(scales)) ^ (scales < 0)), found.scales * abs(scales[0])
    else:
        weights, gains = np.ascontiguousarray(linear.weights * scales, np.float32), np.ones(len(linear.weights))
    gains = (gains * linear.gain).astype(np.float32)
    return Product(linear, weights, gains, window, image=image, zero_points=zero_points)


def unpadded(linear: Linear) -> tuple[Tensor, Window]:
    """The image that a float layer reads, and its window, which takes in a Pad of zeros."""
    image = linear.inputs[0]
    if isinstance(image, Pad) and image.fill == 0 and not image.pads_channels and linear.takes_padding:
        return image.inputs[0], with_padding(linear.window, image.pixels)
    return image, linear.window


def reads_pixels(linear: Linear) -> bool:
    return isinstance(pixels.recognise(unpadded(linear)[0]), pixels.Normalised)


def upstream(image: Tensor) -> Iterator[Tensor]:
    """The image and those that it is made from, back to a layer, a junction or an input."""
    yield image
    while len(image.inputs) == 1 and not isinstance(image, Linear):
        image = image.inputs[0]
        yield image

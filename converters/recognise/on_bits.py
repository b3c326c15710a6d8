"""A linear node whose weights and input both have few levels, as a binary layer."""

from dataclasses import replace

import numpy as np

from bnnrt.converters.recognise import weights
from bnnrt.converters.recognise.few_bits import FewBitWeights
from bnnrt.converters.recognise.products import Product, unpadded
from bnnrt.converters.recognise.signs import Activation, Recogniser
from bnnrt.converters.recognise.weights import BinaryWeights
from bnnrt.converters.report import Verdict
from bnnrt.converters.trace.tensors import Gate, Linear, Pad, Tensor, Transposed
from bnnrt.converters.trace.windows import with_padding
from bnnrt.core.layers import MAX_FEW_BIT_FAN_IN, MAX_PLANE_PAIRS, UNIT_WINDOW, Encoding, Layer, Op, Port, Window
from bnnrt.core.packing import pack_levels, unpack_levels

SPLIT = "Split it into layers that each sum fewer inputs, and add their results."
_GAPS = Verdict(
    "its stride does not divide its filter, which takes ±α or ternary weights and at most 2-bit inputs",
    missed=True,
    cure="Make its filter's size a multiple of its stride.",
)


def coding_of(found: BinaryWeights | FewBitWeights) -> Encoding:
    return found.coding if isinstance(found, FewBitWeights) else Encoding.SIGNS


def on_bits(linear: Linear, found: BinaryWeights | FewBitWeights, recogniser: Recogniser) -> Product | Verdict | None:
    """Or the limit that it is past. None, if its input has too many levels for those weights."""
    image, gate, padding = _ungated(linear)
    activation, coding = _activation(linear, image, recogniser, gate is None), coding_of(found)
    if not activation or activation.staircase.encoding.planes * coding.planes > MAX_PLANE_PAIRS:
        return None
    staircase, window = activation.staircase, with_padding(with_padding(linear.window, padding), activation.padding)
    scale, zeros = np.float32(staircase.scale) * np.float32(linear.gain), np.zeros(len(linear.weights))
    if isinstance(found, FewBitWeights):
        zeros = found.zero_points
    elif scale < 0:
        negated = weights.recognise(linear.weights, negate=True)
        assert isinstance(negated, BinaryWeights)
        found, scale = negated, -scale
    points = np.append(staircase.zero, zeros).astype(np.float32) if staircase.zero or zeros.any() else None
    port = Port(staircase.encoding, *image.extent)
    layer = Layer(Op.BINARY_CONV, (port,), len(zeros), window, linear.groups, zero_points=points, coding=coding)
    if layer.is_few_bit and (layer.fan_in > MAX_FEW_BIT_FAN_IN or not (layer.groups == 1 or layer.counts_in_16_bits)):
        where = " in groups" * (layer.groups > 1)
        return Verdict(f"it sums over {layer.fan_in:,} inputs, too many for a few-bit layer{where}", True, SPLIT)
    planes, scales = found[0], found.scales * scale
    product = Product(linear, planes, scales, window, activation, zero_points=points, coding=coding, gate=gate)
    return _in_phases(product, linear, port) if isinstance(linear, Transposed) else product


def input_of(linear: Linear, recogniser: Recogniser) -> Activation | None:
    """What it would read as a binary layer."""
    image, gate, _ = _ungated(linear)
    return _activation(linear, image, recogniser, gate is None)


def _in_phases(product: Product, linear: Transposed, port: Port) -> Product | Verdict:
    """A phase with fewer taps than another has zeros for the rest, which take a second plane."""
    points, coding = product.zero_points, Encoding.TERNARY if linear.has_gaps else product.coding
    offset = product.coding.positional or (points is not None and points[1:].any())
    if linear.has_gaps and (offset or coding.planes * port.encoding.planes > MAX_PLANE_PAIRS):
        return _GAPS
    weights = pack_levels(linear.in_phases(unpack_levels(product.weights, port.channels, product.coding)), coding)
    points = None if points is None else np.append(points[:1], np.tile(points[1:], linear.shuffle.phases))
    return replace(product, weights=weights, coding=coding, zero_points=points)


def _ungated(linear: Linear) -> tuple[Tensor, Tensor | None, Window]:
    """A factor that is the same over a whole filter may as well come after the sum, even past a Pad of zeros."""
    (given,), (image, window) = linear.inputs, unpadded(linear)
    if isinstance(image, Gate):
        channels, height, width = image.inputs[1].extent
        if channels == 1 and (height * width == 1 or (window == UNIT_WINDOW and not isinstance(linear, Transposed))):
            return image.inputs[0], image.inputs[1], given.pixels if isinstance(given, Pad) else UNIT_WINDOW
    return given, None, UNIT_WINDOW


def _activation(linear: Linear, image: Tensor, recogniser: Recogniser, may_pad: bool) -> Activation | None:
    activation = recogniser.activation(image, may_pad and linear.takes_padding)
    if activation and activation.pad_value and linear.window.padded:  # two rings of padding, with two values
        return recogniser.activation(image)
    return activation

"""The kernels without weights, in plugins/cuda/kernels: pointwise, pixel_shuffle, pool_image, softmax and pool_bits."""

import itertools
import math
from dataclasses import dataclass, replace

from bnnrt.core.expressions import equal, less, varies
from bnnrt.core.layers import UNIT_WINDOW, Encoding, Layer, Op, Port, Reduce, Spread, Window, ceil_div
from bnnrt.plugins.specialiser import kernels
from bnnrt.plugins.specialiser.kernels import BlockShape, EpilogueLayer, Grid, Kernel, Source, from_batch, specialised
from bnnrt.plugins.specialiser.problems.product import padded_columns

_BLOCK = BlockShape(256)
_MOST_PIXELS_A_THREAD = 64
_STRIP = 16  # a warp's rows


@dataclass(frozen=True)
class PointwiseLayer(EpilogueLayer):
    sources: list[Source]
    picks: list[int]  # for each output channel and its padding, or one −1
    picks_eights: bool  # whole ones, in their order


@dataclass(frozen=True)
class PoolImageLayer(PointwiseLayer):
    reduce: Reduce
    eights: int  # of a block
    strip: int  # pixels
    strips: int
    divisor: int


@dataclass(frozen=True)
class ShuffleLayer(PointwiseLayer):
    down: Spread
    along: Spread
    phase_channels: int  # from one phase to the next


@dataclass(frozen=True)
class SoftmaxLayer(EpilogueLayer):
    input: Port
    logarithm: bool


@dataclass(frozen=True)
class PoolBitsLayer:
    input: Port
    window: Window
    bits: Port
    columns: int


def pointwise_layer(layer: Layer, sole_reader: bool = False) -> PointwiseLayer:
    firsts = itertools.accumulate((port.channels for port in layer.inputs), initial=0)
    once = sole_reader and layer.window.taps == 1
    sources = [
        Source(port, first, port.channels, layer.window, layer.reduce, once, border=layer.border)
        for port, first in zip(layer.inputs, firsts, strict=False)
    ]
    picks = [*layer.picks, *[0] * (-layer.channels % 32)] if layer.picks else [-1]
    eights = all(pick == layer.picks[i - i % 8] // 8 * 8 + i % 8 for i, pick in enumerate(layer.picks))
    return PointwiseLayer(**vars(kernels.epilogue_layer(layer)), sources=sources, picks=picks, picks_eights=eights)


def weightless(layer: Layer, sole_reader: bool = False) -> Kernel:
    """`sole_reader` says that the inputs are the host's, and that no other layer reads them."""
    if layer.op.is_softmax:
        logarithm = layer.op is Op.ROW_LOG_SOFTMAX
        softmax = SoftmaxLayer(**vars(kernels.epilogue_layer(layer)), input=layer.inputs[0], logarithm=logarithm)
        return specialised("Softmax", _BLOCK, Grid(math.prod(layer.extent), _BLOCK.threads // 32), Layer=softmax)
    if pools_image(layer) == 1:
        return pool_image(layer)
    grid = Grid(math.prod(layer.extent) * kernels.eights(layer), _BLOCK.threads)
    arguments = f"Arguments<{len(layer.inputs)}>"
    if layer.shuffle:
        return specialised("PixelShuffle", _BLOCK, grid, arguments, Layer=_shuffle_layer(layer, *layer.shuffle))
    return specialised("Pointwise", _BLOCK, grid, arguments, Layer=pointwise_layer(layer, sole_reader))


def at_each_size(layer: Layer, sole_reader: bool) -> list[Kernel]:
    """The order of a mean's sum depends on the image's size. So where that varies, there is a kernel for each order."""
    if not varies(large := pools_image(layer)):
        return [weightless(layer, sole_reader)]
    ways = [(1 - large, weightless(layer, sole_reader))]
    for in_strips, crowded in itertools.product((0, 1), repeat=2):
        if condition := large * equal(_comes_in_strips(layer), in_strips) * equal(_is_crowded(layer), crowded):
            ways.append((condition, _pool_image(layer, layer, _STRIP**in_strips, crowded)))
    return [replace(kernel, min_batch=from_batch(1, condition)) for condition, kernel in ways]


def _shuffle_layer(layer: Layer, down: Spread, along: Spread) -> ShuffleLayer:
    repeats = (len(layer.picks) or sum(port.channels for port in layer.inputs)) == layer.channels
    apart = 0 if repeats else layer.channels
    return ShuffleLayer(**vars(pointwise_layer(layer)), down=down, along=along, phase_channels=apart)


def strips_of(layer: Layer) -> Port | None:
    """The sums that it makes on the way, if it is the mean of one large image that comes in whole strips."""
    image, whole = layer.inputs[0], pools_image(layer) * _comes_in_strips(layer) == 1
    return Port(Encoding.FLOAT32, image.channels, image.pixels // _STRIP) if whole else None


def pool_image(layer: Layer, from_strips: bool = False) -> Kernel:
    """With `from_strips`, it reads those in place of the image, and adds them in the same order."""
    if (strips := strips_of(layer)) and from_strips:
        return _pool_image(layer, replace(layer, inputs=(strips,)), 1, _is_crowded(layer))
    return _pool_image(layer, layer, _STRIP if strips else 1, _is_crowded(layer))


def pools_image(layer: Layer) -> int:
    """A condition, as are the two below."""
    whole = layer.window.taps == layer.inputs[0].pixels and not layer.window.padded
    return less(_MOST_PIXELS_A_THREAD, layer.window.taps) if whole else 0


def _comes_in_strips(layer: Layer) -> int:
    image, *others = layer.inputs
    plain = layer.reduce is not Reduce.MAX and not others and not layer.picks and image.channels_last
    return equal(image.pixels % _STRIP, 0) if plain else 0


def _is_crowded(layer: Layer) -> int:
    return less(2047, layer.window.taps * _eights_of_a_block(layer))


def _eights_of_a_block(layer: Layer) -> int:
    return min(8, 1 << (kernels.eights(layer) - 1).bit_length())


def _pool_image(layer: Layer, reading: Layer, strip: int, crowded: int) -> Kernel:
    whole, together = pointwise_layer(reading), _eights_of_a_block(layer)
    sources = [own._replace(window=UNIT_WINDOW, reduce=Reduce.MAX) for own in whole.sources]
    fields, strips = vars(replace(whole, sources=sources)), reading.inputs[0].pixels // strip
    pool = PoolImageLayer(
        **fields, reduce=layer.reduce, eights=together, strip=strip, strips=strips, divisor=layer.window.taps
    )
    block, grid = BlockShape(256 if crowded else 128), Grid(ceil_div(kernels.eights(layer), together), 1)
    return specialised("PoolImage", block, grid, f"Arguments<{len(layer.inputs)}>", Layer=pool)


def pool_bits(layer: Layer, unpooled: Port) -> Kernel:
    assert layer.bits
    pool = PoolBitsLayer(unpooled, layer.pool, layer.bits, padded_columns(layer.channels))
    return specialised(
        "PoolBits", _BLOCK, Grid(layer.bits.pixels * ceil_div(layer.channels, 32), _BLOCK.threads), Layer=pool
    )

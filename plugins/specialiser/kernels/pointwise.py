"""The kernels without weights, in plugins/cuda/kernels: pointwise, pixel_shuffle, pool_image, softmax and pool_bits."""

import itertools
import math
from dataclasses import dataclass, replace

from bnnrt.core.layers import UNIT_WINDOW, Encoding, Layer, Op, Port, Reduce, Spread, Window, ceil_div
from bnnrt.plugins.specialiser import kernels
from bnnrt.plugins.specialiser.kernels import BlockShape, EpilogueLayer, Grid, Kernel, Source, specialised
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
    pixels = math.prod(layer.extent)
    if layer.op.is_softmax:
        logarithm = layer.op is Op.ROW_LOG_SOFTMAX
        softmax = SoftmaxLayer(**vars(kernels.epilogue_layer(layer)), input=layer.inputs[0], logarithm=logarithm)
        return specialised("Softmax", _BLOCK, Grid(pixels, _BLOCK.threads // 32), Layer=softmax)
    if _pools_image(layer):
        return pool_image(layer)
    grid, arguments = Grid(pixels * kernels.eights(layer), _BLOCK.threads), f"Arguments<{len(layer.inputs)}>"
    if layer.shuffle:
        return specialised("PixelShuffle", _BLOCK, grid, arguments, Layer=_shuffle_layer(layer, *layer.shuffle))
    return specialised("Pointwise", _BLOCK, grid, arguments, Layer=pointwise_layer(layer, sole_reader))


def _shuffle_layer(layer: Layer, down: Spread, along: Spread) -> ShuffleLayer:
    repeats = (len(layer.picks) or sum(port.channels for port in layer.inputs)) == layer.channels
    apart = 0 if repeats else layer.channels
    return ShuffleLayer(**vars(pointwise_layer(layer)), down=down, along=along, phase_channels=apart)


def strips_of(layer: Layer) -> Port | None:
    """The sums that it makes on the way, if it is the mean of one large image that comes in whole strips."""
    (image, *others), mean = layer.inputs, layer.reduce is not Reduce.MAX and _pools_image(layer)
    whole = mean and not others and not layer.picks and image.channels_last and image.pixels % _STRIP == 0
    return Port(Encoding.FLOAT32, image.channels, image.pixels // _STRIP) if whole else None


def pool_image(layer: Layer, from_strips: bool = False) -> Kernel:
    """With `from_strips`, it reads those in place of the image, and adds them in the same order."""
    strips, pixels, eights = strips_of(layer), layer.window.taps, kernels.eights(layer)
    whole = pointwise_layer(replace(layer, inputs=(strips,)) if strips and from_strips else layer)
    sources = [own._replace(window=UNIT_WINDOW, reduce=Reduce.MAX) for own in whole.sources]
    together, strip = min(8, 1 << (eights - 1).bit_length()), _STRIP if strips and not from_strips else 1
    fields = vars(replace(whole, sources=sources))
    pool = PoolImageLayer(**fields, reduce=layer.reduce, eights=together, strip=strip, divisor=pixels)
    block, grid = BlockShape(256 if pixels * together >= 2048 else 128), Grid(ceil_div(eights, together), 1)
    return specialised("PoolImage", block, grid, f"Arguments<{len(layer.inputs)}>", Layer=pool)


def _pools_image(layer: Layer) -> bool:
    return layer.window.taps == layer.inputs[0].pixels > _MOST_PIXELS_A_THREAD and not layer.window.padded


def pool_bits(layer: Layer, unpooled: Port) -> Kernel:
    assert layer.bits
    pool = PoolBitsLayer(unpooled, layer.pool, layer.bits, padded_columns(layer.channels))
    return specialised(
        "PoolBits", _BLOCK, Grid(layer.bits.pixels * ceil_div(layer.channels, 32), _BLOCK.threads), Layer=pool
    )

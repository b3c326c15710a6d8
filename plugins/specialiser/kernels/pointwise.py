"""The kernels without weights, in plugins/cuda/kernels: pointwise.cuh, softmax.cuh and pool_bits.cuh."""

import itertools
import math
from dataclasses import dataclass

from bnnrt.core.layers import Layer, Op, Port, Window, ceil_div
from bnnrt.plugins.specialiser import kernels
from bnnrt.plugins.specialiser.kernels import BlockShape, EpilogueLayer, Grid, Kernel, Source, specialised
from bnnrt.plugins.specialiser.problems.product import padded_columns

_BLOCK = BlockShape(256)


@dataclass(frozen=True)
class PointwiseLayer(EpilogueLayer):
    sources: list[Source]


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
    sources = [
        Source(port, first, port.channels, layer.window, layer.reduce, sole_reader and layer.window.taps == 1)
        for port, first in zip(layer.inputs, firsts, strict=False)
    ]
    return PointwiseLayer(**vars(kernels.epilogue_layer(layer)), sources=sources)


def weightless(layer: Layer, sole_reader: bool = False) -> Kernel:
    """`sole_reader` says that the inputs are the host's, and that no other layer reads them."""
    pixels = math.prod(layer.extent)
    if layer.op.is_softmax:
        logarithm = layer.op is Op.ROW_LOG_SOFTMAX
        softmax = SoftmaxLayer(**vars(kernels.epilogue_layer(layer)), input=layer.inputs[0], logarithm=logarithm)
        return specialised("Softmax", _BLOCK, Grid(pixels, _BLOCK.threads // 32), Layer=softmax)
    eights = 4 * ceil_div(layer.channels, 32) if layer.bits else ceil_div(layer.channels, 8)
    grid, arguments = Grid(pixels * eights, _BLOCK.threads), f"Arguments<{len(layer.inputs)}>"
    return specialised("Pointwise", _BLOCK, grid, arguments, Layer=pointwise_layer(layer, sole_reader))


def pool_bits(layer: Layer, unpooled: Port) -> Kernel:
    assert layer.bits
    pool = PoolBitsLayer(unpooled, layer.pool, layer.bits, padded_columns(layer.channels))
    return specialised("PoolBits", _BLOCK, Grid(layer.bits.pixels * layer.bits.depth, _BLOCK.threads), Layer=pool)

"""A transformer's kernels, in plugins/cuda/kernels: attention, bit_product, line_softmax and row_norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bnnrt.core.layers import BROADCAST, UNIT_WINDOW, Layer, Op, Port, Reduce, Slide, Window, ceil_div
from bnnrt.plugins.specialiser.kernels import (
    BlockShape,
    EpilogueLayer,
    Grid,
    Kernel,
    Source,
    eights,
    epilogue_layer,
    specialised,
)
from bnnrt.plugins.specialiser.problems.operands import pools
from bnnrt.plugins.specialiser.target import Target

_BLOCK = BlockShape(128)
_MOST_SHARED_CHANNELS = 1024  # of two pixels that one warp normalises
_DEEPEST_HEAD = 128  # its trits fill a slice
_QUERIES, _KEYS = 64, 128  # of a block, at a time


@dataclass(frozen=True)
class BitProductLayer(EpilogueLayer):
    left: Port
    right: Port
    depth: int  # of a head
    scores: bool


@dataclass(frozen=True)
class LineSoftmaxLayer(EpilogueLayer):
    input: Source
    reduce: Reduce


@dataclass(frozen=True)
class RowNormLayer(EpilogueLayer):
    input: Source
    epsilon_bits: int
    centres: bool
    pixels: int  # of a warp


@dataclass(frozen=True)
class AttentionShape:
    queries: Source
    keys: Source
    values: Source
    mask: Port | None
    softmax: bool
    reduce: Reduce
    tiles: int  # of the queries
    chunks: int  # of the keys


def norms(layer: Layer, target: Target) -> list[tuple[int, Kernel]]:
    """Each with its first batch. Pixels share a warp once there are enough of them to fill the GPU."""
    assert layer.norm
    image, epsilon = layer.inputs[0], int(np.float32(layer.norm.epsilon).view(np.uint32))
    whole, kernels = Source(image, 0, image.channels), []
    for each in (1, 2) if layer.channels <= _MOST_SHARED_CHANNELS else (1,):
        norm = RowNormLayer(
            **vars(epilogue_layer(layer)), input=whole, epsilon_bits=epsilon, centres=layer.norm.centres, pixels=each
        )
        start = ceil_div(16 * each * target.multiprocessors, image.pixels) if each > 1 else 1
        grid = Grid(image.pixels, each * _BLOCK.threads // 32)
        kernels.append((start, specialised("RowNorm", _BLOCK, grid, Layer=norm)))
    return kernels


def alone(layer: Layer) -> Kernel:
    image, pixels, finish = layer.inputs[0], math.prod(layer.extent), vars(epilogue_layer(layer))
    whole = Source(image, 0, image.channels)
    if layer.op is Op.LINE_SOFTMAX:
        grid = Grid(image.height * eights(layer), _BLOCK.threads // 4)
        return specialised(
            "LineSoftmax", _BLOCK, grid, Layer=LineSoftmaxLayer(**finish, input=whole, reduce=layer.reduce)
        )
    grid = Grid(pixels * eights(layer), _BLOCK.threads)
    return specialised("BitProduct", _BLOCK, grid, "Arguments<2>", Layer=_product(layer))


def can_fuse(layers: Sequence[Layer]) -> bool:
    """For the scores, a softmax if there is one, and the product with the values."""
    (scores, *softmax, mix), compared = layers, layers[-2]
    if any(layer.gate for layer in layers[:-1]) or any(layer.shortcut for layer in softmax) or any(map(pools, layers)):
        return False
    unrounded = not softmax or (scores.values and scores.values.encoding.dtype == np.float32 and not scores.bits)
    whole_bytes = _depth(mix) % 8 == 0 and (not mix.bits or mix.channels % 32 == 0)
    fits = max(_depth(scores), _depth(mix)) <= _DEEPEST_HEAD and whole_bytes
    return bool(fits and unrounded and not compared.values and (not scores.shortcut or _mask(scores)))


def fused(layers: Sequence[Layer], stored: Port, target: Target) -> Kernel:
    """`stored` is the tensor that holds the queries. If it is wider, the keys and the values follow them there."""
    scores, compared, mix = layers[0], layers[-2], layers[-1]
    operands = [Source(port) for port in (*scores.inputs, mix.inputs[1])]
    if stored.channels > mix.channels == scores.inputs[0].channels:
        operands = [Source(stored, place * mix.channels) for place in range(3)]
    (queries, keys, values), counts = operands, tuple(map(ceil_div, scores.extent, (_QUERIES, _KEYS)))
    # As many blocks as leave a thread the registers that it needs.
    resident = 3 if compared is not scores or _depth(mix) > 64 else 4
    return specialised(
        "Attention",
        BlockShape(_BLOCK.threads, target.unit, blocks_per_sm=resident),
        Grid(scores.channels * counts[0], 1),
        f"AttentionArguments<{len(layers)}>",
        Shape=AttentionShape(queries, keys, values, _mask(scores), compared is not scores, compared.reduce, *counts),
        Scores=_product(scores),
        Compared=epilogue_layer(compared),
        Mix=_product(mix),
    )


def _depth(product: Layer) -> int:
    return product.inputs[1].channels // product.groups


def _product(layer: Layer) -> BitProductLayer:
    left, right = layer.inputs
    return BitProductLayer(
        **vars(epilogue_layer(layer)), left=left, right=right, depth=_depth(layer), scores=layer.scores
    )


def _mask(scores: Layer) -> Port | None:
    """The shortcut, if its keys lie side by side."""
    if not scores.shortcut:
        return None
    (encoding, heads, queries, keys, channels_last), first, span, window, _ = scores.shortcut
    plain = window == UNIT_WINDOW or (window == Window(BROADCAST, Slide()) and queries == 1)
    whole = (first, span) == (0, scores.channels) and (heads == 1 or (heads == span and not channels_last))
    return Port(encoding, heads, queries, keys, False) if plain and whole else None

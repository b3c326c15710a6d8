"""Runs of layers that the specialiser fuses."""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import Op, Port, Shortcut, Step
from bnnrt.plugins.specialiser.schedule import Call
from support.layer_cases import AFFINE, EVERY_STEP, F16, F32, SAME, SIGNS, TERNARY, conv, dense, direct, make, square


def perceptron(widths):
    layers = [make(Op.PACK_BITS, Port(F32, widths[0]))]
    for seed, width in enumerate(widths[1:-1]):
        layers.append(dense(layers[-1].bits, width, bits=TERNARY if width == 70 else SIGNS, seed=seed))
    return [*layers, dense(layers[-1].bits, widths[-1], steps=AFFINE, values=F32)]


def pooled_stem(image, channels, window, pool):
    stem = direct(image, channels, window, float_weights=True, steps=AFFINE, values=F16)
    return [stem, make(Op.POINTWISE, stem.values, window=pool, steps=(Step.SIGN, Step.PRELU), values=F16)]


def downsampling(stored, reduce, apart):
    """A shortcut through a 2×2 pool, which is its reader's own or a layer `apart`."""
    first = conv(Port(SIGNS, 64, 6, 10), 40, SAME, steps=EVERY_STEP, values=stored)
    pool = make(Op.POINTWISE, first.values, window=square(2, 2), reduce=reduce, steps=(), values=stored)
    shortcut = Shortcut(pool.values, 8, 80) if apart else Shortcut(first.values, 8, 80, square(2, 2), reduce)
    second = conv(first.bits, 96, square(3, 2, 1), steps=EVERY_STEP, values=F32, shortcut=shortcut)
    calls = [Call(first, ["x", "s"], ["values", "bits"]), *[Call(pool, ["values"], ["pooled"])] * apart]
    return [*calls, Call(second, ["bits", "pooled" if apart else "values"], ["y", "z"])]


def winograd(form, image, channels, window=SAME, seed=0, **options):
    layer = make(
        Op.WINOGRAD_CONV,
        image,
        channels,
        window,
        float_weights=True,
        seed=seed,
        **{"steps": (), "values": F32} | options,
    )
    weights = np.random.default_rng(seed).normal(size=layer.weights.shape) / np.sqrt(layer.fan_in)
    return replace(layer, form=form, weights=weights.astype(np.float32))

"""Runs of layers that the specialiser fuses."""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import BROADCAST, Op, Port, Reduce, Shortcut, Slide, Step, Window
from bnnrt.plugins.specialiser.schedule import Call
from support.layer_cases import (
    AFFINE,
    EVERY_STEP,
    F16,
    F32,
    FLAGS,
    SAME,
    SIGNS,
    TERNARY,
    UINT2,
    UINT3,
    UINT4,
    about,
    conv,
    dense,
    direct,
    make,
    on_pixels,
    planar,
    square,
)


def perceptron(widths):
    layers = [make(Op.PACK_BITS, Port(F32, widths[0]))]
    for seed, width in enumerate(widths[1:-1]):
        layers.append(dense(layers[-1].bits, width, bits=TERNARY if width == 70 else SIGNS, seed=seed))
    return [*layers, dense(layers[-1].bits, widths[-1], steps=AFFINE, values=F32)]


def few_bit_perceptron():
    first = make(Op.PACK_BITS, Port(F32, 300), bits=UINT2)
    second = about(dense(first.bits, 96, coding=UINT2, bits=UINT3), 0, 2)
    return [first, second, about(dense(second.bits, 10, steps=AFFINE, values=F32), 0.3)]


def pooled_stem(image, channels, window, pool, steps=AFFINE, stored=F16):
    stem = direct(image, channels, window, float_weights=True, steps=steps, values=stored)
    return [stem, make(Op.POINTWISE, stem.values, window=pool, steps=(Step.SIGN, Step.PRELU), values=stored)]


SPLIT_STEM = pooled_stem(planar(3, 21, 20), 40, square(7, 2, 3), square(3, 2, 1), stored=F32)


def pooled_pixels(image, channels, window, steps=AFFINE, stored=F16):
    stem = on_pixels(image, channels, window, float_weights=True, steps=steps, values=stored)
    return [stem, make(Op.POINTWISE, stem.values, window=square(3, 2, 1), values=stored)]


def block_on_pixels(image, stored):
    """A first layer on a uint8 image, and a residual one."""
    first = on_pixels(image, 40, SAME, float_weights=True, steps=(*AFFINE, Step.SIGN), values=stored)
    second = conv(first.bits, 40, SAME, steps=EVERY_STEP, values=stored)
    return [Call(first, ["x"], ["values", "bits"]), Call(second, ["bits", "values"], ["y", "z"])]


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


def shortcut_tower(count, stored=F16, side=12, channels=64):
    """Bi-Real Net's layers, each of which adds its input."""
    steps = (*AFFINE, Step.SHORTCUT, Step.SIGN)
    layer = conv(Port(SIGNS, channels, side, side), channels, SAME, steps=steps, values=stored)
    return [Call(layer, [f"bits{i}", f"values{i}"], [f"values{i + 1}", f"bits{i + 1}"]) for i in range(count)]


def residual_block(seed, stored, few_bits=False, extent=None):
    """A seeded run of layers of one size, as Bi-Real Net, ReActNet or TC-BNN have them, with odd sizes of all kinds."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def offset(layer):
        return about(layer, pick(0, 1, 1.5, -0.3), pick(0, 0.5, 2, None)) if few_bits and pick(0, 1, 1) else layer

    pooled, stride = pick(None, None, Reduce.MAX, Reduce.MEAN), pick(1, 1, 2)
    height, width = (2 * pick(1, 2, 7, 17) - (not pooled and pick(0, 1)) + 2 for _ in range(2))
    if extent:
        height, width = (size + size % 2 * bool(pooled) for size in extent)
    channels, bits = pick(20, 32, 33, 64, 96, 128), pick(SIGNS, SIGNS, FLAGS, TERNARY)
    bits = pick(UINT2, UINT2, UINT3, UINT4, bits) if few_bits else bits
    options = {"steps": pick(EVERY_STEP, (*AFFINE, Step.SIGN)), "values": stored, "bits": bits, "seed": seed}
    if pick(0, 0, 1):
        image = Port(F32, pick(3, 8), height * stride, width * stride, pick(False, True))
        first = direct(image, channels, square(3, stride, 1), **options)
    else:
        first = conv(
            Port(UINT2 if few_bits else SIGNS, pick(32, 40, 128), height * stride, width * stride),
            channels,
            square(3, stride, 1),
            **options,
        )
    calls = [Call(first, ["x", "shortcut"][: len(first.operands)], ["values0", "bits0"])]
    stream, key = first.values, "values0"
    count = pick(1, 2, 3, 4)
    for index in range(1, count + 1):
        image, seed = calls[-1].layer.bits, seed + 1
        window = pick(SAME, SAME, SAME, square(1), square(5, pad=2), Window(Slide(2, 1, 2, 0, 2), Slide(2, 1, 1, 1, 0)))
        options = {"bits": pick(SIGNS, SIGNS, SIGNS, TERNARY), "pad_value": pick(0, 0, 1), "seed": seed}
        if few_bits:
            options["bits"] = pick(SIGNS, TERNARY, UINT2, UINT2, UINT3)
            options["coding"] = pick(
                *(own for own in (SIGNS, TERNARY, UINT2, UINT4) if own.planes * image.encoding.planes <= 4)
            )
        if index < count and pick(0, 0, 1):
            calls.append(
                Call(offset(conv(image, pick(32, 70), window, **options)), [f"bits{index - 1}"], [f"bits{index}"])
            )
            continue
        wider = stream.channels in (32, 64) and pick(0, 0, 1)
        channels = stream.channels * (1 + wider)
        shortcut = pick(Shortcut(stream, 0, channels), Shortcut(stream, 32 * wider, stream.channels))
        options["groups"] = pick(1, 1, 1, 2) if image.channels % 2 == channels % 2 == 0 else 1
        steps = pick(EVERY_STEP, (Step.SHORTCUT, Step.SIGN))
        layer = offset(conv(image, channels, window, steps=steps, values=stored, shortcut=shortcut, **options))
        calls.append(Call(layer, [f"bits{index - 1}", key], [f"values{index}", f"bits{index}"]))
        stream, key = layer.values, f"values{index}"
    if pooled:
        shortcut = Shortcut(stream, 0, stream.channels, square(2, 2), pooled)
        last = conv(
            calls[-1].layer.bits, stream.channels, square(3, 2, 1), steps=EVERY_STEP, values=F32, shortcut=shortcut
        )
        calls.append(Call(last, [f"bits{count}", key], ["y", "z"]))
    return calls


def gated(stored, channels=72, height=12, width=20):
    """Real-to-Binary's layer, after one whose values its gate is made from."""
    first = conv(Port(SIGNS, 64, height, width), channels, SAME, steps=EVERY_STEP, values=stored)
    whole = Window(Slide(height), Slide(width))
    mean = make(Op.POINTWISE, first.values, window=whole, reduce=Reduce.MEAN, steps=AFFINE, values=F32)
    steps = (*AFFINE, Step.GATE, Step.SHORTCUT, Step.SIGN)
    second = conv(first.bits, channels, SAME, steps=steps, values=stored, gate=mean.values)
    return [
        Call(first, ["x", "s"], ["values", "bits"]),
        Call(mean, ["values"], ["gate"]),
        Call(second, ["bits", "gate", "values"], ["y", "z"]),
    ]


def doubling(stored, count=2):
    """ReActNet's way to more channels: several layers on the same bits and shortcut, concatenated."""
    parts = [
        conv(Port(SIGNS, 40, 5, 6), 40, square(1), steps=(*AFFINE, Step.SHORTCUT), values=stored, seed=seed)
        for seed in range(count)
    ]
    joined = make(Op.POINTWISE, tuple(part.values for part in parts), steps=(Step.SIGN, Step.PRELU), values=stored)
    return [*(Call(part, ["x", "s"], [i]) for i, part in enumerate(parts)), Call(joined, range(count), ["y", "z"])]


def attention_run(seed, softmax=None, lengths=None):
    """Scores with or without a mask, a softmax that divides by that Reduce or none, and the product with the values."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    heads, depth = pick((1, 32), (3, 32), (4, 8), (4, 24), (2, 48), (2, 64), (34, 16), (1, 128), (4, 72))
    queries, keys, key_depth = pick(1, 9, 64, 70), pick(1, 31, 40, 128, 197, 264), pick(depth, depth, 5, 100)
    queries, keys = lengths or (queries, keys)
    q, k, v, bits = (pick(SIGNS, FLAGS, TERNARY) for _ in range(4))
    mask = Port(pick(F32, F32, F16), pick(1, heads), pick(1, queries), keys, False)
    added = pick(None, Shortcut(mask, 0, heads, Window(BROADCAST if mask.height == 1 else Slide())))
    steps = (Step.SCALE, *[Step.SHORTCUT] * bool(added), Step.SHIFT)
    tokens, product = (Port(q, heads * key_depth, 1, queries), Port(k, heads * key_depth, 1, keys)), Op.BINARY_MAT_MUL
    options = {"groups": heads, "scores": True, "shortcut": added, "seed": seed}
    reads = ["queries", "keys", *["mask"] * bool(added)]
    if softmax is None:
        calls = [Call(make(product, tokens, heads, steps=(*steps, Step.SIGN), bits=bits, **options), reads, ["bits"])]
    else:
        scores = make(product, tokens, heads, steps=steps, values=F32, **options)
        shares = make(Op.LINE_SOFTMAX, scores.values, bits=bits, reduce=softmax, seed=seed)
        shares.table[:-2] = np.sort(rng.uniform(0.01, 1, (bits.thresholds, heads)) / pick(1, keys), axis=0)
        calls = [Call(scores, reads, ["scores"]), Call(shares, ["scores"], ["bits"])]
    epilogue = pick({"bits": pick(SIGNS, TERNARY)}, {"steps": EVERY_STEP, "values": pick(F32, F16)})
    mix = make(
        product, (calls[-1].layer.bits, Port(v, heads * depth, 1, keys)), heads * depth, groups=heads, **epilogue
    )
    return [*calls, Call(mix, ["bits", "values", "stream"][: len(mix.operands)], ["y", "y bits"][: len(mix.results)])]

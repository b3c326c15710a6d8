"""Layers with random constants, for holding kernels against the reference.

Float operands and weights are multiples of a power of two, small enough that every partial sum is exact in float32.
The order of a sum then cannot matter, and the comparison can be bit for bit.
"""

from dataclasses import replace

import numpy as np

from bnnrt.core.layers import (
    UNIT_WINDOW,
    Border,
    Encoding,
    Form,
    Layer,
    Norm,
    Op,
    Port,
    Reduce,
    Shortcut,
    Slide,
    Step,
    Window,
)
from bnnrt.core.packing import encode, filters, pack, pack_levels

F32, F16, SIGNS, FLAGS, TERNARY, U8, UINT2, UINT3, UINT4 = Encoding
SIGN, AFFINE = (Step.SIGN,), (Step.SCALE, Step.SHIFT)
EVERY_STEP = (*AFFINE, Step.SHORTCUT, Step.PRELU, Step.SIGN, Step.FLOOR, Step.CEILING)
GATED = (Step.SCALE, Step.GATE, Step.PRELU, Step.SHORTCUT, Step.SIGN)


def square(size, stride=1, pad=0, dilation=1):
    return Window(*[Slide(size, stride, dilation, pad, pad)] * 2)


def make(op, inputs, channels=None, window=UNIT_WINDOW, *, steps=SIGN, bits=SIGNS, values=None, channels_last=True,
         pool=UNIT_WINDOW, shortcut=None, float_weights=False, seed=0, **core):  # fmt: skip
    rng = np.random.default_rng(seed)
    inputs = (inputs,) if isinstance(inputs, Port) else inputs
    channels = channels or len(core.get("picks", ()))
    layer = Layer(op, inputs, channels or sum(port.channels for port in inputs), window, steps=steps, pool=pool, **core)
    channels, extent = layer.channels, layer.extent
    if Step.SHORTCUT in steps:
        shortcut = shortcut or Shortcut(Port(values, channels, *extent, channels_last), 0, channels)
    layer = replace(
        layer,
        shortcut=shortcut,
        bits=Port(bits, channels, *pool.outputs(*extent)) if Step.SIGN in steps else None,
        values=None if values is None else Port(values, channels, *extent, channels_last),
    )
    spread, weights = 1, None
    if op.has_weights:
        shape = (layer.filter_count, window.y.size, window.x.size, inputs[0].channels // layer.groups)
        weights = (
            (rng.integers(-4, 5, shape) / 4).astype(np.float32) if float_weights else pack(rng.random(shape) < 0.5)
        )
        weights = (
            weights if layer.coding is SIGNS else pack_levels(rng.choice(layer.coding.levels, shape), layer.coding)
        )
        spread = np.sqrt(layer.fan_in) * (inputs[0].encoding.planes * layer.coding.planes if layer.is_few_bit else 1)
    rows = []
    for step in steps:
        if step is Step.SIGN:  # whole numbers, so that sums tie with them
            thresholds = np.sort(np.round(rng.normal(0, spread, (bits.thresholds, channels))), axis=0)
            thresholds[:, 1::11], thresholds[:, 2::13], thresholds[:, 3::17] = np.nan, 1e9, -1e9
            rows += [*thresholds, *[rng.random(channels) < 0.3 for _ in range(2)]]
        elif layer.rows(step):
            rows.append(rng.normal({Step.FLOOR: -spread, Step.CEILING: spread}.get(step, 0), 1, channels))
    return replace(layer, weights=weights, table=np.array(rows, np.float32).reshape(-1, channels))


def conv(image, channels, window, **options):
    return make(Op.BINARY_CONV, image, channels, window, **options)


def dense(image, channels, op=Op.BINARY_FC, **options):
    return make(op, image, channels, Window(Slide(image.height), Slide(image.width)), **options)


def direct(image, channels, window, **options):
    return make(Op.DIRECT_CONV, image, channels, window, **options)


def on_pixels(image, channels, window, fractions=True, **options):
    """A shift for the `fractions` of its zero points joins the layer's own on a GPU, and so rounds differently."""
    rng = np.random.default_rng(image.channels)
    zeros = rng.integers(100, 140, image.channels) + fractions * rng.integers(1, 8, image.channels) / 8
    layer = direct(image, channels, window, zero_points=zeros.astype(np.float32), **options)
    table = [np.vstack([64 * own[:-2], own[-2:]]) if step is Step.SIGN else own for step, own in layer.epilogue()]
    return replace(layer, table=np.vstack([layer.table[:0], *table]))


def about(layer, zero, filters_zero=None):
    """With zero points: each filter's own, unless one is given. The table moves with the sums, so signs still vary."""
    zeros = np.random.default_rng(0).normal(size=layer.channels) if filters_zero is None else filters_zero
    zeros, table = np.broadcast_to(zeros, layer.channels), layer.table.copy()
    weights = filters(layer).sum((1, 2, 3)) - zeros * layer.fan_in
    middle = np.round((np.mean(layer.inputs[0].encoding.levels) - zero) * weights)
    if layer.steps[:2] == AFFINE:
        table[1] -= table[0] * middle
    elif layer.steps in (SIGN, (Step.SHORTCUT, Step.SIGN)):
        table[:-2] += middle
    return replace(layer, table=table, zero_points=np.append(zero, zeros).astype(np.float32))


def rising(layer):
    """With no channel whose pool takes the smallest value, and none whose thresholds are beyond a half's range."""
    table = np.where(np.abs(layer.table) > 1e6, 5, layer.table)
    table[-2] = 0
    return replace(layer, table=table)


def planar(channels, height, width, encoding=F32):
    return Port(encoding, channels, height, width, False)


SAME = square(3, pad=1)
LOPSIDED = Window(Slide(2, 2, 1, 0, 1), Slide(5, 1, 2, 3, 1))
MARGINS = Window(Slide(before=2, after=1), Slide(before=1, after=3))

CASES = {
    "fc": dense(Port(SIGNS, 1024), 256),
    "fc-odd": dense(Port(SIGNS, 785), 77),
    "fc-one-bit": dense(Port(SIGNS, 1), 1),
    "fc-of-an-image": dense(Port(SIGNS, 40, 3, 5), 100),
    "fc-ternary": dense(Port(TERNARY, 70, 2, 1), 33, bits=TERNARY),
    "fc-logits": dense(Port(SIGNS, 512), 10, steps=AFFINE, values=F32),
    "fc-half-logits": dense(Port(FLAGS, 192), 1000, steps=AFFINE, values=F16),
    "fc-past-16-bit-sums": dense(Port(SIGNS, 512, 7, 7), 96),
    "fc-streamed": dense(Port(SIGNS, 9216), 512, steps=(*AFFINE, Step.SIGN), values=F16),
    "fc-past-shared-memory": dense(Port(SIGNS, 70001), 40, steps=(*AFFINE, Step.SIGN), values=F32),
    "fc-per-token": make(Op.BINARY_FC, Port(SIGNS, 96, 1, 7), 72, steps=AFFINE, values=F32),
    **{f"conv-{c}-channels": conv(Port(SIGNS, c, 7, 9), c + 3, SAME) for c in (3, 33, 64, 96, 128, 192, 256, 512)},
    "conv-pooled": conv(Port(SIGNS, 128, 8, 8), 128, SAME, pool=square(2, 2)),
    "conv-pooled-odd": conv(Port(SIGNS, 64, 7, 5), 48, SAME, pool=square(2, 2)),
    "conv-pooled-ternary": conv(Port(TERNARY, 20, 6, 6), 20, SAME, pool=square(2, 2), bits=TERNARY),
    "conv-overlapping-pool": conv(Port(SIGNS, 32, 9, 9), 70, SAME, pool=square(3, 2, 1), bits=TERNARY),
    "conv-valid": conv(Port(SIGNS, 64, 6, 6), 64, square(3)),
    "conv-strided": conv(Port(SIGNS, 128, 9, 9), 256, square(3, 2, 1)),
    "conv-5x5": conv(Port(SIGNS, 64, 8, 8), 192, square(5, pad=2)),
    "conv-7x7-on-2x3": conv(Port(SIGNS, 96, 2, 3), 32, square(7, pad=3)),
    "conv-1x1": conv(Port(FLAGS, 160, 5, 5), 40, UNIT_WINDOW),
    "conv-1x1-padded": conv(Port(SIGNS, 32, 1, 1), 32, square(1, 2, 2)),
    "conv-lopsided": conv(Port(SIGNS, 40, 7, 12), 24, LOPSIDED),
    "conv-1d": conv(Port(SIGNS, 32, 1, 80), 32, Window(Slide(), Slide(41, 3, 1, 20, 20))),
    "conv-pad-plus": conv(Port(SIGNS, 33, 5, 5), 40, SAME, pad_value=1),
    "conv-pad-minus": conv(Port(SIGNS, 33, 5, 5), 40, square(3, 1, 2, 2), pad_value=-1),
    "conv-flags-pad-plus": conv(Port(FLAGS, 48, 5, 5), 40, SAME, pad_value=1, bits=FLAGS),
    "conv-groups": conv(Port(SIGNS, 48, 6, 6), 36, SAME, groups=2),
    "conv-depthwise-ternary": conv(Port(TERNARY, 40, 6, 6), 80, SAME, groups=40, steps=(), values=F32),
    "conv-past-16-bit-sums": conv(Port(SIGNS, 2048, 3, 4), 64, SAME),
    "residual": conv(Port(SIGNS, 64, 6, 6), 64, SAME, steps=EVERY_STEP, values=F32),
    "residual-half": conv(Port(SIGNS, 128, 6, 6), 136, SAME, steps=EVERY_STEP, values=F16),
    "residual-planar": conv(Port(SIGNS, 20, 5, 7), 21, SAME, steps=EVERY_STEP, values=F32, channels_last=False),
    "residual-pooled-bits": conv(Port(SIGNS, 32, 6, 6), 32, SAME, steps=EVERY_STEP, values=F32, pool=square(2, 2)),
    "residual-max-padded": conv(
        Port(SIGNS, 32, 8, 8), 64, square(3, 2, 1), steps=EVERY_STEP, values=F16,
        shortcut=Shortcut(Port(F16, 32, 8, 8), 16, 32, square(2, 2)),
    ),
    "residual-mean-repeated": conv(
        Port(SIGNS, 12, 7, 7), 27, square(3, 2, 1), steps=EVERY_STEP, values=F32,
        shortcut=Shortcut(planar(12, 7, 7), 1, 24, square(3, 2, 1), Reduce.MEAN_INSIDE),
    ),
    "w1a2": conv(Port(UINT2, 128, 6, 7), 256, SAME, bits=UINT2),
    "w1a2-pooled": conv(Port(UINT2, 64, 6, 6), 96, SAME, bits=UINT2, pool=square(2, 2)),
    "w1a3-pooled-sums": rising(conv(Port(UINT3, 96, 6, 7), 96, SAME, bits=UINT3, pool=square(2, 2))),
    "w2a2-pooled-sums": rising(
        about(conv(Port(UINT2, 32, 4, 4), 32, SAME, coding=UINT2, bits=TERNARY, pool=square(2, 2)), 0, 2)
    ),
    "w1a2-odd": conv(Port(UINT2, 33, 7, 12), 45, LOPSIDED, bits=UINT3, pool=square(2, 2), pad_value=1),
    "w1a3-signed": about(conv(Port(UINT3, 40, 7, 7), 32, SAME, bits=UINT4, pool=square(3, 2, 1)), 4, 0),
    "w1a4-residual": conv(Port(UINT4, 96, 5, 5), 40, SAME, steps=EVERY_STEP, values=F16, bits=UINT4),
    "w1a2-fc": dense(Port(UINT2, 512, 2, 2), 128, bits=UINT2),
    "w2a1": conv(Port(SIGNS, 64, 6, 6), 64, SAME, coding=TERNARY),
    "w2a2": about(conv(Port(UINT2, 512, 4, 5), 128, square(2, 1, 1), coding=UINT2, bits=UINT2), 0, 2),
    "w2a2-halves": about(conv(Port(UINT2, 20, 6, 6), 50, SAME, coding=UINT2, steps=AFFINE, values=F32), 1.5, 1.5),
    "w2a2-ternary-fc": dense(Port(TERNARY, 784), 64, coding=TERNARY, bits=TERNARY),
    "w2a2-past-16-bit-sums": about(dense(Port(UINT2, 9216), 128, coding=UINT2, values=F32), 0, 0.5),
    "w4a1": about(conv(Port(FLAGS, 32, 5, 5), 32, square(3, 2, 1), coding=UINT4, pad_value=-1), 0, 7),
    "w1a2-groups": about(conv(Port(UINT2, 48, 6, 6), 36, SAME, groups=2, bits=UINT2), 2, 0),
    "w2a2-groups": conv(Port(UINT2, 60, 5, 6), 96, square(3, 1, 2, 2), groups=3, coding=TERNARY, values=F32),
    "w2a2-depthwise": about(conv(Port(TERNARY, 20, 6, 6), 40, SAME, groups=20, coding=UINT2, values=F32), 0.3),
    "offsets": about(conv(Port(SIGNS, 48, 6, 6), 48, SAME, steps=EVERY_STEP, values=F32), -0.57),
    "offsets-deep": about(conv(Port(UINT2, 512, 3, 3), 128, square(2, 1, 1), values=F32, pad_value=1), 0.21),
    "gate": conv(Port(SIGNS, 64, 6, 6), 72, SAME, steps=GATED, values=F16, gate=Port(F32, 72)),
    "gate-early": conv(Port(SIGNS, 64, 4, 8), 40, SAME, steps=GATED, values=F32, gate=Port(F16, 40)),
    "gate-map": conv(Port(SIGNS, 32, 5, 7), 21, SAME, steps=GATED, values=F32, gate=Port(F16, 1, 5, 7)),
    "gate-sample": direct(planar(3, 6, 6), 40, SAME, steps=GATED, values=F32, gate=Port(F32, 1), bits=UINT2),
    "gate-whole": make(Op.POINTWISE, Port(F32, 20, 4, 5), steps=GATED, values=F32, gate=planar(20, 4, 5)),
    "residual-sliced": conv(
        Port(SIGNS, 32, 6, 6), 32, SAME, steps=EVERY_STEP, values=F32,
        shortcut=Shortcut(Port(F32, 96, 6, 6), -48, 80),
    ),
    "residual-sliced-odd": conv(
        Port(SIGNS, 32, 3, 3), 20, SAME, steps=EVERY_STEP, values=F32,
        shortcut=Shortcut(Port(F16, 32, 6, 6), -11, 31, square(2, 2)),
    ),
    "direct-two-bits": rising(direct(planar(3, 8, 8), 128, SAME, bits=UINT2, pool=square(2, 2))),
    "direct": direct(planar(3, 9, 8), 128, SAME),
    "direct-pooled": direct(planar(1, 10, 10), 20, square(5), pool=square(2, 2)),
    "direct-ternary": direct(planar(3, 6, 6), 33, SAME, bits=TERNARY),
    "direct-7x7": direct(planar(3, 17, 19), 64, square(7, 4, 3), steps=(Step.SIGN, *AFFINE), values=F32),
    "direct-11x11": direct(planar(3, 24, 24), 64, square(11, 4, 5), pool=square(2, 2)),
    "direct-stem": direct(planar(3, 37, 28), 70, square(7, 2, 3), float_weights=True, steps=EVERY_STEP, values=F16),
    "direct-stem-3x3": direct(planar(4, 10, 16, F16), 24, square(3, 2), pool=square(2, 2)),
    "direct-lopsided": direct(planar(5, 7, 12), 24, LOPSIDED, float_weights=True, steps=AFFINE, values=F32),
    "direct-half": direct(planar(3, 8, 8, F16), 32, SAME, float_weights=True),
    "direct-channels-last": direct(Port(F32, 3, 8, 8), 40, square(3, 2, 1), float_weights=True),
    "direct-1x1": direct(Port(F32, 64, 5, 5), 128, UNIT_WINDOW, float_weights=True, steps=EVERY_STEP, values=F32),
    "direct-1x1-half": direct(Port(F16, 24, 5, 5), 48, square(1, 2), float_weights=True, steps=(), values=F16),
    "direct-1x1-planar": direct(planar(20, 5, 5), 8, UNIT_WINDOW, steps=(), values=F32, channels_last=False),
    "direct-fc": dense(planar(2, 5, 7), 10, Op.DIRECT_CONV, float_weights=True, steps=AFFINE, values=F32),
    "direct-fc-deep": dense(Port(F32, 2048), 70, Op.DIRECT_CONV),
    "uint8": on_pixels(Port(U8, 3, 9, 7), 40, SAME, float_weights=True),
    "uint8-planar": on_pixels(planar(3, 7, 9, U8), 128, SAME, pool=square(2, 2)),
    "uint8-grey": on_pixels(planar(1, 10, 11, U8), 20, square(5), float_weights=True, bits=TERNARY, values=F32),
    "uint8-rgba": on_pixels(Port(U8, 4, 6, 6), 33, SAME, False, float_weights=True, steps=EVERY_STEP, values=F16),
    "uint8-lopsided": on_pixels(Port(U8, 5, 7, 12), 24, LOPSIDED, float_weights=True, steps=(), values=F32),
    "uint8-20-channels": on_pixels(Port(U8, 20, 5, 4), 24, square(3, 2, 1), steps=(), values=F32),
    "uint8-7x7": on_pixels(Port(U8, 3, 17, 19), 64, square(7, 2, 3), float_weights=True, steps=(), values=F32),
    "uint8-stem": on_pixels(Port(U8, 3, 37, 28), 70, square(7, 2, 3), float_weights=True, values=F32),
    "uint8-stem-planar": on_pixels(planar(3, 24, 24, U8), 64, square(11, 4, 5), pool=square(2, 2)),
    "uint8-stem-valid": on_pixels(Port(U8, 4, 11, 16), 24, square(3, 2), float_weights=True, steps=(), values=F16),
    "uint8-fc": on_pixels(planar(3, 5, 7, U8), 10, Window(Slide(5), Slide(7)), float_weights=True, values=F32),
    "uint8-fc-deep": on_pixels(Port(U8, 784), 70, UNIT_WINDOW),
    "winograd": make(  # this form's matrices are dyadic, so its sums are exact too
        Op.WINOGRAD_CONV, Port(F32, 20, 5, 6), 40, SAME, float_weights=True, steps=AFFINE, values=F32, form=Form.F2X2
    ),
    "pack": make(Op.PACK_BITS, Port(F32, 784)),
    "pack-planar": make(Op.PACK_BITS, planar(37, 5, 3, F16), bits=TERNARY),
    "pack-pooled": make(Op.PACK_BITS, planar(16, 6, 6), pool=square(2, 2)),
    "pack-concatenated": make(Op.PACK_BITS, (Port(F32, 16, 3, 3), planar(5, 3, 3), Port(F16, 24, 3, 3))),
    "pack-uint8": make(Op.PACK_BITS, Port(U8, 784), steps=(Step.SCALE, Step.SIGN)),
    "pointwise-uint8": make(Op.POINTWISE, (Port(U8, 8, 5, 3), planar(3, 5, 3, U8)), steps=AFFINE, values=F32),
    "unpack": make(Op.UNPACK_BITS, Port(TERNARY, 45, 3, 2), steps=(Step.SCALE,), values=F32, channels_last=False),
    "pointwise": make(Op.POINTWISE, Port(F32, 24, 4, 4), steps=EVERY_STEP, values=F16),
    "max-pool": make(Op.POINTWISE, Port(F32, 64, 9, 9), window=square(3, 2, 1), values=F32),
    "mean-pool": make(Op.POINTWISE, planar(9, 7, 7), window=square(3, 2, 1), reduce=Reduce.MEAN, steps=(), values=F32),
    "global-pool": make(Op.POINTWISE, Port(F16, 48, 7, 7), window=square(7), reduce=Reduce.MEAN, steps=(), values=F32),
    "unpack-digits": make(Op.UNPACK_BITS, Port(UINT3, 45, 3, 2), steps=(*AFFINE, Step.HARD_SWISH), values=F32),
    "slice": make(Op.POINTWISE, (Port(F32, 32, 3, 4), Port(F16, 24, 3, 4)), picks=(*range(16, 52),), values=F16),
    "shuffle": make(
        Op.POINTWISE, (planar(9, 6, 6), Port(F32, 16, 6, 6), Port(SIGNS, 7, 6, 6)), window=square(2, 2), values=F32,
        picks=tuple(np.arange(32).reshape(2, 16).T.ravel().tolist()[:29]),
    ),
    "pad-reflect": make(Op.POINTWISE, Port(F32, 16, 3, 4), window=MARGINS, border=Border.REFLECT, values=F32),
    "pad-edge": make(Op.POINTWISE, Port(UINT2, 9, 1, 2), window=MARGINS, border=Border.EDGE, values=F32),
    "pad-wrap": make(Op.POINTWISE, planar(5, 2, 3), window=MARGINS, border=Border.WRAP, values=F32),
    "large-mean": make(Op.POINTWISE, Port(F16, 72, 37, 37), window=square(37), reduce=Reduce.MEAN, values=F32),
    "large-max": make(
        Op.POINTWISE, (planar(5, 9, 9), Port(F32, 8, 9, 9)), window=square(9), picks=(12, 0, 3), values=F32
    ),
    "softmax": make(Op.ROW_SOFTMAX, Port(F32, 1000), steps=(), values=F32),
    "log-softmax": make(Op.ROW_LOG_SOFTMAX, Port(F16, 10), steps=(), values=F16),
}  # fmt: skip
NORMALISING = [
    {"op": Op.ROW_NORM, "norm": Norm(2**-16, centres=True)},
    {"op": Op.ROW_NORM, "norm": Norm(0.5, centres=False)},
    {"op": Op.LINE_SOFTMAX, "reduce": Reduce.MEAN},
    {"op": Op.LINE_SOFTMAX, "reduce": Reduce.MAX},
]


def operands_of(layer, batch, seed=1):
    return tensors_for(layer.operands, batch, seed)


def tensors_for(ports, batch, seed=1):
    rng = np.random.default_rng(seed)

    def sample(port):
        shape, encoding = (batch, port.height, port.width, port.channels), port.encoding
        if encoding.packed:
            return encode(encoding.low + encoding.gain * rng.integers(0, encoding.thresholds + 1, shape), port)
        return encode(rng.integers(0, 256, shape) if encoding is U8 else rng.integers(-512, 513, shape) / 256, port)

    return [sample(port) for port in ports]


def assert_same(results, expected):
    for got, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def run(model, operands):
    return list(model.run({f"x{i}": operand for i, operand in enumerate(operands)}).values())

"""Runs of layers at any size, one for each family of general kernels. Each is a function of a height and a width."""

from dataclasses import replace
from functools import partial

import pytest

from bnnrt.core.layers import ANY, BROADCAST, SAME, Norm, Op, Port, Reduce, Shortcut, Slide, Step, Window
from bnnrt.plugins.specialiser.schedule import Call
from bnnrt.plugins.specialiser.target import Precision
from support.gpu_harness import general, in_a_row, opened
from support.layer_cases import (
    AFFINE,
    CASES,
    EVERY_STEP,
    F16,
    F32,
    GATED,
    SIGNS,
    U8,
    conv,
    direct,
    make,
    planar,
    square,
)
from support.random_layers import resized, upsampling
from support.runs import attention_run, pooled_pixels, pooled_stem, residual_block, shortcut_tower
from support.schedules import take_any_plan

EXACT, FP16 = Precision
POOL = square(3, 2, 1)


def alone(layer, height, width):
    own = resized(resized(layer, 50, 50) or layer, height, width)
    return own and alone_at_its_size(own)


def stem(image, stored, height, width, pool=POOL):
    image = image._replace(height=height, width=width)
    if image.encoding is U8:
        return in_a_row(pooled_pixels(image, 64, square(7, 2, 3), stored=stored))
    layers = pooled_stem(image, 64, square(7, 2, 3), pool, stored=stored)
    return min(layers[1].extent) > 0 and in_a_row(layers)


def whole_image(reduce, height, width):
    whole = Window(Slide(ANY), Slide(ANY))
    layer = make(Op.POINTWISE, Port(F16, 72, height, width), window=whole, reduce=reduce, steps=(), values=F32)
    return in_a_row([replace(layer, values=Port(F32, 72))])


def same_padding(height, width):
    window = Window(Slide(5, 2, 1, 0, SAME), Slide(4, 3, 2, SAME, 0))
    return in_a_row([conv(Port(SIGNS, 40, height, width), 20, window, pool=Window(*[Slide(3, 2, 1, 0, SAME)] * 2))])


def along_one_axis(height, width):
    """A gate that has only lines, and a shortcut that has only columns."""
    added = Shortcut(Port(F32, 24, 1, width), 0, 24, Window(y=BROADCAST))
    image, gate = Port(SIGNS, 32, height, width), Port(F32, 24, height, 1)
    return alone_at_its_size(conv(image, 24, square(3, pad=1), steps=GATED, values=F32, gate=gate, shortcut=added))


def alone_at_its_size(layer):
    return [Call(layer, range(len(layer.operands)), range(-len(layer.results), 0))]


def sequence(_, length):
    window, steps = Window(x=Slide(5, 1, 2, 8, 0)), (*AFFINE, Step.SHORTCUT, Step.SIGN)
    layer = conv(Port(SIGNS, 64, 1, length), 64, window, steps=steps, values=F16)
    return [Call(layer, [f"bits{i}", f"values{i}"], [f"values{i + 1}", f"bits{i + 1}"]) for i in range(3)]


_HALO = direct(Port(F16, 40, 5, 5), 72, square(3, pad=1), float_weights=True, steps=EVERY_STEP, values=F16)
_PLANAR_HALO = direct(planar(21, 5, 5), 20, square(3, 1, 2, 2), float_weights=True, steps=(), values=F32)
_DEEP = conv(Port(SIGNS, 1280, 3, 3), 128, square(3, 2, 1))
_NORM = make(Op.ROW_NORM, Port(F16, 300, 1, 7), steps=AFFINE, values=F32, norm=Norm(1e-5, centres=True))
_SOFTMAX = make(Op.ROW_SOFTMAX, planar(21, 3, 3), steps=(), values=F32)

LAYERS = {
    **{name: (partial(alone, layer), EXACT) for name, layer in CASES.items() if layer.inputs[0].pixels > 1},
    **{f"{name}-fp16": (partial(alone, CASES[name]), FP16) for name in CASES if "stem" in name or "11x11" in name},
    **{f"upsampling-{seed}": (partial(alone, upsampling(seed)), EXACT) for seed in range(8)},
    "halo": (partial(alone, _HALO), FP16),
    "halo-planar": (partial(alone, _PLANAR_HALO), FP16),
    "streamed": (partial(alone, _DEEP), EXACT),
    "norm": (partial(alone, _NORM), EXACT),
    "softmax": (partial(alone, _SOFTMAX), EXACT),
    "whole-mean": (partial(whole_image, Reduce.MEAN), EXACT),
    "whole-max": (partial(whole_image, Reduce.MAX), EXACT),
    "same-padding": (same_padding, EXACT),
    "along-one-axis": (along_one_axis, EXACT),
}
STEMS = {
    "stem": (partial(stem, planar(3, 1, 1), F16), FP16),
    "stem-exact": (partial(stem, planar(3, 1, 1), F32), EXACT),
    "stem-valid-pool": (partial(stem, planar(2, 1, 1, F16), F16, pool=square(3, 2)), FP16),
    "stem-pixels": (partial(stem, Port(U8, 3), F16), FP16),
}


def _block(seed, stored, height, width):
    return residual_block(seed, stored, few_bits=seed % 4 == 3, extent=(height, width))


def bi_real_stages(height, width):
    """The model adds the halves of its size rounded down and up, so that is even, and the pool need not be stored."""
    calls = [call._replace(layer=resized(call.layer, 2 * height, 2 * width)) for call in shortcut_tower(2)]
    pool = make(Op.POINTWISE, calls[-1].layer.values, window=square(2, 2), reduce=Reduce.MEAN, steps=(), values=F16)
    wider = direct(pool.values, 128, square(1), steps=AFFINE, values=F16)
    strided = conv(calls[-1].layer.bits, 128, square(3, 2, 1), steps=EVERY_STEP, values=F16)
    calls += [Call(pool, ["values2"], ["pooled"]), Call(wider, ["pooled"], ["wider"])]
    return [*calls, Call(strided, ["bits2", "wider"], ["y", "z"])]


def _attention(seed, softmax, *lengths):
    return attention_run(seed, softmax, lengths)


BLOCKS = {
    **{f"block-{n}": (partial(_block, n, (F16, F32)[n % 3 == 2]), (FP16, EXACT)[n % 3 == 2]) for n in range(20)},
    "block-bi-real": (bi_real_stages, FP16),
    "block-sequence": (sequence, FP16),
}
ATTENTION = {
    f"attention-{n}": (partial(_attention, n, (None, None, Reduce.MEAN, Reduce.MAX)[n % 4]), EXACT) for n in range(12)
}
LONG_ATTENTION = "attention-7"  # none of its operands has a value for each score
RUNS = LAYERS | STEMS | BLOCKS | ATTENTION


def any_size(name):
    return opened(RUNS[name][0](50, 50))


def general_assembly(name, target):
    """A block has room for lines of 30 pixels, and a second one for 60."""
    at_size, precision = RUNS[name]
    with pytest.MonkeyPatch.context() as patch:
        take_any_plan(patch, list(RUNS).index(name))
        return general(any_size(name), target, precision, at_size(30, 30) if name in BLOCKS else None)

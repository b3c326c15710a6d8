"""`halo_conv` against the reference, bit for bit and in dirty memory."""

from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core.layers import Form, Op, Port, Reduce, Slide, Step, Window
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.kernels import halo_conv, winograd_halo
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.problems.winograd import Winograd
from bnnrt.plugins.specialiser.target import Precision, Unit
from support.gpu_harness import assembled, here, in_a_row, launcher, run_launcher
from support.layer_cases import (
    AFFINE,
    EVERY_STEP,
    F16,
    F32,
    SAME,
    TERNARY,
    assert_same,
    direct,
    make,
    operands_of,
    planar,
    square,
)
from support.schedules import computed

pytestmark = pytest.mark.gpu


def floats(image, channels, window=SAME, steps=AFFINE, values=F16, **options):
    return direct(image, channels, window, float_weights=True, steps=steps, values=values, **options)


LAYERS = {
    "one-part": floats(Port(F16, 64, 7, 9), 64, steps=()),
    "deep": floats(Port(F16, 328, 5, 3), 136, steps=EVERY_STEP),
    "narrow": floats(Port(F16, 16, 9, 11), 10, values=F32),
    "odd-channels": floats(Port(F16, 21, 6, 5), 33, steps=EVERY_STEP),
    "float32": floats(Port(F32, 40, 4, 13), 72, steps=EVERY_STEP, values=F32),
    "planes": floats(planar(70, 9, 5), 24, values=F32, channels_last=False),
    "half-planes": floats(planar(32, 3, 7, F16), 40, channels_last=False),
    "wide": floats(Port(F16, 24, 3, 301), 16),
    "one-pixel": floats(Port(F16, 48, 1, 1), 32),
    "valid": floats(Port(F16, 32, 8, 7), 48, square(3)),
    "overpadded": floats(Port(F16, 16, 4, 5), 32, square(3, pad=4)),
    "5x5": floats(Port(F16, 32, 6, 9), 64, square(5, pad=2)),
    "lopsided": floats(Port(F16, 56, 7, 12), 24, Window(Slide(2, 1, 3, 0, 1), Slide(4, 1, 2, 3, 1))),
    "signs": direct(Port(F16, 32, 6, 6), 130, SAME, bits=TERNARY),
    "pooled-bits": floats(Port(F16, 32, 7, 11), 64, steps=(Step.SIGN,), values=None, pool=square(2, 2)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_every_tile(name):
    layer, target = LAYERS[name], here(Unit.WARPGROUP)
    problem, operands = Problem(layer, Precision.FP16), operands_of(layer, 7)
    expected, tiles = reference.run(layer, operands), halo_conv.options(problem, target)
    assert halo_conv.applies(problem, target)
    many = 2 * 256 * target.multiprocessors // problem.rows + 3  # so that blocks go round their rings
    for tile in tiles:
        launch = launcher(layer, target, Precision.FP16, tile)
        for batch in (1, many):
            rows = np.arange(batch) % 7
            assert_same(launch([own[rows] for own in operands]), [own[rows] for own in expected])


def test_all_tiles_sum_in_one_order():
    rng, target = np.random.default_rng(0), here(Unit.WARPGROUP)
    layer = floats(Port(F16, 200, 5, 6), 72, steps=(), values=F32)
    layer = replace(layer, weights=rng.standard_normal(layer.weights.shape, np.float32))
    image = rng.standard_normal((19, 5, 6, 200)).astype(np.float16)
    tiles = halo_conv.options(Problem(layer, Precision.FP16), target)
    first, *others = (launcher(layer, target, Precision.FP16, tile)([image]) for tile in tiles)
    for other in others:
        assert_same(other, first)


@pytest.mark.parametrize("reduce", [Reduce.MAX, Reduce.MEAN])
@pytest.mark.parametrize("extent", [(6, 10), (2, 150)])
def test_it_stores_a_pool_of_its_values(extent, reduce):
    layer = floats(Port(F16, 32, *extent), 40)
    pool = make(Op.POINTWISE, layer.values, window=square(2, 2), reduce=reduce, steps=(), values=F16)
    calls, target = in_a_row([layer, pool]), here(Unit.WARPGROUP)
    assert len(assembled(calls, target, Precision.FP16).schedule.groups) == 1
    launch, (image,), (expected,) = run_launcher(calls, target, Precision.FP16), operands_of(layer, 3), computed(calls)
    for rows in (np.arange(batch) % 3 for batch in (1, 20, 1201)):
        assert_same(launch([image[rows]]), [expected[rows]])


@pytest.mark.parametrize("name", [name for name, layer in LAYERS.items() if layer.window.suits_winograd])
def test_f2_on_the_same_pipeline(name):
    """Its matrices are dyadic, and with these inputs it rounds nothing."""
    layer, target = replace(LAYERS[name], op=Op.WINOGRAD_CONV, form=Form.F2), here(Unit.WARPGROUP)
    assert winograd_halo.applies(Winograd(layer, Precision.FP16), target)
    launch, operands = launcher(layer, target, Precision.FP16), operands_of(layer, 7)
    expected = reference.run(layer, operands)
    for rows in (np.arange(batch) % 7 for batch in (1, 1000 * target.multiprocessors // layer.inputs[0].pixels)):
        assert_same(launch([own[rows] for own in operands]), [own[rows] for own in expected])

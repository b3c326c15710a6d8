"""What only a merged run has: kernels for several layers, and shortcuts stored pooled. Each against the reference."""

import numpy as np
import pytest
from gpu_harness import assembled, here, in_a_row, run_launcher, tuners_tiles
from layer_cases import (
    AFFINE,
    EVERY_STEP,
    F16,
    F32,
    SAME,
    SIGNS,
    TERNARY,
    assert_same,
    conv,
    dense,
    direct,
    make,
    operands_of,
    planar,
    square,
)

from bnnrt.layers import Op, Port, Reduce, Shortcut, Step
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.kernels.split_conv import SPLIT_BATCHES
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.schedule import Call
from bnnrt.plugins.specialiser.target import Precision, Unit

pytestmark = pytest.mark.gpu


def check(calls, batches, unit=None, precision=Precision.EXACT, choose=tiles.choose):
    """Large batches repeat a few samples."""
    launch, operands = run_launcher(calls, here(unit), precision, choose), operands_of(calls[0].layer, 23)
    tensors = dict(zip(calls[0].operands, operands, strict=True))
    for layer, reads, writes in calls:
        tensors |= zip(writes, reference.run(layer, [tensors[key] for key in reads]), strict=True)
    for rows in (np.arange(batch) % 23 for batch in batches):
        assert_same(launch([operand[rows] for operand in operands]), [tensors[key][rows] for key in calls[-1].results])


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


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("widths", [(784, 1024, 1024, 10), (37, 2048, 33, 70, 1, 64, 96, 200, 31, 5, 130)])
def test_small_layers_in_one_launch(widths, unit):
    if here(unit).sm < 90:
        pytest.skip("needs the clusters of sm_90 and later")
    check(in_a_row(perceptron(widths)), [edge + side for edge in SPLIT_BATCHES for side in (-1, 0, 1)], unit)


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize(
    "shapes",
    [
        (planar(3, 70, 136), 64, square(7, 2, 3), square(3, 2, 1)),
        (planar(1, 21, 20, F16), 75, square(3, 2), square(3, 2)),
    ],
)
def test_a_stem_with_its_pool(shapes, unit):
    calls = in_a_row(pooled_stem(*shapes))
    assert [group.family for group in assembled(calls, here(unit), Precision.FP16).schedule.groups] == ["pooled_stem"]
    check(calls, (1, 301), unit, Precision.FP16)


@pytest.mark.parametrize("stored", [F16, F32])
@pytest.mark.parametrize("reduce", [Reduce.MAX, Reduce.MEAN])
@pytest.mark.parametrize("apart", [False, True])
def test_a_shortcut_stored_pooled(stored, reduce, apart):
    calls = downsampling(stored, reduce, apart)
    schedule = assembled(calls, here(), Precision.EXACT).schedule
    assert [schedule.tensors[call.results[0]].layout.pixels for call in schedule.calls] == [15, 15]
    check(calls, (1, 301))


def test_every_tile_that_the_tuner_may_choose_stores_a_shortcut_pooled():
    calls = downsampling(F16, Reduce.MEAN, apart=False)
    schedule = assembled(calls, here(), Precision.EXACT).schedule
    for tile in tuners_tiles(schedule.problem(schedule.calls[0]), here()):
        check(
            calls,
            (1, 301),
            choose=lambda problem, target, tile=tile: [(1, tile)] if problem.pooled else tiles.choose(problem, target),
        )

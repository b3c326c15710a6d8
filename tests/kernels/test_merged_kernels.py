"""What only a merged run has: kernels for several layers, and shortcuts stored pooled. Each against the reference."""

import numpy as np
import pytest

from bnnrt.core.layers import Reduce
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.kernels.split_conv import SPLIT_BATCHES
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.target import Precision, Unit
from support.gpu_harness import assembled, here, in_a_row, run_launcher, tuners_tiles
from support.layer_cases import (
    F16,
    F32,
    assert_same,
    operands_of,
    planar,
    square,
)
from support.runs import downsampling, perceptron, pooled_stem

pytestmark = pytest.mark.gpu


def check(calls, batches, unit=None, precision=Precision.EXACT, choose=tiles.choose):
    """Large batches repeat a few samples."""
    launch, operands = run_launcher(calls, here(unit), precision, choose), operands_of(calls[0].layer, 23)
    tensors = dict(zip(calls[0].operands, operands, strict=True))
    for layer, reads, writes in calls:
        tensors |= zip(writes, reference.run(layer, [tensors[key] for key in reads]), strict=True)
    for rows in (np.arange(batch) % 23 for batch in batches):
        assert_same(launch([operand[rows] for operand in operands]), [tensors[key][rows] for key in calls[-1].results])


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

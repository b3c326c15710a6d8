"""Which layers stage their pixels, and what must hold of the halos and tiles that they get."""

import numpy as np
import pytest

from bnnrt.core.layers import Op, Port
from bnnrt.plugins.specialiser.assemble import passes
from bnnrt.plugins.specialiser.kernels.halo_conv import HaloTile
from bnnrt.plugins.specialiser.passes import emit, tiles
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Precision, Target
from support.gpu_harness import in_a_row
from support.layer_cases import F16, F32, SAME, U8, direct, make, square
from support.schedules import HOPPER, TURING, after


def layer_of(image, window=SAME, channels=64):
    return direct(image, channels, window, float_weights=True, steps=(), values=F16)


@pytest.mark.parametrize(
    ("layer", "precision", "target", "staged"),
    [
        (layer_of(Port(F32, 16, 9, 9)), Precision.FP16, HOPPER, True),
        (layer_of(Port(F16, 16, 9, 9)), Precision.EXACT, HOPPER, True),
        (layer_of(Port(F16, 64, 3, 5000)), Precision.FP16, HOPPER, True),
        (layer_of(Port(F32, 16, 9, 9)), Precision.EXACT, HOPPER, False),
        (layer_of(Port(F16, 16, 9, 9)), Precision.FP16, Target.parse("sm_90", wgmma=False), False),
        (layer_of(Port(F16, 8, 9, 9)), Precision.FP16, HOPPER, False),
        (layer_of(Port(U8, 16, 9, 9)), Precision.FP16, HOPPER, False),
        (layer_of(Port(F16, 16, 9, 9), square(3, 2)), Precision.FP16, HOPPER, False),
        (layer_of(Port(F16, 16, 3, 3), square(3)), Precision.FP16, HOPPER, False),
        (layer_of(Port(F16, 64, 4, 5000), square(3)), Precision.FP16, HOPPER, False),
    ],
)
def test_a_layer_is_staged_at_every_batch_or_at_none(layer, precision, target, staged):
    problem = Problem(layer, precision)
    choices = tiles.choose(problem, target)
    starts = [start for start, _ in choices]
    assert starts[0] == 1 and (np.diff(starts) > 0).all()
    offered = [tile for _, tile in choices] + tiles.candidates(problem, target, 8)
    assert {isinstance(tile, HaloTile) for tile in offered} == {staged}
    assert all(tile.kernel(problem, target).shared_bytes <= target.shared_bytes for tile in offered)


def test_each_generation_gets_the_filters_in_its_own_order():
    calls = in_a_row([layer_of(Port(F16, 32, 9, 9))])

    def filters(*targets):
        constants, launches = emit.emit(after(calls, *passes(), targets=targets))
        starts = [launches[target][0][1][0].position // 4 for target in targets]
        return [constants[start : start + 64 * 9 * 16].tobytes() for start in starts]

    both = filters(TURING, HOPPER)
    assert both == filters(TURING) + filters(HOPPER) and both[0] != both[1]


@pytest.mark.parametrize(("width", "groups"), [(20, 1), (2000, 2)])
def test_a_pool_is_not_merged_if_that_would_change_the_kernel(width, groups):
    layer = layer_of(Port(F16, 64, 4, width))
    pool = make(Op.POINTWISE, layer.values, window=square(2, 2), steps=(), values=F16)
    schedule = after(in_a_row([layer, pool]), *passes())
    assert len(schedule.groups) == groups
    assert all(isinstance(tile, HaloTile) for _, tile in schedule.groups[0].tiles[HOPPER])

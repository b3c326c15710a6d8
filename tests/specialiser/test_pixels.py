"""The pass that centres a uint8 image, and what the other passes make of such a layer."""

from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core.layers import Port, Step
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.kernels.narrow_pixels import taking_halves
from bnnrt.plugins.specialiser.passes.pixels import centred
from bnnrt.plugins.specialiser.program import Pointer, Program, Space
from bnnrt.plugins.specialiser.target import Precision, Target
from support.gpu_harness import assembled, in_a_row
from support.layer_cases import AFFINE, CASES, F32, SAME, U8, assert_same, on_pixels, operands_of, square
from support.runs import block_on_pixels, pooled_pixels
from support.schedules import HOPPER, families

ON_PIXELS = [name for name, layer in CASES.items() if layer.reads_uint8 and layer.op.has_weights]


@pytest.mark.parametrize("name", ON_PIXELS)
def test_centring_changes_no_bit_where_nothing_rounds(name):
    layer, operands = centred(CASES[name]), operands_of(CASES[name], 5)
    assert_same(reference.run(layer, operands), reference.run(CASES[name], operands))
    assert (layer.zero_points % 1 == 0).all()
    assert np.abs(layer.fills).max() <= 0.5
    assert centred(layer) is layer  # the tuner assembles it a second time


@pytest.mark.parametrize("steps", [(), (Step.SHIFT,), (Step.SCALE, Step.FLOOR), AFFINE, (Step.PRELU,)])
def test_real_zero_points_keep_float32_accuracy(steps):
    layer = on_pixels(Port(U8, 3, 5, 5), 16, SAME, float_weights=True, steps=steps, values=F32)
    layer, operands = replace(layer, zero_points=np.float32([123.675, 116.28, -3.53])), operands_of(layer, 9)
    (got,), (expected,) = reference.run(centred(layer), operands), reference.run(layer, operands)
    assert np.linalg.norm(got - expected) < 2e-6 * np.linalg.norm(expected)


@pytest.mark.parametrize("steps", [(Step.SIGN,), (*AFFINE, Step.SIGN)])
def test_it_adds_no_step_where_the_layers_own_can_take_the_shift(steps):
    assert centred(on_pixels(Port(U8, 3, 5, 5), 16, SAME, float_weights=True, steps=steps)).steps == steps


def test_a_sum_of_zero_stays_below_the_least_positive_threshold():
    layer = on_pixels(Port(U8, 2), 1, square(1))
    table = np.float32([[np.finfo(np.float32).smallest_subnormal], [0], [0]])
    layer = replace(layer, weights=np.float32([[[[1, 3]]]]), zero_points=np.float32([10.5, 20.5]), table=table)
    (bits,) = reference.run(centred(layer), [np.uint8([[11, 20], [12, 20], [13, 20]])])
    assert bits.ravel().tolist() == [0, 0, 1]


@pytest.mark.parametrize("precision", Precision)
def test_a_stem_needs_no_range_and_takes_its_pool(precision):
    calls = in_a_row(pooled_pixels(Port(U8, 3, 224, 224), 64, square(7, 2, 3)))
    assert families(assembled(calls, HOPPER, precision).schedule) == [("pooled_stem", 2)]


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_every_kernel_that_reads_pixels_compiles(arch):
    runs = [in_a_row([CASES[name]]) for name in ("uint8-lopsided", "uint8-fc-deep", "uint8-stem", "pointwise-uint8")]
    runs[-1][0] = runs[-1][0]._replace(operands="ab")
    runs += [in_a_row(pooled_pixels(Port(U8, 3, 21, 20), 24, square(3, 2))), block_on_pixels(Port(U8, 4, 5, 5), F32)]
    for calls in runs:
        (code,) = assembled(calls, Target.parse(arch), Precision.EXACT).compiled()[0].targets
        assert all(cubin.startswith(b"\x7fELF") for cubin in code.cubins)


def test_in_a_program_that_takes_halves_only_the_first_launch_reads_them():
    program, _ = assembled(in_a_row([CASES["uint8"]]), Target(89), Precision.EXACT).compiled()
    widened = Program.decode(taking_halves(program, 0).encode())
    (first, *rest), narrowed = widened.targets[0].launches, Pointer(Space.WORKSPACE, program.workspace_per_sample)
    assert (widened.inputs[0].dtype, widened.version) == (np.float16, 1)
    assert widened.workspace_per_sample >= narrowed.position + program.inputs[0].nbytes
    assert {Pointer(Space.INPUT), narrowed} < set(first.pointers)
    assert [launch.pointers[-1] for launch in rest] == [narrowed] * len(program.targets[0].launches)

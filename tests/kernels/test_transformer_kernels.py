"""Attention, RowNorm and shuffles on the GPU, in dirty memory."""

import numpy as np
import pytest

from bnnrt.core.layers import Norm, Op, Port, Reduce, Step
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.passes.bands import banded
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.schedule import Call
from bnnrt.plugins.specialiser.target import Precision, Target, Unit
from support.gpu_harness import assembled, every_kind_of_tile, here, inputs_of, launcher, run_launcher
from support.layer_cases import AFFINE, F16, F32, FLAGS, SIGNS, TERNARY, assert_same, make, operands_of, tensors_for
from support.random_layers import attention, upsampling
from support.runs import attention_run

SOFTMAXES = [Reduce.MEAN, Reduce.MAX]


def in_turn(calls, operands):
    tensors = dict(zip(inputs_of(calls), operands, strict=True))
    for layer, reads, writes in calls:
        tensors.update(zip(writes, reference.run(layer, [tensors[key] for key in reads]), strict=True))
    return [tensors[key] for key in calls[-1].results]


@pytest.mark.parametrize("softmax", [None, *SOFTMAXES])
@pytest.mark.parametrize("seed", range(24))
def test_scores_take_no_memory(seed, softmax):
    run = assembled(attention_run(seed, softmax), Target(89), Precision.EXACT)
    assert ([group.family for group in run.schedule.groups], run.workspace_per_sample) == (["attention"], 0)


def projected(bits):
    """Three layers make the queries, the keys and the values."""
    tokens = Port(bits, 96, 1, 70)
    calls = [
        Call(make(Op.BINARY_FC, Port(SIGNS, 40, 1, 70), 96, bits=bits, seed=own), ["x"], [own]) for own in range(3)
    ]
    scores = make(Op.BINARY_MAT_MUL, (tokens, tokens), 4, groups=4, scores=True, bits=FLAGS)
    mix = make(Op.BINARY_MAT_MUL, (scores.bits, tokens), 96, groups=4, steps=(), values=F32)
    return [*calls[:2], Call(scores, [0, 1], ["bits"]), calls[2], Call(mix, ["bits", 2], ["y"])]


def test_three_projections_share_a_launch():
    groups = assembled(projected(SIGNS), Target(89), Precision.EXACT).schedule.groups
    assert [(group.family, group.calls[0].layer.channels) for group in groups] == [("product", 288), ("attention", 4)]


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [SIGNS, TERNARY])
def test_merged_projections_match_the_reference(bits):
    calls = projected(bits)
    operands = tensors_for(inputs_of(calls).values(), 3)
    assert_same(run_launcher(calls, here())(operands), in_turn(calls, operands))


@pytest.mark.parametrize("curve", [Step.GELU, Step.SWISH, Step.HARD_SWISH, Step.TANH])
def test_the_sign_of_a_curve_is_a_band_of_sums(curve):
    layer = make(Op.BINARY_FC, Port(SIGNS, 20, 1, 50), 70, steps=(*AFFINE, curve, Step.SIGN))
    layer.table[2] = np.resize([0, -0.1, 0.5, -2, np.nan], 70)
    operands = operands_of(layer, 40)
    assert curve not in banded(layer).steps
    assert_same(reference.run(banded(layer), operands), reference.run(layer, operands))


@pytest.mark.gpu
@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize(("inputs", "channels"), [(20, 96), (768, 256)])
def test_a_band_is_two_thresholds_on_whole_sums(inputs, channels, unit):
    layer = make(Op.BINARY_FC, Port(SIGNS, inputs, 1, 50), channels, steps=(*AFFINE, Step.GELU, Step.SIGN))
    layer.table[0] *= 4 / inputs**0.5
    layer.table[2] = np.resize([0, -0.1, 0.5, -2, np.nan], channels)
    problem, operands = Problem(banded(layer), Precision.EXACT), operands_of(layer, 40)
    assert problem.integer_sign
    for tile in every_kind_of_tile(problem, here(unit)):
        assert_same(launcher(layer, here(unit), tile=tile)(operands), reference.run(layer, operands))


@pytest.mark.parametrize("arch", ["sm_75", "sm_89", "sm_120"])
def test_they_compile_for_other_generations(arch):
    for merge in (True, False):
        program, _ = assembled(
            attention_run(2, Reduce.MEAN), Target.parse(arch), Precision.EXACT, merge=merge
        ).compiled()
        assert len(program.targets[0].cubins) == (1 if merge else 3)


@pytest.mark.gpu
@pytest.mark.parametrize("draw", [upsampling, attention])
@pytest.mark.parametrize("seed", range(30))
def test_a_layer_matches_the_reference(draw, seed):
    layer = draw(seed)
    operands = operands_of(layer, 1 + seed % 3)
    assert_same(launcher(layer, here())(operands), reference.run(layer, operands))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_fused_attention_matches_the_reference(seed):
    calls = attention_run(seed)
    operands = tensors_for(inputs_of(calls).values(), 3)
    assert_same(run_launcher(calls, here(list(Unit)[seed % 3]))(operands), in_turn(calls, operands))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_a_fused_softmax_gives_the_bits_of_a_stored_one(seed):
    calls = attention_run(seed, SOFTMAXES[seed % 2])
    operands = tensors_for(inputs_of(calls).values(), 3)
    assert_same(run_launcher(calls, here())(operands), run_launcher(calls, here(), merge=False)(operands))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "core",
    [
        {"op": Op.ROW_NORM, "norm": Norm(2**-16, centres=True)},
        {"op": Op.ROW_NORM, "norm": Norm(0.5, centres=False)},
        *({"op": Op.LINE_SOFTMAX, "reduce": reduce} for reduce in SOFTMAXES),
    ],
)
@pytest.mark.parametrize("image", [Port(F32, 3, 5, 70), Port(F16, 776, 1, 9), Port(F32, 12, 2, 300, False)])
def test_what_is_normalised_is_within_rounding(core, image):
    layer = make(inputs=image, steps=(*AFFINE, Step.SIGN), values=F32, bits=TERNARY, **core)
    operands = [8 * x for x in operands_of(layer, 3)]
    launch, rows = launcher(layer, here()), np.arange(40_001 // image.pixels | 1) % 3
    (found, bits), (expected, _) = launch(operands), reference.run(layer, operands)
    assert_same(launch([x[rows] for x in operands]), [found[rows], bits[rows]])
    np.testing.assert_allclose(found, expected, rtol=3e-6, atol=3e-6)

    compared = make(Op.PACK_BITS, layer.values, bits=TERNARY)
    compared.table[:] = layer.table[2:]
    np.testing.assert_array_equal(bits, *reference.run(compared, [found]))

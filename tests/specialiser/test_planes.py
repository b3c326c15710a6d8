"""Few-bit layers and gates, as far as the specialiser can be checked with no GPU."""

from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import Border, Encoding, Layer, Op, Port, Shortcut, Step
from bnnrt.core.packing import pack, unpack
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.passes.halves import in_halves
from bnnrt.plugins.specialiser.problems import operands
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Precision
from support.gpu_harness import assembled, in_a_row
from support.layer_cases import CASES, F16, F32, SAME, SIGNS, UINT2, UINT3, about, conv, operands_of, square
from support.runs import gated, shortcut_tower
from support.schedules import HOPPER, TURING, families


def counted(layer, inputs, filters):
    """pop(a & w) over each window, for one plane of each."""
    image = Port(Encoding.FLAGS, *layer.inputs[0][1:])
    plain = Layer(Op.BINARY_CONV, (image,), layer.channels, layer.window, layer.groups, coding=Encoding.FLAGS)
    plain = replace(plain, weights=filters, values=Port(F32, layer.channels, *layer.extent))
    return reference.run(plain, [inputs])[0].astype(np.int64)


def classes(length, interior):
    return np.minimum(np.arange(length), interior.first) + np.maximum(0, np.arange(length) - interior.last)


@pytest.mark.parametrize("name", [name for name, layer in CASES.items() if layer.is_few_bit and layer.groups == 1])
def test_the_terms_gains_and_offsets_give_the_references_sums(name):
    layer = CASES[name]
    layer = replace(layer, steps=(), bits=None, shortcut=None, values=Port(F32, layer.channels, *layer.extent))
    problem, (x,), encoding = Problem(layer, Precision.EXACT), operands_of(layer, 2), layer.inputs[0].encoding
    inputs, filters = np.split(x, encoding.planes, -1), np.split(layer.weights, layer.coding.planes, -1)
    ones, counts, total = pack(unpack(filters[0], layer.inputs[0].channels) | True), 0, 0
    for term in problem.terms():
        planes = [inputs[term.plane]] if encoding.positional else inputs
        counts = (counts << term.shift) + sum(counted(layer, own, filters[term.filter_plane]) for own in planes)
        total = (total << term.shift) + term.counted * sum(counted(layer, own, ones) for own in planes)

    gains, table = problem.gains(problem.math), operands.offsets(problem, problem.math)[:, : layer.channels]
    lines, columns = map(classes, layer.extent, problem.interiors)
    offsets, sums = (
        table[lines[:, None] * problem.interiors[1].classes + columns],
        gains.match * counts + gains.row * total,
    )
    if gains.real:
        sums = (
            np.float32(sums) - table[-1].view(np.float32) * np.float32(encoding.gain * total) + offsets.view(np.float32)
        )
    else:
        assert problem.planes.reach[0] <= (sums + offsets).min() <= (sums + offsets).max() <= problem.planes.reach[1]
        sums = (sums + offsets) / gains.denominator
    np.testing.assert_array_equal(sums, *reference.run(layer, [x]))


@pytest.mark.parametrize("target", [HOPPER, TURING])
def test_few_bit_layers_share_a_block(target):
    layer = about(
        conv(Port(UINT2, 64, 28, 28), 64, SAME, steps=(Step.SHORTCUT, Step.SIGN), values=F16, bits=UINT2), 0.3
    )
    calls = [call._replace(layer=layer) for call in shortcut_tower(3)]
    assert families(assembled(calls, target, Precision.FP16).schedule)[-1][0] == "block"


@pytest.mark.parametrize(("width", "mean"), [(20, "pool_strips"), (21, "weightless")])
def test_a_mean_reads_strips_where_the_image_has_whole_ones(width, mean):
    schedule = assembled(gated(F16, width=width), HOPPER, Precision.FP16).schedule
    assert [group.family for group in schedule.groups] == ["product", mean, "product"]


@pytest.mark.parametrize(("threshold", "rounds"), [(3, True), (1e5, False), (1e-6, False)])
def test_levels_are_compared_as_halves_only_where_those_hold_the_thresholds(threshold, rounds):
    layer = CASES["direct-two-bits"]
    table = layer.table.copy()
    table[:3, 0] = 0, threshold / 2, threshold
    assert (Step.ROUND in in_halves(replace(layer, table=table)).steps) == rounds


def test_counts_that_would_overflow_in_groups_are_refused():
    layer = conv(Port(UINT2, 1700, 3, 3), 2, square(3), groups=2, coding=UINT2)
    with pytest.raises(BnnrtError, match="in groups sums 7650 inputs"):
        assembled(in_a_row([layer]), HOPPER, Precision.EXACT)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("gate", {"gate": Port(F32, 8)}, "gate does not match its channels"),
        ("gate", {"gate": Port(F32, 1, 5, 1)}, "gate does not match its pixels"),
        ("gate", {"gate": None}, "steps do not match its gate"),
        ("slice", {"picks": (*range(35), 56)}, "picks do not match"),
        ("pad-wrap", {"border": Border.REFLECT}, "does not suit its border"),
        ("residual-sliced", {"shortcut": Shortcut(Port(F32, 64, 6, 6), -48, 80)}, "slice does not match"),
        ("w2a1", {"inputs": (Port(UINT3, 64, 6, 6),)}, "6 pairs of planes"),
        ("w2a1", {"coding": SIGNS}, "weights have the shape"),
        ("w2a1", {"zero_points": np.zeros(64, np.float32)}, "zero points are float32"),
    ],
)
def test_a_stored_layer_that_a_kernel_would_misread_is_refused(name, changes, cause):
    with pytest.raises(BnnrtError, match=cause):
        nodes.to_layer(nodes.model_of(replace(CASES[name], **changes)).graph[0])

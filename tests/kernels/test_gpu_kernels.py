"""Every kernel and tile against the reference, in dirty memory."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.passes.halves import in_halves
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Precision, Unit
from support.gpu_harness import every_kind_of_tile, here, launcher, tuners_tiles
from support.layer_cases import CASES, F32, SAME, assert_same, direct, operands_of, planar

pytestmark = pytest.mark.gpu

PRODUCTS = [name for name, layer in CASES.items() if layer.op.has_weights and not layer.form]
FLOAT_PRODUCTS = [name for name in PRODUCTS if not CASES[name].op.is_binary]


def check(layer, launchers, batches, precision=Precision.EXACT):
    operands = operands_of(layer, max(batches))
    expected = reference.run(in_halves(layer) if precision is Precision.FP16 else layer, operands)
    for launch, batch in itertools.product(launchers, batches):
        assert_same(launch([operand[:batch] for operand in operands]), [result[:batch] for result in expected])


@pytest.mark.parametrize("name", CASES)
def test_default_configuration(name):
    check(CASES[name], [launcher(CASES[name], here())], (1, 3, 67))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("name", PRODUCTS)
def test_every_kind_of_tile(name, unit):
    layer, target = CASES[name], here(unit)
    kinds = every_kind_of_tile(Problem(layer, Precision.EXACT), target)
    check(layer, [launcher(layer, target, tile=tile) for tile in kinds], (1, 131))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize(
    ("name", "precision"),
    [*itertools.product(PRODUCTS, [Precision.EXACT]), *itertools.product(FLOAT_PRODUCTS, [Precision.FP16])],
)
def test_every_tile_that_the_tuner_may_choose(name, precision, unit):
    layer, target = CASES[name], here(unit)
    choices = tuners_tiles(Problem(layer, precision), target)
    check(layer, [launcher(layer, target, precision, tile) for tile in choices], (1, 131), precision)


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize(
    "name", ["fc", "fc-odd", "conv-128-channels", "conv-pooled", "residual", "direct", "w1a2", "w2a2", "gate"]
)
def test_teams_that_walk_many_tiles(name, unit):
    layer, target = CASES[name], here(unit)
    kinds = every_kind_of_tile(Problem(layer, Precision.EXACT), target)
    check(layer, [launcher(layer, target, tile=tile) for tile in kinds], (70001 if layer.op == "BinaryFC" else 2503,))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("name", FLOAT_PRODUCTS)
def test_half_precision_is_exact_on_what_half_holds(name, unit):
    check(CASES[name], [launcher(CASES[name], here(unit), Precision.FP16)], (2, 300), Precision.FP16)


@pytest.mark.parametrize("float_weights", [False, True])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_exact_precision_keeps_float32_accuracy(float_weights, scale):
    rng = np.random.default_rng(0)
    layer = direct(planar(8, 9, 9), 64, SAME, steps=(), values=F32, float_weights=float_weights)
    if float_weights:
        layer = replace(layer, weights=rng.normal(size=layer.weights.shape).astype(np.float32))
    image = (rng.normal(size=(5, 8, 9, 9)) * scale).astype(np.float32)
    (got,), (expected,) = launcher(layer, here())([image]), reference.run(layer, [image])
    assert np.linalg.norm((got - expected) / scale) < 1e-6 * np.linalg.norm(expected / scale)

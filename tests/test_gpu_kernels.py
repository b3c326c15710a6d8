"""Every kernel and tile against the reference, in dirty memory."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
from gpu_harness import here, launcher, run_launcher
from layer_cases import AFFINE, CASES, F32, SAME, SIGNS, TERNARY, assert_same, dense, direct, make, operands_of, planar

from bnnrt.layers import Op, Port
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser import tiles
from bnnrt.plugins.specialiser.assemble import Call
from bnnrt.plugins.specialiser.problem import Problem
from bnnrt.plugins.specialiser.target import Precision, Unit

pytestmark = pytest.mark.gpu


def every_kind_of_tile(problem, target):
    yield tiles.split(problem)
    if streamed := tiles.streamed(problem, target):
        yield from (streamed, replace(streamed, paired=False, slots=3))
    for index, columns in enumerate(tiles.widths(problem, target)):
        tile = replace(tiles.resident(problem, target, columns), slots=0, overlap=index == 1, lookahead=2 * index)
        staged = replace(tile, slots=2 + index, overlap=index == 0)
        fits = tiles.can_stage(problem, target) and staged.shared_bytes(problem) <= target.shared_bytes
        yield from [tile, staged] if fits and target.wgmma else [tile]


def check(layer, launchers, batches):
    operands = operands_of(layer, max(batches))
    expected = reference.run(layer, operands)
    for launch, batch in itertools.product(launchers, batches):
        assert_same(launch([operand[:batch] for operand in operands]), [result[:batch] for result in expected])


@pytest.mark.parametrize("name", CASES)
def test_default_configuration(name):
    check(CASES[name], [launcher(CASES[name], here())], (1, 3, 67))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("name", [name for name, layer in CASES.items() if layer.weights is not None])
def test_every_tile(name, unit):
    layer, target = CASES[name], here(unit)
    kinds = every_kind_of_tile(Problem(layer, Precision.EXACT), target)
    check(layer, [launcher(layer, target, tile=tile) for tile in kinds], (1, 131))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("name", ["fc", "fc-odd", "conv-128-channels", "conv-pooled", "residual", "direct"])
def test_teams_that_walk_many_tiles(name, unit):
    layer, target = CASES[name], here(unit)
    kinds = every_kind_of_tile(Problem(layer, Precision.EXACT), target)
    check(layer, [launcher(layer, target, tile=tile) for tile in kinds], (70001 if layer.op == "BinaryFC" else 2503,))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("direct")])
def test_half_precision_is_exact_on_what_half_holds(name, unit):
    check(CASES[name], [launcher(CASES[name], here(unit), Precision.FP16)], (2, 300))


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


@pytest.mark.parametrize("widths", [(784, 1024, 1024, 10), (37, 2048, 33, 70, 1, 64, 96, 200, 31, 5, 130)])
def test_small_layers_in_one_launch(widths):
    layers = [make(Op.PACK_BITS, Port(F32, widths[0]))]
    for seed, width in enumerate(widths[1:-1]):
        layers.append(dense(layers[-1].bits, width, bits=TERNARY if width == 70 else SIGNS, seed=seed))
    layers.append(dense(layers[-1].bits, widths[-1], steps=AFFINE, values=F32))
    assert tiles.chains(layers)[0].start == 0
    launch = run_launcher([Call(layer, [i], [i + 1]) for i, layer in enumerate(layers)], here())
    expected = operands = operands_of(layers[0], tiles.CHAIN_BATCH + 1)
    for layer in layers:
        expected = reference.run(layer, expected)
    for batch in (1, 19, tiles.CHAIN_BATCH, tiles.CHAIN_BATCH + 1):
        assert_same(launch([operands[0][:batch]]), [expected[0][:batch]])

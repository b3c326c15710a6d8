"""What the layer cases leave out of uint8 images: fused kernels, weights that take two halves, and TensorRT's form."""

from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core.layers import UNIT_WINDOW, Port, Step
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.assemble import assemble_alone
from bnnrt.plugins.specialiser.kernels.narrow_pixels import taking_halves
from bnnrt.plugins.specialiser.passes.halves import compute_in_halves
from bnnrt.plugins.specialiser.passes.pixels import centre_pixels
from bnnrt.plugins.specialiser.target import Precision, Unit
from bnnrt.runtimes.native import run_program
from support.gpu_harness import assembled, here, in_a_row, launcher, run_launcher
from support.layer_cases import AFFINE, CASES, F16, F32, SAME, U8, assert_same, on_pixels, operands_of, planar, square
from support.runs import block_on_pixels, pooled_pixels
from support.schedules import after, computed, take_any_plan

pytestmark = pytest.mark.gpu

STORED = {Precision.EXACT: F32, Precision.FP16: F16}


def check(calls, family, unit, precision):
    """The reference runs the layers as the specialiser has rewritten them."""
    assert [group.family for group in assembled(calls, here(unit), precision).schedule.groups] == [family]
    launch, (image,) = run_launcher(calls, here(unit), precision), operands_of(calls[0].layer, 7)
    expected = computed(after(calls, compute_in_halves, centre_pixels, precision=precision).calls, 7)
    for rows in (np.arange(batch) % 7 for batch in (1, 301)):
        assert_same(launch([image[rows]]), [result[rows] for result in expected])


def with_real_constants(layer):
    """Each filter has a magnitude of its own, some far beyond a half's range."""
    rng, sizes = np.random.default_rng(0), np.logspace(-12, 12, layer.channels)[:, None, None, None]
    weights, zeros = rng.normal(size=layer.weights.shape) * sizes, rng.uniform(90, 140, len(layer.zero_points))
    return replace(layer, weights=weights.astype(np.float32), zero_points=zeros.astype(np.float32))


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize(
    ("image", "channels", "window", "steps"),
    [
        (Port(U8, 3, 70, 136), 64, square(7, 2, 3), AFFINE),
        (planar(4, 31, 20, U8), 70, square(5, 2, 1), (*AFFINE, Step.PRELU)),
        (Port(U8, 2, 21, 20), 24, square(3, 2), ()),
    ],
)
def test_a_stem_with_its_pool(image, channels, window, steps, precision, unit):
    check(in_a_row(pooled_pixels(image, channels, window, steps, STORED[precision])), "pooled_stem", unit, precision)


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize(
    ("image", "precision"), [(Port(U8, 3, 9, 13), Precision.EXACT), (Port(U8, 4, 8, 5), Precision.FP16)]
)
def test_the_first_layer_of_a_block(image, precision, unit, monkeypatch):
    take_any_plan(monkeypatch)
    check(block_on_pixels(image, STORED[precision]), "block", unit, precision)


@pytest.mark.parametrize(("precision", "bound"), [(Precision.EXACT, 2e-6), (Precision.FP16, 1e-3)])
@pytest.mark.parametrize(
    ("image", "window"),
    [(Port(U8, 3, 30, 28), square(7, 2, 3)), (Port(U8, 3, 15, 13), SAME), (Port(U8, 3072), UNIT_WINDOW)],
)
def test_accuracy_with_real_weights_and_zero_points(image, window, precision, bound):
    layer = with_real_constants(on_pixels(image, 40, window, float_weights=True, steps=(), values=F32))
    operands = operands_of(layer, 50)
    (got,), (expected,) = launcher(layer, here(), precision)(operands), reference.run(layer, operands)
    errors, sizes = (np.linalg.norm(x.astype(float).reshape(-1, 40), axis=0) for x in (got - expected, expected))
    assert (errors / sizes).max() < bound


@pytest.mark.parametrize("precision", Precision)
def test_fusing_the_pool_changes_no_bit(precision):
    stem, pool = pooled_pixels(Port(U8, 3, 30, 28), 40, square(7, 2, 3), AFFINE, F32)
    stem, operands = with_real_constants(stem), operands_of(stem, 5)
    apart = launcher(pool, here(), precision)(launcher(stem, here(), precision)(operands))
    assert_same(run_launcher(in_a_row([stem, pool]), here(), precision)(operands), apart)


@pytest.mark.parametrize("name", ["uint8", "uint8-stem"])
def test_a_program_that_takes_halves_gives_the_same_bits(name):
    program, constants = assemble_alone(CASES[name], here(), Precision.EXACT)
    (image,) = operands_of(CASES[name], 5)
    widened = run_program(taking_halves(program, 0), constants, 5, [image.astype(np.float16)])
    assert_same(widened, [result.ravel().view(np.uint8) for result in reference.run(CASES[name], [image])])

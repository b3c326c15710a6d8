"""What only a merged run has: kernels for several layers, and shortcuts stored pooled. Each against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core.layers import Op, Port, Reduce, Slide, Step, Window
from bnnrt.core.packing import pack
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.kernels.split_conv import SPLIT_BATCHES
from bnnrt.plugins.specialiser.kernels.swept_stem import SweptTile
from bnnrt.plugins.specialiser.passes import tiles
from bnnrt.plugins.specialiser.passes.halves import compute_in_halves, in_halves
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.schedule import Call
from bnnrt.plugins.specialiser.target import Precision, Unit
from support.gpu_harness import assembled, every_kind_of_tile, here, in_a_row, launcher, run_launcher, tuners_tiles
from support.layer_cases import (
    AFFINE,
    CASES,
    F16,
    F32,
    SIGNS,
    U8,
    UINT2,
    assert_same,
    conv,
    make,
    operands_of,
    planar,
    square,
)
from support.runs import (
    doubling,
    downsampling,
    few_bit_perceptron,
    gated,
    perceptron,
    pooled_pixels,
    pooled_stem,
    residual_block,
    shortcut_tower,
)
from support.schedules import after, computed, take_any_plan

pytestmark = pytest.mark.gpu


def check(calls, batches, unit=None, precision=Precision.EXACT, choose=tiles.choose, samples=23):
    """Large batches repeat a few samples."""
    launch, operands = run_launcher(calls, here(unit), precision, choose), operands_of(calls[0].layer, samples)
    expected = computed(after(calls, compute_in_halves, precision=precision).calls, samples)
    for rows in (np.arange(batch) % samples for batch in batches):
        assert_same(launch([operand[rows] for operand in operands]), [result[rows] for result in expected])


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("widths", [(784, 1024, 1024, 10), (37, 2048, 33, 70, 1, 64, 96, 200, 31, 5, 130)])
def test_small_layers_in_one_launch(widths, unit):
    if here(unit).sm < 90:
        pytest.skip("needs the clusters of sm_90 and later")
    check(in_a_row(perceptron(widths)), [edge + side for edge in SPLIT_BATCHES for side in (-1, 0, 1)], unit)


@pytest.mark.parametrize(("stored", "precision"), [(F16, Precision.FP16), (F32, Precision.EXACT)])
@pytest.mark.parametrize("sizes", [(72, 12, 20), (13, 16, 5), (128, 64, 65)])
def test_a_mean_from_strips_gives_the_bits_of_its_layers_apart(sizes, stored, precision):
    calls = gated(stored, *sizes)
    assert "pool_strips" in [group.family for group in assembled(calls, here(), precision).schedule.groups]
    merged, apart = run_launcher(calls, here(), precision), [launcher(own.layer, here(), precision) for own in calls]
    for batch in (1, 1 + 40_000 // (sizes[1] * sizes[2])):
        values, bits = apart[0](operands := operands_of(calls[0].layer, batch))
        (gate,) = apart[1]([values])
        np.testing.assert_allclose(gate, *reference.run(calls[1].layer, [values]), 1e-4, 1e-4)
        assert_same(merged(operands), apart[2]([bits, gate, values]))


def test_small_few_bit_layers_in_one_launch():
    check(in_a_row(few_bit_perceptron()), (1, SPLIT_BATCHES[0] + 1))


def test_a_stem_takes_a_curve_before_its_pool():
    stem, pool = pooled_stem(planar(3, 24, 224), 64, square(7, 2, 3), square(3, 2, 1), (*AFFINE, Step.HARD_SWISH))
    pool = make(Op.POINTWISE, stem.values, window=pool.window, bits=UINT2, values=F16)
    for first in (stem, replace(stem, steps=AFFINE)):
        check(in_a_row([first, pool]), (1, 301), precision=Precision.FP16)


@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("steps", [AFFINE, (*AFFINE, Step.PRELU)])
@pytest.mark.parametrize(
    ("shapes", "stored"),
    [
        ((planar(3, 70, 136), 64, square(7, 2, 3), square(3, 2, 1)), F16),
        ((planar(3, 37, 44), 40, square(7, 2, 3), square(3, 2, 1)), F32),
        ((planar(4, 30, 20), 70, square(5, 2, 1), square(3, 2)), F32),
        ((planar(1, 21, 20, F16), 75, square(3, 2), square(3, 2)), F16),
    ],
)
def test_a_stem_with_its_pool(shapes, stored, steps, unit):
    calls = in_a_row(pooled_stem(*shapes, steps, stored))
    precision = Precision.FP16 if stored is F16 else Precision.EXACT
    assert assembled(calls, here(unit), precision).schedule.groups[-1].family == "pooled_stem"
    check(calls, (1, 301), unit, precision)


@pytest.mark.parametrize("stored", [F16, F32])
@pytest.mark.parametrize(
    ("image", "channels", "window"),
    [
        (planar(3, 24, 224), 64, square(7, 2, 3)),
        (planar(3, 12, 276), 70, square(7, 2, 3)),
        (planar(1, 36, 20), 40, square(8, 2, 3)._replace(x=Slide(8, 2, 1, 4, 2))),
        (planar(4, 4, 156), 34, square(7, 2, 3)._replace(y=Slide(5, 2, 1, 2, 2))),
        (planar(3, 20, 188, F16), 64, square(7, 2, 3)),
        (planar(3, 20, 44, U8), 64, square(7, 2, 3)),
        (Port(U8, 3, 16, 260), 130, square(7, 2, 3)),
    ],
)
def test_a_swept_stem_gives_the_bits_of_its_layers_apart(image, channels, window, stored):
    precision = Precision.FP16 if stored is F16 else Precision.EXACT
    if not here().wgmma or (image.encoding, stored) == (F16, F32) or (image.channels, stored) == (1, F32):
        pytest.skip("no stem is swept without wgmma, or in three parts of bfloat16")
    if image.encoding is U8:
        stem, pool = pooled_pixels(image, channels, window, stored=stored)
    else:
        stem, pool = pooled_stem(image, channels, window, square(3, 2, 1), stored=stored)
    rng = np.random.default_rng(0)
    stem = replace(stem, weights=rng.normal(size=stem.weights.shape).astype(np.float32))
    assembly = assembled(in_a_row([stem, pool]), here(), precision)
    start, tile = assembly.schedule.groups[-1].tiles[here()][-1]
    assert isinstance(tile, SweptTile)
    pixels = (
        rng.normal(size=(7, *image.shape)) if image.encoding is not U8 else rng.integers(256, size=(7, *image.shape))
    )
    pixels, rows = pixels.astype(image.encoding.dtype), np.arange(start + 3) % 7
    apart = launcher(pool, here(), precision)(launcher(stem, here(), precision)([pixels]))
    assert_same(run_launcher(in_a_row([stem, pool]), here(), precision)([pixels[rows]]), [own[rows] for own in apart])


@pytest.mark.parametrize("scale", [1e-33, 1e-8, 1, 1e6, 1e30])
def test_a_split_stem_keeps_float32_accuracy_and_its_pool_changes_no_bit(scale):
    """Each sample has a magnitude of its own, and so has each filter."""
    rng = np.random.default_rng(0)
    stem, pool = pooled_stem(planar(3, 30, 28), 40, square(7, 2, 3), square(3, 2, 1), (), F32)
    weights = rng.normal(size=stem.weights.shape) * np.logspace(-3, 3, 40)[:, None, None, None]
    stem = replace(stem, weights=weights.astype(np.float32))
    image = (rng.normal(size=(5, 3, 30, 28)) * scale * np.logspace(0, 2, 5)[:, None, None, None]).astype(np.float32)
    (got,), (expected,) = launcher(stem, here())([image]), reference.run(stem, [image])
    errors, sizes = (np.linalg.norm(x.astype(float), axis=(1, 2)) for x in (got - expected, expected))
    assert (errors < 1e-6 * sizes).all()
    assert_same(run_launcher(in_a_row([stem, pool]), here())([image]), launcher(pool, here())([got]))


@pytest.mark.parametrize("unit", Unit)
def test_a_stream_in_halves_on_every_kind_of_tile(unit):
    layer, target = CASES["residual-half"], here(unit)
    for tile in every_kind_of_tile(Problem(layer, Precision.FP16), target):
        check([Call(layer, "xs", "yz")], (1, 131), unit, Precision.FP16, lambda *_, tile=tile: [(1, tile)])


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


@pytest.mark.parametrize(("stored", "precision"), [(F16, Precision.FP16), (F32, Precision.EXACT)])
def test_siblings_as_one_layer(stored, precision):
    calls = doubling(stored, 3)
    assert len(assembled(calls, here(), precision).schedule.groups) == 1
    check(calls, (1, 301), precision=precision)


@pytest.mark.parametrize(
    ("extent", "channels", "window", "channels_last"),
    [
        ((1, 32767), 32, Window(Slide(1), Slide(3, 1, 1, 1, 1)), True),
        ((2, 3), 1, square(7, pad=3), True),
        ((9, 5), 21, square(3, pad=1), False),
        ((7, 8), 128, square(3, 1, 2, 2), True),
    ],
)
def test_a_rolling_block_of_an_unusual_shape(extent, channels, window, channels_last, monkeypatch):
    options = {"steps": (*AFFINE, Step.SHORTCUT, Step.SIGN), "values": F32, "channels_last": channels_last}
    layer = conv(Port(SIGNS, channels, *extent), channels, window, **options)
    calls = [call._replace(layer=layer) for call in shortcut_tower(2)]
    take_any_plan(monkeypatch)
    assert [group.family for group in assembled(calls, here(), Precision.EXACT).schedule.groups] == ["block"]
    check(calls, (1, 3), samples=2)


@pytest.mark.parametrize(("stored", "precision"), [(F16, Precision.FP16), (F32, Precision.EXACT)])
@pytest.mark.parametrize(("channels", "side"), [(226, 5), (300, 6), (520, 3)])
def test_a_block_of_deep_layers_in_a_cluster(channels, side, stored, precision, monkeypatch):
    """226 channels have the deepest sums that are made in halves."""
    if here().sm < 90:
        pytest.skip("needs the clusters of sm_90 and later")
    take_any_plan(monkeypatch, channels)
    calls = shortcut_tower(3, stored, side, channels)
    assert assembled(calls, here(), precision).schedule.groups[-1].rolling[here()].cluster > 1
    check(calls, (1, 3, 1201), precision=precision, samples=5)


@pytest.mark.parametrize("channels", [64, 226])
def test_sums_in_halves_are_exact_at_both_ends_of_their_range(channels, monkeypatch):
    take_any_plan(monkeypatch)
    first, second = shortcut_tower(2, side=4, channels=channels)
    signs = np.broadcast_to((np.arange(channels) % 2 == 0)[:, None, None, None], (channels, 3, 3, channels))
    calls = [first._replace(layer=replace(first.layer, weights=pack(signs))), second]
    operands = [pack(np.ones((1, 4, 4, channels), bool)), np.zeros((1, 4, 4, channels), np.float16)]
    apart = operands
    for layer in (in_halves(call.layer) for call in calls):
        apart = reference.run(layer, apart)[::-1]
    assert_same(run_launcher(calls, here(), Precision.FP16)(operands), apart[::-1])


@pytest.mark.parametrize("seed", range(75))
def test_a_rolling_block(seed, monkeypatch):
    """The seeds go round the instruction sets, the stream's types and the ways to share a block."""
    stored, precision = F32 if seed % 4 == 1 else F16, Precision.EXACT if seed % 2 else Precision.FP16
    calls, unit = residual_block(seed, stored, few_bits=seed >= 45), list(Unit)[seed % 3]
    take_any_plan(monkeypatch, seed)
    fused = "block" in [group.family for group in assembled(calls, here(unit), precision).schedule.groups]
    assert fused or (seed >= 45 and unit is Unit.TURING)  # where long few-bit layers keep their own kernels
    check(calls, (1, 2, 7, 263, 600), unit, precision)

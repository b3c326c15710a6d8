"""Each Winograd form against a direct convolution in float64."""

from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core.layers import Form, Op, Port, Shortcut, Slide, Step, Window
from bnnrt.core.packing import decode, encode
from bnnrt.plugins import reference
from bnnrt.plugins.specialiser.problems import cook_toom
from bnnrt.plugins.specialiser.schedule import Call
from bnnrt.plugins.specialiser.target import Precision, Unit
from support.gpu_harness import here, launcher, run_launcher
from support.layer_cases import AFFINE, EVERY_STEP, F16, F32, SAME, TERNARY, assert_same, planar, square
from support.runs import winograd

SHAPES = {
    "1x1": (Port(F32, 5, 1, 1), 3, SAME),
    "7x7": (Port(F16, 67, 7, 7), 131, SAME),
    "19x19": (planar(18, 19, 19), 32, SAME),
    "5x33": (Port(F32, 32, 5, 33), 72, SAME),
    "unpadded": (planar(3, 35, 9, F16), 16, square(3)),
    "lopsided": (Port(F16, 48, 6, 5), 64, Window(Slide(3, 1, 1, 0, 4), Slide(3, 1, 1, 5, 1))),
}


def noise(layer, batch, scale=1):
    rng = np.random.default_rng(1)
    return [encode(scale * rng.normal(size=(batch, p.height, p.width, p.channels)), p) for p in layer.operands]


def error(got, expected):
    return np.linalg.norm(got.astype(float) - expected) / np.linalg.norm(expected.astype(float))


def bound(form, precision):
    return form.error(half=precision is Precision.FP16)


@pytest.mark.parametrize("form", Form)
def test_the_matrices_compute_a_convolution(form):
    for axis in cook_toom.axes(form):
        # Output o takes input o + k times filter tap k, and nothing else.
        got = np.zeros((axis.outputs, axis.outputs + 2, 3))
        for tap, g in enumerate(cook_toom.filter_transform(axis).swapaxes(0, 1)):
            got[:, tap : tap + axis.points] += np.einsum("op,pi,pk->oik", axis.backward, axis.forward, g)
        o, i, k = np.indices(got.shape)
        np.testing.assert_allclose(got, i == o + k, atol=1e-10)
        np.testing.assert_allclose(np.abs(axis.forward).sum(1), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("form", Form)
def test_odd_sizes(form, shape, precision):
    layer = winograd(form, *SHAPES[shape], channels_last=shape != "19x19")
    launch, (image,) = launcher(layer, here(), precision), noise(layer, 11)
    (got,), (expected,) = launch([image]), reference.run(layer, [image])
    assert error(got, expected) < bound(form, precision)
    assert_same(launch([image[:1]]), [got[:1]])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("unit", Unit)
@pytest.mark.parametrize("form", Form)
def test_deep_layers_on_every_instruction_set(form, unit, precision):
    layer = winograd(form, Port(F32, 512, 9, 9), 160)
    operands = noise(layer, 70)
    (got,), (expected,) = launcher(layer, here(unit), precision)(operands), reference.run(layer, operands)
    assert error(got, expected) < bound(form, precision)


@pytest.mark.gpu
@pytest.mark.parametrize("form", Form)
def test_half_precision_does_not_overflow(form):
    layer = winograd(form, Port(F16, 64, 12, 12), 32)
    layer = replace(layer, weights=np.abs(layer.weights) * 1e4)
    image = np.sign(noise(layer, 3)[0][..., :1]).repeat(64, -1) * np.finfo(np.float16).max
    (got,), (expected,) = launcher(layer, here(), Precision.FP16)([image]), reference.run(layer, [image])
    assert error(got, expected) < form.error(half=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"bits": TERNARY, "pool": square(2, 2), "shortcut": Shortcut(planar(9, 12, 20), 3, 18, square(2, 2))}],
)
@pytest.mark.parametrize("form", Form)
def test_the_epilogue_is_the_binary_layers(form, options):
    """It gives just what the reference makes of the kernel's own sums."""
    image = Port(F32, 16, 6, 10)
    layer, bare = winograd(form, image, 40, steps=EVERY_STEP, **options), winograd(form, image, 40)
    operands = noise(layer, 5)
    (sums,) = launcher(bare, here())(operands[:1])
    rest = replace(layer, op=Op.POINTWISE, inputs=(bare.values,), window=Window(), weights=None, form=None)
    got, expected = launcher(layer, here())(operands), reference.run(rest, [sums, operands[1]])
    assert_same(got, expected)
    assert len(np.unique(decode(got[1], layer.bits))) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize(("channels", "height", "width"), [(32, 19, 19), (21, 5, 45), (72, 7, 7)])
def test_a_tower_that_stays_in_the_domain_gives_its_layers_bits(channels, height, width, precision):
    stored, relu = F16 if precision is Precision.FP16 else F32, (*AFFINE, Step.PRELU)
    layers, image = [], planar(7, height, width)
    for seed, (window, steps) in enumerate(
        [(SAME, relu), (square(3), relu), (square(3, pad=2), (Step.SHORTCUT, *relu)), (SAME, ())]
    ):
        layers.append(winograd(Form.F4X4, image, channels, window, seed, steps=steps, values=stored))
        image = layers[-1].values
    calls = [Call(layer, [i, 1][: len(layer.operands)], [i + 1]) for i, layer in enumerate(layers)]
    tensors = noise(layers[0], 3)
    for layer, reads, _ in calls:
        tensors += launcher(layer, here(), precision)([tensors[i] for i in reads])
    assert np.isfinite(tensors[-1]).all()
    assert_same(run_launcher(calls, here(), precision)(tensors[:1]), tensors[-1:])

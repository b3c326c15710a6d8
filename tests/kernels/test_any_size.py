"""On the CPU, a layer whose sizes vary gives what the same layer gives when it is written for the size at hand."""

from dataclasses import replace

import numpy as np
import pytest

from bnnrt.core import nodes
from bnnrt.core.errors import BnnrtError
from bnnrt.core.layers import ANY, SAME, Op, Port, Reduce, Slide, Window
from bnnrt.core.nodes import model_of
from bnnrt.core.packing import decode
from bnnrt.plugins import reference
from bnnrt.runtimes.ort import CpuModel
from support.layer_cases import CASES, F16, F32, NORMALISING, SIGNS, assert_same, conv, make, operands_of, run, square
from support.random_layers import attention, random_layer, resized, upsampling, varying


@pytest.mark.parametrize("seed", range(150))
def test_sizes_from_one_up(seed, instruction_set):
    rng, drawn = np.random.default_rng(seed), random_layer(seed, modern=seed >= 40) if seed < 120 else upsampling(seed)
    general = varying(resized(drawn, 50, 50) or drawn)
    model = CpuModel(model_of(general))
    for sizes in ((1, 1), *rng.integers(1, [[5], [12], [40]], (3, 2)).tolist()):
        if fixed := resized(resized(drawn, 50, 50) or drawn, *sizes):
            operands = operands_of(fixed, 2)
            expected = reference.run(fixed, operands)
            assert_same(run(model, operands), expected)
            assert_same(reference.run(general, operands), expected)
        else:
            ports = [
                port._replace(height=port.height or sizes[0], width=port.width or sizes[1]) for port in general.operands
            ]
            with pytest.raises(BnnrtError, match=r"larger than its padded|no pixels|suit the border|does not match"):
                run(model, [np.zeros((1, *port.shape), port.encoding.dtype) for port in ports])


@pytest.mark.parametrize("draw", [upsampling, attention])
@pytest.mark.parametrize("seed", range(40))
def test_upsampling_and_attention_match_the_reference(draw, seed, instruction_set):
    layer = draw(seed)
    operands = operands_of(layer, 1 + seed % 3)
    for written in (layer, varying(layer)):
        assert nodes.to_layer(model_of(written).graph[0]) == written
        assert_same(run(CpuModel(model_of(written)), operands), reference.run(layer, operands))


@pytest.mark.parametrize("core", NORMALISING)
@pytest.mark.parametrize("image", [Port(F32, 3, 5, 70), Port(F16, 100, 1, 9), Port(F32, 12, 2, 2000, False)])
def test_what_is_normalised_is_within_rounding(core, image, instruction_set):
    layer = make(inputs=image, steps=(), values=F32, **core)
    operands = [8 * x for x in operands_of(layer, 3)]
    (found,), (expected,) = run(CpuModel(model_of(varying(layer))), operands), reference.run(layer, operands)
    np.testing.assert_allclose(found, expected, rtol=3e-6, atol=1e-6 * (layer.op is Op.ROW_NORM))


@pytest.mark.parametrize(("length", "before", "after"), [(8, 1, 2), (9, 2, 2), (1, 2, 2)])
def test_same_padding_follows_the_size(length, before, after):
    fixed = conv(
        Port(SIGNS, 40, length, length), 20, Window(Slide(5, 2, 1, before, after), Slide(5, 2, 1, after, before))
    )
    window = Window(Slide(5, 2, 1, 0, SAME), Slide(5, 2, 1, SAME, 0))
    general, operands = (
        replace(varying(fixed), inputs=(Port(SIGNS, 40, ANY, ANY),), window=window),
        operands_of(fixed, 2),
    )
    assert_same(run(CpuModel(model_of(general)), operands), reference.run(fixed, operands))
    assert_same(reference.run(general, operands), reference.run(fixed, operands))


def test_a_window_may_cover_the_image():
    fixed = make(Op.POINTWISE, Port(F32, 5, 4, 4), window=square(4), reduce=Reduce.MEAN, steps=(), values=F32)
    model = CpuModel(model_of(replace(varying(fixed), window=square(ANY))))
    image = np.random.default_rng(0).integers(-9, 9, (2, 8, 2, 5)).astype(np.float32)
    np.testing.assert_array_equal(decode(run(model, [image])[0], fixed.values), image.mean((1, 2), keepdims=True))


def test_operands_of_unequal_sizes_are_refused():
    layer = CASES["residual"]
    bits, shortcut = operands_of(layer, 2)
    with pytest.raises(BnnrtError, match="shortcut does not match the core in height or width"):
        run(CpuModel(model_of(varying(layer))), [bits, shortcut[:, :, 1:]])

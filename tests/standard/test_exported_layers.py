"""Each layer in standard ops, held against the library in every opset that spells something differently."""

from dataclasses import replace

import numpy as np
import pytest

import bnnrt
from bnnrt.core.layers import ANY, SAME, Op, Port, Reduce, Slide, Step, Window
from bnnrt.core.nodes import model_of
from bnnrt.core.packing import decode, pack
from bnnrt.runtimes.ort import CpuModel
from support.layer_cases import (
    AFFINE,
    CASES,
    F16,
    F32,
    NORMALISING,
    SIGNS,
    TERNARY,
    UINT2,
    about,
    assert_same,
    conv,
    direct,
    make,
    operands_of,
    square,
    tensors_for,
)
from support.plain_host import plain_session
from support.random_layers import attention, random_layer, resized, upsampling, varying

OPSETS = (7, 8, 9, 10, 11, 12, 13, 17, 18, 19, 23)
EXACT = [name for name, layer in CASES.items() if not layer.op.is_softmax]


def both(layer, opset=17):
    """A function of the operands, which gives the exported layer's results and the library's, as images."""
    model = model_of(layer)
    ours, model.opset_imports[""] = CpuModel(model), opset
    exported = bnnrt.export(model)
    assert exported.opset_import[0].version == opset
    theirs = plain_session(exported)

    def levels(tensor, port):
        """Seeded thresholds may set a ternary plane without the one below it, which no converted model does."""
        return decode(tensor, port._replace(height=tensor.shape[1], width=tensor.shape[2]))

    def results(operands):
        feeds = {f"x{i}": operand for i, operand in enumerate(operands)}
        return [
            [levels(y, port) if port.encoding is TERNARY else y for y, port in zip(own, layer.results, strict=True)]
            for own in (theirs(feeds).values(), ours.run(feeds).values())
        ]

    return results


def assert_exact(layer, seed, *operands):
    results = both(layer, OPSETS[seed % len(OPSETS)])
    for own in operands:
        assert_same(*results(own))


@pytest.mark.parametrize("name", EXACT)
def test_a_case_gives_the_same_bits(name):
    assert_exact(CASES[name], EXACT.index(name), operands_of(CASES[name], 3), operands_of(CASES[name], 0))


@pytest.mark.parametrize("seed", range(150, 300))
def test_a_random_layer_gives_the_same_bits(seed):
    layer = random_layer(seed, modern=seed >= 200)
    assert_exact(layer, seed, operands_of(layer, 2))


@pytest.mark.parametrize("seed", range(20, 140))
def test_at_sizes_from_one_up(seed):
    rng, drawn = np.random.default_rng(seed), random_layer(seed, modern=seed >= 40) if seed < 120 else upsampling(seed)
    drawn = resized(drawn, 50, 50) or drawn
    sizes = ((1, 1), *rng.integers(1, [[5], [12]], (2, 2)).tolist())
    fitting = [own for size in sizes if (own := resized(drawn, *size))] or [drawn]
    assert_exact(varying(drawn), seed, *(operands_of(own, 2) for own in fitting))


@pytest.mark.parametrize("draw", [upsampling, attention])
@pytest.mark.parametrize("seed", range(22))
def test_upsampling_and_attention_give_the_same_bits(draw, seed):
    layer = draw(seed)
    assert_exact(varying(layer) if seed >= len(OPSETS) else layer, seed, operands_of(layer, 2), operands_of(layer, 0))


@pytest.mark.parametrize("opset", [7, 10, 18])
@pytest.mark.parametrize("kind", ["binary", "few bits", "float", "bits", *Reduce])
def test_same_padding_follows_the_size(kind, opset):
    window = Window(Slide(5, 3, 1, 0, SAME), Slide(3, 2, 2 if opset > 7 else 1, SAME, 0))
    image, stored = Port(F32, 8, 9, 9), {"steps": AFFINE, "values": F32}
    layer = {
        "binary": lambda: conv(Port(SIGNS, 40, 9, 9), 20, window, pad_value=1, **stored),
        "few bits": lambda: about(conv(Port(UINT2, 9, 9, 9), 20, window, pad_value=-1, **stored), 0.3),
        "float": lambda: direct(image, 20, window, **stored),
        "bits": lambda: make(Op.PACK_BITS, image, pool=window, bits=UINT2),
    }.get(kind, lambda: make(Op.POINTWISE, image, window=window, reduce=kind, **stored))()
    results = both(varying(layer), opset)
    for height, width in ((1, 1), (2, 8), (9, 7), (10, 2)):
        assert_same(*results(tensors_for([layer.inputs[0]._replace(height=height, width=width)], 2)))


@pytest.mark.parametrize("reduce", Reduce)
@pytest.mark.parametrize(
    ("window", "opset"),
    [
        (square(3, 2, 1), 7),
        (square(3, 1, 2, 2), 9),
        (square(3, 1, 2, 2), 13),
        (square(ANY), 11),
        (Window(Slide(ANY)), 18),
        (Window(x=Slide(ANY)), 13),
    ],
)
def test_a_pool_adds_in_our_order(window, opset, reduce):
    layer = varying(make(Op.POINTWISE, Port(F32, 16, 9, 9), reduce=reduce, steps=AFFINE, values=F32))
    image = np.random.default_rng(0).standard_normal((2, 11, 13, 16), np.float32)
    assert_same(*both(replace(layer, window=window), opset)([image]))


@pytest.mark.parametrize("opset", [7, 11, 12])
@pytest.mark.parametrize("steps", [(Step.SIGN,), (Step.FLOOR, Step.PRELU, Step.CEILING, Step.HARD_SWISH, Step.SIGN)])
def test_nan_and_infinity_go_as_ours_do(steps, opset):
    special = np.float32([np.nan, -np.inf, -1, -1e-45, 0, 1e-45, 0.5, np.inf])
    layer = make(Op.POINTWISE, Port(F32, len(special)), steps=steps, values=F32)
    layer.table[-3] = special
    assert_same(*both(layer, opset)([np.repeat(special, len(special)).reshape(-1, 1, 1, len(special))]))


@pytest.mark.parametrize("step", [step for step in Step if step.is_curve])
def test_a_curve_is_within_its_bound(step):
    v = np.float32([-1, 1])[:, None] * np.geomspace(1e-20, 1e20, 200_000, dtype=np.float32)
    layer = make(Op.POINTWISE, Port(F32, v.shape[1]), steps=(step,), values=F32)
    (found,), (expected,) = both(layer)([v[:, None, None]])
    bound = 0 if step is Step.HARD_SWISH else 1e-6 * (1 if step in (Step.SIGMOID, Step.TANH) else np.abs(v))
    assert (np.abs(found - expected)[:, 0, 0] <= bound).all()


@pytest.mark.parametrize("opset", [7, 18])
@pytest.mark.parametrize("image", [Port(F32, 3, 5, 70), Port(F16, 1000, 1, 9), Port(F32, 12, 2, 2000, False)])
@pytest.mark.parametrize("core", [*NORMALISING, {"op": Op.ROW_SOFTMAX}, {"op": Op.ROW_LOG_SOFTMAX}])
def test_what_is_normalised_is_within_its_bound(core, image, opset):
    layer = make(inputs=image, steps=(), values=F32, **core)
    (found,), (expected,) = both(varying(layer), opset)([8 * x for x in operands_of(layer, 3)])
    assert np.abs(found - expected).max() <= 3e-6 * np.abs(expected).max()


def test_a_float_layer_is_within_its_bound():
    layer = direct(Port(F32, 64, 9, 9), 32, square(3, pad=1), steps=(), values=F32)
    image = np.random.default_rng(0).standard_normal((2, 9, 9, 64), np.float32)
    (found,), (expected,) = both(layer)([image])
    _, (magnitudes,) = both(replace(layer, weights=pack(np.ones((32, 3, 3, 64), bool))))([np.abs(image)])
    assert (np.abs(found - expected) <= 1e-6 * magnitudes).all()


def test_an_op_that_the_opset_lacks_is_named():
    with pytest.raises(bnnrt.BnnrtError, match="opset 8 has no Erf"):
        both(make(Op.POINTWISE, Port(F32, 4), steps=(Step.GELU,), values=F32), 8)

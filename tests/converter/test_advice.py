"""A layer that stays float is told with its levels, the node to blame and a cure; and that cure makes it binary."""

from functools import partial

import numpy as np
import pytest
from onnx import helper

import bnnrt
from support.networks import FLOAT, Net

SHAPE = (6, 8, 3, 3)
COLUMN = np.linspace(0.31, 1.7, 8).reshape(-1, 1, 1) ** 2
FLOATS = np.random.default_rng(0).normal(size=SHAPE)
SIGNS = np.sign(FLOATS) * np.linspace(0.1, 0.6, 6).reshape(-1, 1, 1, 1)


def weights_of(bits):
    top = 2 ** (bits - 1)
    return np.clip(np.round(FLOATS * top), -top, top - 1) / 10


def quantiser(bits):
    if bits == 1:
        return Net.sign
    return lambda n, x: n.Mul(n.Round(n.Clip(n.Div(x, 0.25), 0, 2**bits - 1), name="blamed"), 0.25)


def with_one(value):
    weights = SIGNS.copy()
    weights[3, 2, 1, 0] *= value
    return weights


def layer(before=Net.sign, weights=SIGNS, **options):
    """The report of a convolution that follows a binary one and its norm."""
    net = Net(8, 6, 6)
    x = net.Conv(net.sign(net.x), net.signs(8, 8, 1, 1))
    x = net.BatchNormalization(x, *net.rng.uniform(0.5, 1.5, (4, 8)), name="norm")
    source = net.model(net.Conv(before(net, x), weights, name="layer"))
    return bnnrt.convert(source, verify=False, **options).report.layers[-1]


def assert_cured(report):
    assert report.op.startswith("Binary")
    assert (report.reason, report.cure, report.stopped_at) == (None, None, None)


def pooled(n, x):
    return n.AveragePool(x, kernel_shape=[2, 2], name="blamed")


def gated(n, x, gate):
    return n.Mul(x, n.Sigmoid(n.GlobalAveragePool(gate)), name="blamed")


def padded(fill):
    return lambda n, x: n.Pad(n.sign(x), [0, 0, 1, 1] * 2, fill, name="blamed")


def upsampled(n, x):
    return n.Resize(x, "", np.array([1, 1, 2, 2]))


def stairs(middle):
    return lambda n, x: n.Where(n.Less(x, 0), 0, n.Where(n.Less(x, 1), middle, 1), name="blamed")


def through(n, x):
    return n.Add(x, n.Sub(n.Sign(x), x))


# What comes before the layer; the levels, the node and the cure that are told; and what that cure makes of it.
INPUTS = {
    "lost sign": (lambda n, x: x, "floats", "BatchNormalization 'norm'", "export has lost it", through),
    "lost after a hardtanh": (
        lambda n, x: n.Clip(x, -1, 1, name="blamed"),
        *("floats", "Clip", "export has lost it"),
        lambda n, x: through(n, n.Clip(x, -1, 1)),
    ),
    "soft sign": (
        lambda n, x: n.Tanh(n.Mul(x, 100), name="blamed"),
        *("floats", "Tanh", "Put a sign straight before it, such as"),
        lambda n, x: n.sign(n.Tanh(n.Mul(x, 100))),
    ),
    "a comparison that makes no levels": (
        lambda n, x: n.Mul(n.cast(n.Greater(x, 0.5)), x, name="blamed"),
        *("floats", "Mul", "Put a sign"),
        lambda n, x: n.sign(n.Sub(n.Mul(n.cast(n.Greater(x, 0.5)), x), 1)),
    ),
    "pool between": (
        lambda n, x: pooled(n, n.sign(x)),
        *("{−1, 1}, as far as Where", "AveragePool", "past that AveragePool"),
        lambda n, x: n.sign(pooled(n, x)),
    ),
    "pool further back": (
        lambda n, x: upsampled(n, n.Relu(pooled(n, n.sign(x)))),
        *("{−1, 1}, as far as Where", "AveragePool", "to straight before the layer"),
        lambda n, x: n.sign(upsampled(n, n.Relu(pooled(n, x)))),
    ),
    "shortcut between": (
        lambda n, x: n.Add(n.sign(x), n.x, name="blamed"),
        *("{−1, 1}, as far as Where", "Add", "past that Add"),
        lambda n, x: n.sign(n.Add(x, n.x)),
    ),
    "gate between": (
        lambda n, x: gated(n, n.sign(x), x),
        *("{−1, 1}, as far as Where", "Mul", "past that Mul"),
        lambda n, x: n.sign(gated(n, x, x)),
    ),
    "the host's node between": (
        lambda n, x: n.Softmax(n.sign(x), name="blamed"),
        *("{−1, 1}, as far as Where", "Softmax", "past that Softmax"),
        lambda n, x: n.sign(n.Sub(n.Softmax(x), 0.1)),
    ),
    "odd padding": (
        padded(0.31416),
        "{−1, 1}, as far as Where",
        "Pad",
        "with zero or with one of its levels",
        padded(-1),
    ),
    "a scale for each channel": (
        lambda n, x: n.Mul(n.sign(x), COLUMN, name="blamed"),
        *("{−0.0961, 0.0961} in one channel", "Mul", "one constant for all"),
        lambda n, x: n.Mul(n.sign(x), 0.0961),
    ),
    "uneven": (stairs(0.31416), "{0, 0.3142, 1}, unevenly spaced", "Where", "evenly", stairs(0.5)),
    "five bits": (quantiser(5), "32 levels from 0 to 7.75", "Round", "Quantise its input to 4 bits.", quantiser(4)),
    "eight bits, upsampled": (
        lambda n, x: upsampled(n, quantiser(8)(n, x)),
        *("256 levels from 0 to 63.75", "Round", "Quantise its input to 4 bits."),
        lambda n, x: upsampled(n, quantiser(4)(n, x)),
    ),
    "no clip, and coarse steps": (
        lambda n, x: n.Floor(n.Div(n.Round(n.x, name="blamed"), 64)),
        *("levels that nothing clips", "Round", "input to 4 bits"),
        quantiser(4),
    ),
    "no clip": (
        lambda n, x: n.Round(x, name="blamed"),
        "levels that nothing clips",
        "Round",
        "input to 4 bits",
        quantiser(4),
    ),
}


@pytest.mark.parametrize(("sick", "levels", "node", "cure", "cured"), INPUTS.values(), ids=INPUTS)
def test_an_input_that_is_not_binary(sick, levels, node, cure, cured):
    report = layer(sick)
    assert (report.weight_levels, report.stopped_at) == ("±α", node if "'" in node else f"{node} 'blamed'")
    assert report.input_levels.startswith(levels)
    assert cure in report.cure
    assert_cured(layer(cured))


WEIGHTS = {
    "one stray": (with_one(1.01), "off by as much as 1% of α", "Round its weights", SIGNS),
    "all a little off": (SIGNS * (1 + FLOATS[::-1] / 1000), "near ±α, but off by", "Round its weights", SIGNS),
    "NaN": (with_one(np.nan), "NaN or infinity in 1 of 432", "finite", SIGNS),
    "scaled along the inputs": (SIGNS * COLUMN, "an α for each input channel", "each output channel", SIGNS),
    "powers of two": (np.sign(FLOATS) * 8.0 ** -(abs(FLOATS) // 0.7).clip(max=2), "6 levels", "evenly", weights_of(3)),
    "a blurred ladder": (weights_of(2) + FLOATS[::-1] / 1e4, "near 4 levels a channel", "evenly", weights_of(2)),
    "latent": (FLOATS, "floats from −3.772 to 3.066", "Train it", SIGNS),
    "six bits": (weights_of(6), "up to 64 evenly spaced levels", "Quantise its weights to 4 bits.", weights_of(4)),
}


@pytest.mark.parametrize(("sick", "levels", "cure", "cured"), WEIGHTS.values(), ids=WEIGHTS)
def test_weights_that_are_not_binary(sick, levels, cure, cured):
    report = layer(weights=sick)
    assert (report.input_levels, report.stopped_at) == ("{−1, 1}", "Conv 'layer'")
    assert levels in report.weight_levels
    assert cure in report.cure
    assert_cured(layer(weights=cured))


@pytest.mark.parametrize(
    ("widths", "ways", "cured"),
    [
        ((4, 4), "its input to 1 bit, or its weights to 1 bit, or both to 2 bits", [(4, 1), (1, 4), (2, 2)]),
        ((2, 3), "its input to 2 bits, or its weights to 1 bit", [(2, 2), (1, 3)]),
        ((8, 2), "its weights to 2 bits", [(2, 2)]),
        ((8, 8), "both to 2 bits", [(2, 2)]),
    ],
)
def test_too_many_bits(widths, ways, cured):
    def at(weights, inputs):
        return layer(quantiser(inputs), weights_of(weights) if weights > 1 else SIGNS)

    assert at(*widths).cure == f"Quantise {ways}."
    for own in cured:
        assert_cured(at(*own))


def test_strict_tells_the_node_and_the_cure():
    with pytest.raises(bnnrt.BnnrtError) as raised:
        layer(lambda n, x: pooled(n, n.sign(x)), strict=True)
    assert str(raised.value) == (
        "--strict: Conv 'layer' stays float: its input is not binary. Stopped at AveragePool 'blamed'. "
        "Cure: Move the sign or the quantiser past that AveragePool, to straight before the layer."
    )


def test_a_norm_after_the_sign_is_cured_by_moving_it():
    assert "move it before the sign" in layer(lambda n, x: n.norm(n.sign(x), 8)).cure
    assert_cured(layer(lambda n, x: n.sign(n.norm(x, 8))))


def test_a_signs_zero_that_makes_a_layer_too_wide():
    assert "--zero plus" in layer(lambda n, x: n.Sign(n.x), weights_of(4), zero="exact").cure
    assert_cured(layer(lambda n, x: n.Sign(n.x), weights_of(4), zero="plus"))


def test_every_fault_of_a_layer_is_told_at_once():
    report = layer(lambda n, x: n.Softmax(quantiser(8)(n, x)), FLOATS, keep_float="layer")
    starts = [" ".join(sentence.split()[:2]) for sentence in report.cure.split(". ")]
    assert starts == ["Convert it", "Train it", "Move the", "Quantise its"]
    assert_cured(layer(lambda n, x: quantiser(4)(n, n.Softmax(x))))


def in_a_branch(n, x):
    product = helper.make_node("MatMul", [x, n.constant(n.signs(8, 3))], ["inner"], "layer")
    branch = helper.make_graph([product], "branch", [], [helper.make_tensor_value_info("inner", FLOAT, None)])
    other = helper.make_node("Slice", [x, *map(n.constant, ([0], [3], [1]))], ["other"])
    other = helper.make_graph([other], "other", [], [helper.make_tensor_value_info("other", FLOAT, None)])
    return n.If(n.Greater(n.ReduceSum(n.x, keepdims=0), 0), then_branch=branch, else_branch=other)


def in_doubles(n, x):
    weights = n.Cast(n.constant(n.signs(8, 3)), to=11)
    return n.Cast(n.MatMul(n.Cast(x, to=11), weights, name="layer"), to=FLOAT)


def dense(n, x):
    return n.MatMul(x, n.signs(8, 3))


def few_bit_groups(n, x, parts):
    levels, each = quantiser(2)(n, n.x), 1700 // parts
    slices = [n.Slice(levels, [i * each], [(i + 1) * each], [1]) for i in range(parts)] if parts > 1 else [levels]
    weights = n.rng.integers(0, 4, (4, each // 2, 3, 3))
    return n.Sum(*(n.Conv(own, weights, group=2, name="layer" * (parts == 1)) for own in slices))


# The input's shape, a layer on its signs, the cure that is told, and what that cure makes of the layer.
LAYERS = {
    "float64": ((8,), in_doubles, "float32", dense),
    "branch": ((8,), in_a_branch, "out of the If", dense),
    "weights first": ((8,), lambda n, x: n.MatMul(n.signs(3, 8), n.Transpose(x), name="layer"), "x @ W", dense),
    "a vector": ((8,), lambda n, x: n.MatMul(x, n.signs(8), name="layer"), "constant matrix", dense),
    "a bias for each row": (
        (8,),
        lambda n, x: n.Gemm(x, n.signs(8, 3), np.eye(4, 3), name="layer"),
        "bias in a node of its own",
        lambda n, x: n.Add(dense(n, x), np.eye(4, 3)),
    ),
    "a computed bias": (
        (8,),
        lambda n, x: n.Gemm(x, n.signs(8, 8), n.x, name="layer"),
        "bias constants",
        lambda n, x: n.Gemm(x, n.signs(8, 8), np.ones(8)),
    ),
    "three dimensions": (
        (4, 3, 5, 5),
        lambda n, x: n.Conv(x, n.signs(2, 4, 3, 3, 3), name="layer"),
        "two dimensions",
        lambda n, x: n.Conv(n.Reshape(x, [0, 12, 5, 5]), n.signs(2, 12, 3, 3)),
    ),
    "transposed in groups": (
        (8, 5, 5),
        lambda n, x: n.ConvTranspose(x, n.signs(8, 3, 2, 2), group=2, name="layer"),
        "for each group",
        lambda n, x: n.Concat(
            *(n.ConvTranspose(n.Slice(x, [i], [i + 4], [1]), n.signs(4, 3, 2, 2)) for i in (0, 4)), axis=1
        ),
    ),
    "transposed with auto_pad": (
        (8, 5, 5),
        lambda n, x: n.ConvTranspose(x, n.signs(8, 3, 4, 4), strides=[2, 2], auto_pad="SAME_UPPER", name="layer"),
        "as `pads`",
        lambda n, x: n.ConvTranspose(x, n.signs(8, 3, 4, 4), strides=[2, 2], pads=[1] * 4),
    ),
    "transposed with gaps": (
        (6, 5, 5),
        lambda n, x: n.ConvTranspose(x, weights_of(2), strides=[2, 2], name="layer"),
        "a multiple of its stride",
        lambda n, x: n.ConvTranspose(x, weights_of(2)[..., :2, :2], strides=[2, 2]),
    ),
    "transposed, scaled along its first axis": (
        (6, 5, 5),
        lambda n, x: n.ConvTranspose(x, np.sign(FLOATS) * COLUMN[:6, None], name="layer"),
        "second axis",
        lambda n, x: n.ConvTranspose(x, np.sign(FLOATS) * COLUMN),
    ),
    "too long a sum": ((1700, 3, 3), partial(few_bit_groups, parts=1), "Split it", partial(few_bit_groups, parts=2)),
}


@pytest.mark.parametrize(("shape", "sick", "cure", "cured"), LAYERS.values(), ids=LAYERS)
def test_a_layer_whose_own_form_is_at_fault(shape, sick, cure, cured):
    def reports(build):
        net = Net(*shape, batch=4)
        return bnnrt.convert(net.model(build(net, net.sign(net.x))), verify=False).report.layers

    (report,) = reports(sick)
    assert report.stopped_at == f"{report.source_op} 'layer'"
    assert cure in report.cure
    for report in reports(cured):
        assert_cured(report)


@pytest.mark.parametrize(("shape", "sick"), [own[:2] for own in LAYERS.values()], ids=LAYERS)
def test_strict_passes_over_any_layer_that_is_kept_float(shape, sick):
    net = Net(*shape, batch=4)
    source = net.model(sick(net, net.sign(net.x)))
    (report,) = bnnrt.convert(source, keep_float="layer", strict=True, verify=False).report.layers
    assert (report.reason, report.missed) == ("--keep-float names it", False)
    assert report.cure.startswith("Convert it without --keep-float.")


@pytest.mark.parametrize("keys", [lambda n, x: n.Tanh(x, name="blamed"), quantiser(2)])
def test_attention_with_one_operand_that_is_not_binary(keys):
    def scores(activation, opset=17):
        net = Net(5, 16, opset=opset)
        q, k = (net.Reshape(own(net, net.x), [0, 5, 2, 8]) for own in (Net.sign, activation))
        y = net.MatMul(net.Transpose(q, perm=[0, 2, 1, 3]), net.Transpose(k, perm=[0, 2, 3, 1]))
        return bnnrt.convert(net.model(y), verify=False).report.layers[0]

    report = scores(keys)
    assert (report.input_levels, report.multiply_adds) == ("{−1, 1}", 2 * 5 * 5 * 8)
    assert report.stopped_at.endswith("'blamed'")
    assert report.cure.startswith("Make its second operand ±α")
    assert "opset 12" in scores(Net.sign, opset=11).cure
    assert_cured(scores(Net.sign))

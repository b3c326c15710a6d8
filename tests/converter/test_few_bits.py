"""Weights and activations of several levels, or about a zero point."""

import itertools
import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnnrt
from bnnrt.converters.prepare.read import read
from bnnrt.converters.recognise import few_bits
from bnnrt.core import nodes
from bnnrt.core.layers import Encoding, Step
from bnnrt.core.packing import unpack_levels
from support.networks import Net, assert_matches, convert_and_compare, ops

QONNX = "qonnx.custom_op.general"
BACKENDS = ["cpu", pytest.param("native", marks=pytest.mark.gpu)]


def lsq(scale, low, high):
    def spelling(n, x):
        clipped = n.Clip(n.Div(x, scale), low, high)
        return n.Mul(n.Add(n.Sub(n.Round(clipped), clipped), clipped), scale)

    return spelling


def qcdq(n, x):
    def integer(value):
        return n.Cast([value], to=onnx.TensorProto.INT8)

    zero = n.Squeeze(integer(1))
    clipped = n.Clip(n.QuantizeLinear(x, 0.4, zero), n.Squeeze(integer(-4)), n.Squeeze(integer(3)))
    return n.DequantizeLinear(clipped, 0.4, zero)


ACTIVATIONS = {
    "sign": (Net.sign, Encoding.SIGNS),
    "adabin": (lambda n, x: n.Add(n.Mul(n.sign(n.Sub(x, 0.3)), 0.83), 0.3), Encoding.SIGNS),
    "three from zero": (lsq(0.7, 0, 2), Encoding.TERNARY),
    "dorefa": (lambda n, x: n.Div(n.Round(n.Mul(n.Clip(x, 0, 1), 3)), 3), Encoding.UINT2),
    "odd": (lambda n, x: n.Sub(n.Div(n.Round(n.Mul(n.Add(n.Clip(x, -1, 1), 1), 1.5)), 1.5), 1), Encoding.UINT2),
    "signed": (lsq(0.61, -2, 1), Encoding.UINT2),
    "negated": (lambda n, x: n.Neg(lsq(0.3, 0, 4)(n, x)), Encoding.UINT3),
    "qcdq": (qcdq, Encoding.UINT3),
    "narrow": (lsq(0.23, -7, 7), Encoding.UINT4),
}
WEIGHTS = {
    "signs": ((-1, 1), Encoding.SIGNS),
    "flags": ((0, 1), Encoding.SIGNS),
    "adabin": (None, Encoding.SIGNS),
    "ternary": ((-1, 0, 1), Encoding.TERNARY),
    "signed": ((-2, -1, 0, 1), Encoding.UINT2),
    "dorefa": ((-1, -1 / 3, 1 / 3, 1), Encoding.UINT2),
    "four bits": (range(-8, 8), Encoding.UINT4),
}
PAIRS = [
    (a, w) for a, w in itertools.product(ACTIVATIONS, WEIGHTS) if ACTIVATIONS[a][1].planes * WEIGHTS[w][1].planes <= 4
]


def weights_of(net, kind, *shape):
    """Some channels' scales are negative, as a folded batch norm leaves them."""
    levels, column = WEIGHTS[kind][0], (shape[0], *[1] * (len(shape) - 1))
    values = net.rng.choice(levels, shape) if levels else net.signs(*shape) + net.rng.normal(0, 0.3, column)
    return values * net.rng.uniform(0.1, 0.3, column) * net.rng.choice([1, 1, -1], column)


def network(activation, weights, **geometry):
    net, quantise = Net(12, 8, 8), ACTIVATIONS[activation][0]
    groups = geometry.get("group", 1)
    x = net.Conv(
        quantise(net, net.Add(net.x, 0.013)), weights_of(net, weights, 36, 12 // groups, 3, 3), name="first", **geometry
    )
    x = quantise(net, net.norm(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), 36, 2))
    return net, net.Gemm(net.Flatten(x), weights_of(net, weights, 5, 36 * 16), transB=1)


def layers_of(model):
    return [nodes.to_layer(node) for node in read(model).graph]


@pytest.mark.parametrize(("activation", "weights"), PAIRS)
def test_planes_stay_packed_from_layer_to_layer(activation, weights):
    geometry = [{"pads": [1] * 4}, {"pads": [2] * 4, "dilations": [2, 2], "group": 3}][len(activation + weights) % 2]
    conversion = convert_and_compare(*network(activation, weights, **geometry))
    assert ops(conversion) == ["PackBits", "BinaryConv", "BinaryFC"]
    _, first, second = layers_of(conversion.model)
    assert (first.steps[-1], first.values, first.pool.taps) == (Step.SIGN, None, 4)
    assert (second.inputs[0].encoding, second.coding) == (ACTIVATIONS[activation][1], WEIGHTS[weights][1])


@pytest.mark.gpu
@pytest.mark.parametrize(("activation", "weights"), PAIRS[3::4])
def test_on_the_gpu(activation, weights):
    net, y = network(activation, weights, pads=[1] * 4)
    assert_matches(net.model(y), bnnrt.convert(net.model(y)).model, net.inputs(9), "native")


@pytest.mark.parametrize("kind", ["ternary", "signed", "dorefa"])
def test_channels_that_use_only_some_levels_share_one_zero_point(kind):
    levels = np.array(WEIGHTS[kind][0])
    rows = [np.resize(own, 6) for count in range(1, 5) for own in itertools.combinations(levels, count)]
    weights = (np.array([*rows, np.zeros(6)]) * np.linspace(-1.1, 1.3, len(rows) + 1)[:, None]).astype(np.float32)
    planes, scales, coding, zeros = few_bits.recognise(weights.reshape(-1, 1, 1, 6))
    assert (coding, np.ptp(zeros), 2 * zeros[0] % 1) == (WEIGHTS[kind][1], 0, 0)
    found = scales[:, None] * (unpack_levels(planes, 6, coding)[:, 0, 0] - zeros[:, None])
    np.testing.assert_allclose(found, weights, atol=1e-6)


def test_one_zero_among_signs_makes_them_ternary():
    net = Net(16)
    weights = net.signs(16, 9)
    weights[3, 4] = 0
    (layer,) = convert_and_compare(net, net.MatMul(net.sign(net.x), weights), strict=True).report.layers
    assert (layer.op, layer.inputs, layer.weights) == ("BinaryFC", "±1", "ternary")


def test_a_level_that_no_point_of_the_grid_shows_is_found():
    net = Net(8)
    x = net.Round(net.Clip(net.Mul(net.Sub(net.x, 100), 64), 0, 3))
    source = net.model(net.MatMul(x, net.signs(8, 4)))
    conversion = bnnrt.convert(source)
    assert conversion.report.layers[0].inputs == "2-bit"
    assert_matches(source, conversion.model, 100 + net.inputs(20) / 32)


def test_whole_sums_that_land_on_a_rounding_tie_fall_as_in_the_source():
    net = Net(16)
    x = net.MatMul(lsq(0.5, -2, 1)(net, net.x), net.rng.integers(-2, 2, (16, 40)))
    source = net.model(net.MatMul(lsq(1, 0, 3)(net, x), net.signs(40, 6)))
    assert_matches(source, bnnrt.convert(source).model, net.inputs(200), tolerance=0)


def outer_estimator(n, x):
    return n.Add(n.Sub(lsq(0.37, 0, 3)(n, x), x), x)


def pact(n, x):
    clipped = n.Mul(n.Add(n.Sub(n.Abs(x), n.Abs(n.Sub(x, 2.3))), 2.3), 0.5)
    return n.Mul(n.Round(n.Mul(clipped, 3 / 2.3)), 2.3 / 3)


def nibbles(n, x):
    n.constants.append(onnx.helper.make_tensor("zero", onnx.TensorProto.UINT4, [], [0]))
    return n.DequantizeLinear(n.QuantizeLinear(x, 0.13, "zero"), 0.13, "zero")


@pytest.mark.parametrize("spelling", [outer_estimator, pact, nibbles])
def test_a_spelling_that_is_noisy_on_large_inputs_or_passes_through_nibbles(spelling):
    net = Net(16, opset=21)
    assert ops(convert_and_compare(net, net.MatMul(spelling(net, net.x), net.signs(16, 5)))) == ["PackBits", "BinaryFC"]


@pytest.mark.parametrize(("dtype", "offset"), [(np.float16, 0.012), (np.float32, 1.2e-5)])
def test_a_small_offset_is_not_rounded_away(dtype, offset):
    net = Net(64, dtype=dtype)
    x = net.Add(net.sign(net.x), 0.5 + offset)
    conversion = bnnrt.convert(net.model(net.MatMul(x, net.signs(64, 5) + offset)))
    np.testing.assert_allclose(
        layers_of(conversion.model)[1].zero_points, [-0.5 - offset] + [-offset] * 5, 0, offset / 10
    )


def test_levels_that_are_joined_added_and_pooled_stay_ours():
    net, quantise = Net(8, 6, 6), lsq(0.61, -2, 1)
    a, b = (quantise(net, net.Conv(net.sign(net.x), net.signs(8, 8, 1, 1) * 0.17)) for _ in range(2))
    y = quantise(net, net.Conv(net.Concat(a, b, axis=1), net.signs(8, 16, 1, 1) * 0.21))
    pooled = net.Flatten(net.GlobalAveragePool(quantise(net, net.Add(y, a))))
    assert convert_and_compare(net, net.MatMul(pooled, net.rng.normal(size=(8, 3)))).report.host_ops == {}


def test_the_host_does_not_quantise_float_weights_between_quantisers():
    net = Net(8, 6, 6)
    zero = net.Squeeze(net.Cast([0], to=onnx.TensorProto.UINT8))
    x = net.DequantizeLinear(net.QuantizeLinear(net.x, 0.01, zero), 0.01, zero)
    y = net.Conv(x, net.rng.normal(size=(8, 8, 3, 3)) * np.geomspace(0.001, 1, 8).reshape(8, 1, 1, 1))
    source = net.model(net.DequantizeLinear(net.QuantizeLinear(y, 0.001, zero), 0.001, zero))
    assert_matches(source, bnnrt.convert(source).model, net.inputs(5), tolerance=5e-3)


def test_a_second_staircase_of_sums_whose_scale_is_negative():
    net = Net(16)
    x = net.MatMul(net.sign(net.x), net.rng.integers(-2, 2, (16, 40)) * net.rng.choice([-0.5, 0.5], 40))
    heads = [net.MatMul(own, net.signs(40, 6)) for own in (net.sign(x), lsq(1, 0, 3)(net, x), lsq(2, -1, 1)(net, x))]
    assert ops(convert_and_compare(net, *heads, rows=50)).count("PackBits") == 3


def test_finns_thresholds_and_qonnx():
    def build(standard):
        net = Net(16)
        thresholds, latent = np.sort(net.rng.normal(size=(16, 3))), net.rng.normal(size=(16, 7))
        if standard:
            x = net.Sum(*(net.cast(net.GreaterOrEqual(net.x, own)) for own in thresholds.T))
            return net, net.MatMul(net.Sub(x, 1), np.round(latent).clip(-2, 1))
        x = net.MultiThreshold(net.x, thresholds, out_bias=-1.0, out_dtype="INT2", domain=QONNX)
        return net, net.MatMul(x, net.Quant(latent, 1, 0, 2, signed=1, narrow=0, domain=QONNX))

    (net, y), (twin, z) = build(False), build(True)
    source = net.model(y)
    conversion, x = bnnrt.convert(source), net.inputs(30)
    assert ops(conversion) == ["PackBits", "BinaryFC"]
    expected = bnnrt.load(twin.model(z), "cpu")(x)
    np.testing.assert_array_equal(bnnrt.load(conversion.model, "cpu")(x), expected)


@pytest.mark.parametrize(("activation", "widths"), [(qcdq, "4-bit weights times 3"), (lsq(0.02, -128, 127), "times 8")])
def test_a_wider_layer_is_the_hosts_as_written_and_the_report_gives_its_widths(activation, widths):
    net = Net(16)
    x = activation(net, net.Mul(net.MatMul(net.sign(net.x), net.signs(16, 32)), 0.13))
    conversion = convert_and_compare(net, net.MatMul(x, net.rng.integers(-8, 8, (32, 5)) * 0.1), strict=True)
    assert conversion.report.layers[1].op == "MatMul"
    assert f"{widths}-bit inputs" in conversion.report.layers[1].reason
    assert {"DequantizeLinear", "Round"} & conversion.report.host_ops.keys()


def test_a_layer_in_groups_whose_counts_would_overflow_is_the_hosts():
    net = Net(1700, 3, 3)
    y = net.Conv(lsq(0.5, 0, 3)(net, net.x), net.rng.integers(-2, 2, (2, 850, 3, 3)), group=2)
    (layer,) = convert_and_compare(net, y).report.layers
    assert layer.reason == "it sums over 7,650 inputs, too many for a few-bit layer in groups"


def damaged(model, name, change):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    array = numpy_helper.to_array(tensor).copy()
    change(array)
    tensor.CopyFrom(numpy_helper.from_array(array, name))
    return model


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("constant", "place"), [("weights", 0), ("weights", 1), *(("table", row) for row in range(3))])
def test_verify_catches_one_plane_of_a_weight_and_one_of_a_channels_thresholds(constant, place, backend):
    net = Net(12, 8, 8)
    x = net.Conv(lsq(0.5, -2, 1)(net, net.x), net.rng.integers(-2, 2, (8, 12, 3, 3)), pads=[1] * 4, name="first")
    source = net.model(net.Conv(lsq(4, 0, 3)(net, net.Sub(x, 3.1)), net.signs(4, 8, 1, 1)))

    def change(array):
        if constant == "weights":
            array[5, 1, 1, place] ^= 4
        else:
            array[place, 5] += 1

    faulty = damaged(bnnrt.convert(source).model, f"first.{constant}", change)
    verification = bnnrt.verify(source, faulty, backend=backend)
    assert [check.layer for check in verification.checks if check.wrong] == ["first"]
    assert "for channel 5 are not the source's" in verification.failures[0]


def test_only_a_model_that_needs_it_is_of_version_2():
    for activation, version in (("sign", 1), ("adabin", 2), ("dorefa", 2)):
        net, y = network(activation, "signs", pads=[1] * 4)
        model = bnnrt.convert(net.model(y), verify=False).model
        assert {own.domain: own.version for own in model.opset_import}[nodes.DOMAIN] == version
        record = json.loads(next(own.value for own in model.metadata_props if own.key == "bnnrt.record"))
        keys = {key for entry in (*record["origins"].values(), *record["layers"]) for key in entry}
        assert keys & {"zero", "pooled", "weights"} == ({"zero"} if activation == "adabin" else set())

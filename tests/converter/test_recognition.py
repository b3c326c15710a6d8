"""What the converter recognises, and what it leaves alone."""

import numpy as np
import onnx
import pytest
from onnx import helper

import bnnrt
from bnnrt.converters.prepare.read import read
from bnnrt.converters.report import LOST_SIGN_HINT
from bnnrt.core import nodes
from bnnrt.core.layers import Step
from support.networks import SIGNS, Net, assert_matches, convert_and_compare, ops, run_source

LEVELS = {"bare": "ternary", "dead-zone": "ternary", "rounded": "ternary", "flags": "{0, 1}"}


def two_layers(net, sign=Net.sign, weights=None):
    hidden = net.MatMul(net.sign(net.x), net.signs(*net.shape[-1:], 40), name="first")
    return net.MatMul(sign(net, hidden), net.signs(40, 9) if weights is None else weights, name="second")


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("spelling", SIGNS)
def test_any_sign_keeps_its_meaning_of_zero(spelling, dtype):
    net = Net(16, dtype=dtype)
    conversion = convert_and_compare(net, two_layers(net, SIGNS[spelling]), rows=50)
    assert ops(conversion) == ["PackBits", "BinaryFC", "BinaryFC"]
    assert conversion.report.layers[1].inputs == LEVELS.get(spelling, "±1")


def test_zero_plus_makes_every_sign_binary():
    kept, forced = Net(16), Net(16)
    source, wanted = kept.model(two_layers(kept, SIGNS["bare"])), forced.model(two_layers(forced))
    conversion = bnnrt.convert(source, zero="plus")
    assert conversion.report.layers[1].zero_is_plus
    x = kept.inputs(50)
    np.testing.assert_array_equal(bnnrt.load(conversion.model, "cpu")(x), *run_source(wanted, x).values())


@pytest.mark.parametrize(("bias", "inputs"), [(0, "ternary"), (0.123, "±1")])
def test_a_bare_sign_after_floats_keeps_a_zero_only_if_black_pixels_give_one(bias, inputs):
    net = Net(12)
    hidden = net.Gemm(net.x, net.rng.normal(size=(12, 20)), np.full(20, bias))
    conversion = convert_and_compare(net, net.MatMul(net.Sign(hidden), net.signs(20, 3)))
    assert conversion.report.layers[1].inputs == inputs
    assert any("rounding accident" in note for note in conversion.report.notes) == bool(bias)


def test_thresholds_follow_the_sources_rounding():
    """Betas that put the zero within an ulp of a whole sum, where a float64 formula guesses."""
    net, channels = Net(8), 4000
    gamma, mean, variance = (net.rng.uniform(0.3, 3, channels).astype(np.float32) for _ in range(3))
    beta = -gamma * (net.rng.choice([-2, 0, 2], channels) - mean) / np.sqrt(variance + np.float32(1e-5))
    sums = net.MatMul(net.sign(net.x), net.signs(8, channels))
    bits = net.sign(net.BatchNormalization(sums, gamma, beta, mean, variance))
    convert_and_compare(net, net.MatMul(bits, net.signs(channels, 4)), rows=256)


def test_weights_are_recognised_through_any_constant_expression():
    net = Net(16)
    latent = net.rng.normal(size=(9, 40))
    scale = net.ReduceMean(net.Abs(latent), axes=[1])
    weights = net.Add(net.Sub(net.Mul(net.Sign(latent), scale), net.Tanh(latent)), net.Tanh(latent))
    assert ops(convert_and_compare(net, two_layers(net, weights=net.Transpose(weights)))).count("BinaryFC") == 2


@pytest.mark.parametrize(("entry", "reason"), [(1.01, "nearly binary"), (np.nan, "NaN")])
def test_nearly_binary_weights_stay_float_with_the_reason(entry, reason):
    net = Net(16)
    weights = net.signs(40, 9)
    weights[3, 4] = entry
    source = net.model(two_layers(net, weights=weights))
    conversion = bnnrt.convert(source)
    assert [layer.op for layer in conversion.report.layers] == ["BinaryFC", "MatMul"]
    assert reason in conversion.report.layers[1].reason
    x = net.inputs(5)
    np.testing.assert_array_equal(bnnrt.load(conversion.model, "cpu")(x), *run_source(source, x).values())
    with pytest.raises(bnnrt.BnnrtError, match=f"'second' stays float.*{reason}"):
        bnnrt.convert(source, strict=True)


@pytest.mark.parametrize(
    "activation",
    [
        lambda n, x: n.Clip(n.Mul(x, 0.7), -3, 3),
        lambda n, x: n.Tanh(x),
        lambda n, x: n.Where(n.Greater(x, 2), np.pi, n.Sign(x)),
        lambda n, x: n.Mul(n.sign(x), n.rng.uniform(1, 2, 40)),
    ],
)
def test_an_activation_of_other_levels_is_not_taken_for_a_sign(activation):
    net = Net(16)
    layer = convert_and_compare(net, two_layers(net, activation), rows=40).report.layers[1]
    assert layer.reason == "its input is not binary"


@pytest.mark.parametrize(
    ("activation", "producer", "hinted"),
    [
        (lambda n, x: n.Clip(x, -1, 1), "pytorch", True),
        (lambda n, x: n.norm(x, 8), "pytorch", True),
        (lambda n, x: n.Clip(x, -1, 1), "tf2onnx", False),
        (lambda n, x: n.Relu(x), "pytorch", False),
        (lambda n, x: n.Clip(x, 0, 6), "pytorch", False),
        (lambda n, x: n.Round(x), "pytorch", False),
        (lambda n, x: n.Mul(n.Sign(x), n.Softsign(x)), "pytorch", False),
    ],
)
def test_only_a_model_that_may_have_lost_its_signs_gets_the_hint(activation, producer, hinted):
    net = Net(16)
    source = net.model(net.MatMul(activation(net, net.MatMul(net.x, net.signs(16, 8))), net.signs(8, 3)))
    source.producer_name = producer
    assert bnnrt.convert(source).report.notes == [LOST_SIGN_HINT if hinted else "No layer is binary."]


def test_keep_float_leaves_a_layer_alone():
    net = Net(16)
    conversion = convert_and_compare(net, two_layers(net), keep_float="second", strict=True)
    assert [layer.op for layer in conversion.report.layers] == ["BinaryFC", "MatMul"]
    with pytest.raises(bnnrt.BnnrtError, match="is named 'third'"):
        bnnrt.convert(net.model(two_layers(Net(16))), keep_float="third")


def test_matmul_on_tokens():
    net = Net(5, 24)
    assert ops(convert_and_compare(net, two_layers(net))) == ["PackBits", "BinaryFC", "BinaryFC"]


def test_one_dimensional_convolution():
    net = Net(6, 30)
    x = net.Conv(net.sign(net.x), net.signs(20, 6, 5), pads=[2, 1], strides=[2])
    x = net.sign(net.norm(net.MaxPool(x, kernel_shape=[2], strides=[2]), 20, 5))
    assert ops(convert_and_compare(net, net.Conv(x, net.signs(4, 20, 3)))) == ["PackBits", "BinaryConv", "BinaryConv"]


def test_an_nhwc_graph_loses_its_transposes():
    net = Net(6, 7, 5)
    x = net.x
    for inputs, outputs in ((5, 12), (12, 9)):
        x = net.Conv(net.Transpose(net.sign(x), perm=[0, 3, 1, 2]), net.signs(outputs, inputs, 3, 3), pads=[1] * 4)
        x = net.Add(net.Mul(net.Transpose(x, perm=[0, 2, 3, 1]), net.rng.normal(size=outputs)), 0.3)
    flat = net.MatMul(net.Reshape(net.sign(x), [-1, 6 * 7 * 9]), net.signs(6 * 7 * 9, 4))
    assert ops(convert_and_compare(net, flat, x)) == ["PackBits", "BinaryConv", "BinaryConv", "BinaryFC"]


@pytest.mark.parametrize("opset", [8, 9, 11, 13, 18, 21, 24, onnx.defs.onnx_opset_version()])
def test_every_opset(opset):
    def network(opset):
        net = Net(3, 6, 6, opset=opset)

        def sign(x):
            return net.Sub(net.Mul(net.cast(net.Greater(x, 0)), 2), 1)

        x = net.MaxPool(net.Conv(sign(net.x), net.signs(8, 3, 3, 3)), kernel_shape=[2, 2], strides=[2, 2])
        return net, net.model(net.MatMul(net.Flatten(sign(net.norm(x, 8, 4))), net.signs(32, 4)))

    (_, source), (net, loadable) = network(opset), network(17)
    conversion = bnnrt.convert(source)
    assert ops(conversion) == ["PackBits", "BinaryConv", "BinaryFC"]
    assert conversion.model.opset_import[0].version <= 23
    np.testing.assert_array_equal(
        bnnrt.load(conversion.model, "cpu")(x := net.inputs(9)), *run_source(loadable, x).values()
    )


def test_local_functions_and_initializers_listed_as_inputs():
    source = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17, "local": 1]>
        test (float[N, 3] x, float[3, 2] w) => (float[N, 2] y) <float[3, 2] w = {1, -1, -1, -1, 1, 1}> {
            bits = local.Binarise(x)
            y = MatMul(bits, w)
        }
        <domain: "local", opset_import: ["": 17]>
        Binarise (v) => (s) {
            half = Constant<value_float = 0.5>()
            three = Sign(v)
            moved = Add(three, half)
            s = Sign(moved)
        }""")
    conversion = bnnrt.convert(source)
    assert ops(conversion) == ["PackBits", "BinaryFC"]
    assert [value.name for value in conversion.model.graph.input] == ["x"]
    assert_matches(source, conversion.model, Net(3).inputs(20))


@pytest.mark.parametrize(("imported", "opset"), [(True, 11), (False, 9)])
@pytest.mark.parametrize("domain", ["qonnx.custom_op.general", "finn.custom_op.general", "onnx.brevitas"])
@pytest.mark.parametrize(
    ("quantiser", "levels"),
    [
        (lambda n, domain: n.BipolarQuant(n.x, 0.5, domain=domain), lambda x: np.where(x >= 0, 0.5, -0.5)),
        (lambda n, domain: n.Quant(n.x, 1, 0, 2, signed=1, narrow=1, domain=domain), lambda x: np.round(x.clip(-1, 1))),
        (lambda n, domain: n.Quant(n.x, 1, 0, 1, signed=0, narrow=0, domain=domain), lambda x: np.round(x.clip(0, 1))),
        (
            lambda n, domain: n.MultiThreshold(
                n.x, np.full((16, 1), 0.25), out_scale=2.0, out_bias=-1.0, domain=domain
            ),
            lambda x: np.where(x >= 0.25, 1, -1),
        ),
    ],
)
def test_qonnx_quantisers(quantiser, levels, domain, imported, opset):
    net = Net(16)
    latent = net.rng.normal(size=(16, 5))
    y = net.MatMul(quantiser(net, domain), net.BipolarQuant(latent, 1, domain=domain))
    x, result = (helper.make_tensor_value_info(name, 1, [1, size]) for name, size in (("x", 16), (y, 5)))
    imports = [helper.make_opsetid("", opset), helper.make_opsetid(domain, 1)][: 1 + imported]
    source = helper.make_model(helper.make_graph(net.nodes, "q", [x], [result], net.constants), opset_imports=imports)
    conversion, given = bnnrt.convert(source), net.inputs(30)
    assert ops(conversion) == ["PackBits", "BinaryFC"]
    np.testing.assert_array_equal(bnnrt.load(conversion.model, "cpu")(given), levels(given) @ np.sign(latent))


@pytest.mark.parametrize(
    ("tail", "batch"),
    [
        (lambda n, y: n.Reshape(y, [2, 3, 3]), "batch"),
        (lambda n, y: n.Softmax(y, axis=0), 2),
        (lambda n, y: n.Add(y, n.rng.normal(size=(2, 9))), 2),
        (lambda n, y: n.Sub(y, n.ReduceMean(y)), 2),
    ],
)
def test_a_fixed_batch_is_freed_only_if_rows_are_independent(tail, batch):
    net = Net(16, batch=2)
    axis = (
        convert_and_compare(net, tail(net, two_layers(net)), rows=6).model.graph.input[0].type.tensor_type.shape.dim[0]
    )
    assert (axis.dim_param or axis.dim_value) == batch


@pytest.mark.parametrize("shapes", [{"height": 5, "width": 7}, {"x": (1, 4, 5, 7)}, {"x": (4, 5, 7)}])
def test_other_axes_that_vary_are_fixed_by_name(shapes):
    net = Net(4, "height", "width")
    source = net.model(net.Conv(net.sign(net.x), net.signs(6, 4, 3, 3)))
    conversion = bnnrt.convert(source, shapes=shapes)
    assert bnnrt.load(conversion.model, "cpu").inputs[0].shape[1:] == (4, 5, 7)
    assert ops(conversion) == ["PackBits", "BinaryConv"]
    assert_matches(source, conversion.model, Net(4, 5, 7).inputs(3))


def test_a_residual_block_is_one_layer():
    net = Net(3, 8, 8)
    x = net.Conv(net.x, net.rng.normal(size=(16, 3, 3, 3)), pads=[1] * 4)
    for _ in range(3):
        y = net.Conv(net.sign(net.Add(x, 0.1)), net.signs(16, 16, 3, 3), pads=[1] * 4)
        x = net.Add(net.PRelu(net.Sub(net.Add(net.norm(y, 16, 12), x), 0.2), np.full((16, 1, 1), 0.25)), 0.1)
    conversion = convert_and_compare(net, x)
    assert ops(conversion) == ["DirectConv", "BinaryConv", "BinaryConv", "BinaryConv"]
    assert [len(node.output) for node in conversion.model.graph.node] == [2, 2, 2, 1]
    assert conversion.report.layers[1].fused == ["BatchNormalization", "Add", "Sub", "PRelu", "Less", "Where"]


def test_what_is_not_ours_stays_standard():
    net = Net(16)
    gate = net.Softsign(two_layers(net))
    conversion = convert_and_compare(net, net.MatMul(net.sign(net.Sub(net.Softmax(gate), 0.1)), net.signs(9, 2)), gate)
    assert conversion.report.host_ops == {"Softsign": 1, "Softmax": 1}
    assert ops(conversion).count("BinaryFC") == 3


def test_a_first_layer_behind_a_sign_that_is_not_taken_is_a_miss():
    net = Net(8)
    model = net.model(net.MatMul(net.Add(net.sign(net.x), net.rng.normal(size=8)), net.signs(8, 3)))
    with pytest.raises(bnnrt.BnnrtError, match="--strict"):
        bnnrt.convert(model, strict=True)


def test_scales_and_shifts_in_a_row_become_one_of_each():
    net = Net(16)
    sums = net.MatMul(net.sign(net.x), net.signs(16, 4))
    conversion = convert_and_compare(net, net.Add(net.Mul(net.Sub(net.Mul(sums, 0.5), 3), -4), 1))
    layer = nodes.to_layer(read(conversion.model).graph[-1])
    assert (layer.steps, layer.table.tolist()) == ((Step.SCALE, Step.SHIFT), [[-2] * 4, [13] * 4])

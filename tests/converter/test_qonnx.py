"""QONNX's ops, against the qonnx package's own executor."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import bnnrt
from support.networks import Net, ops

GENERAL, CHANNELS_LAST = "qonnx.custom_op.general", "qonnx.custom_op.channels_last"
MODES = ["ROUND", "half_even", "FLOOR", "CEIL", "UP", "DOWN", "HALF_UP", "HALF_DOWN"]
PLAIN = {"signed": 1, "narrow": 0}
ROWS = 3

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning:qonnx")  # of the NaN and infinity that it is given


class Qonnx(Net):
    """`q` adds one of QONNX's ops."""

    def __init__(self, *shape, domain=GENERAL, version=1, **options):
        super().__init__(*shape, batch=ROWS, **options)
        self.domain, self.version = domain, version

    def q(self, op_type, *inputs, **attributes):
        return getattr(self, op_type)(*inputs, domain=self.domain, **attributes)

    def typed(self, value, dtype):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def bits(self, x, thresholds, **attributes):
        return self.q("MultiThreshold", x, thresholds, out_dtype="BINARY", **attributes)

    def model(self, *outputs):
        x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(self.dtype), [ROWS, *self.shape])
        results = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs]
        imports = {"": self.opset, CHANNELS_LAST: 14} | ({self.domain: self.version} if self.domain else {})
        return helper.make_model(
            helper.make_graph(self.nodes, "test", [x], results, self.constants),
            opset_imports=[helper.make_opsetid(*pair) for pair in imports.items()],
            ir_version=8,
        )


def execute(model, x):
    """The executor on each row. It takes only a batch of one where it has to infer a window's shape."""
    pytest.importorskip("qonnx", reason="needs `pip install --no-deps qonnx`, which leaves onnxruntime-gpu in place")
    from qonnx.core.datatype import DataType
    from qonnx.core.modelwrapper import ModelWrapper
    from qonnx.core.onnx_exec import execute_onnx
    from qonnx.transformation.infer_shapes import InferShapes

    wrapper = ModelWrapper(model, make_deepcopy=True)
    wrapper.set_tensor_shape("x", (1, *x.shape[1:]))
    del wrapper.graph.node[:]
    for node in model.graph.node:  # one at a time, since some of its ops need their input's shape in advance
        wrapper.graph.node.append(node)
        wrapper = wrapper.transform(InferShapes(), cleanup=False)
    for node in wrapper.get_nodes_by_op_type("Im2Col"):
        wrapper.set_tensor_datatype(node.input[0], DataType["INT8"])
    return np.concatenate([execute_onnx(wrapper, {"x": row[None]})[model.graph.output[0].name] for row in x])


def compare(net, y, x=None, reference=None):
    source, x = net.model(y), net.inputs(ROWS) if x is None else x
    conversion = bnnrt.convert(source)
    onnx.checker.check_model(conversion.model)
    expected = execute(reference or source, x)
    np.testing.assert_array_equal(bnnrt.load(conversion.model, "cpu")(x), expected.astype(np.float32), strict=True)
    return conversion


def sweep(step=0.125):
    """Rows of 161 multiples of `step`, and the floats on either side of each."""
    x = np.arange(-80, 81, dtype=np.float32) * np.float32(step)
    return np.stack([x, np.nextafter(x, -np.inf), np.nextafter(x, np.inf)])


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("mode", MODES)
def test_quant_rounds_in_every_mode(mode, opset):
    net = Qonnx(161, opset=opset)
    compare(net, net.q("Quant", net.x, 0.5, 0, 5, rounding_mode=mode, **PLAIN), sweep())


@pytest.mark.parametrize("bits", [1, 2, 3])
@pytest.mark.parametrize("narrow", [0, 1])
@pytest.mark.parametrize("signed", [0, 1])
def test_quant_has_every_range(signed, narrow, bits):
    net = Qonnx(161)
    compare(net, net.q("IntQuant", net.x, 0.3, 1, bits, signed=signed, narrow=narrow), sweep())


def test_quant_without_attributes_is_signed_and_not_narrow():
    """So says the specification. The executor wants both given."""
    net, explicit = Qonnx(161), Qonnx(161)
    reference = explicit.model(explicit.q("Quant", explicit.x, 1, 0, 2, **PLAIN))
    compare(net, net.q("Quant", net.x, 1, 0, 2), sweep(), reference)


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, np.float64])
def test_parameters_may_have_any_type(dtype):
    net = Qonnx(4, 5)
    zero, bits = net.typed(np.arange(4).reshape(1, 4, 1), dtype), net.typed(3, dtype)
    compare(net, net.q("Quant", net.x, net.rng.choice([0.25, 0.5], (1, 4, 1)), zero, bits, signed=0, narrow=0))


@pytest.mark.parametrize("dtype", [np.int8, np.float64])
def test_weights_of_another_type_are_quantised_to_float32(dtype):
    net = Qonnx(16)
    weights = net.q("Quant", net.typed(net.signs(16, 5) * 3, dtype), 1, 0, 2, signed=1, narrow=1)
    assert ops(compare(net, net.MatMul(net.q("BipolarQuant", net.x, 1), weights))) == ["PackBits", "BinaryFC"]


@pytest.mark.parametrize("domain", ["", "onnx.brevitas", "finn.custom_op.general", "finn", "qonnx"])
@pytest.mark.parametrize("op_type", ["Quant", "IntQuant"])
def test_quantisers_are_known_in_every_domain(op_type, domain):
    def network(net):
        x = net.q(op_type, net.x, 0.5, 0, 2, signed=1, narrow=1)
        return net.MatMul(x, net.q("BipolarQuant", net.rng.normal(size=(16, 5)), 0.25))

    net, usual = Qonnx(16, domain=domain), Qonnx(16)
    assert ops(compare(net, network(net), reference=usual.model(network(usual)))) == ["PackBits", "BinaryFC"]


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize(
    "quantiser",
    [
        lambda n: n.q("BipolarQuant", n.x, 0.5),
        lambda n: n.q("Quant", n.x, 0.5, 0, 1, **PLAIN),
        lambda n: n.bits(n.x, np.zeros((1, 1))),
    ],
)
@pytest.mark.parametrize("multiplied", [False, True])
def test_nan_reaches_no_threshold(multiplied, quantiser, opset):
    net = Qonnx(6, opset=opset)
    x = np.float32([[np.nan, np.inf, -np.inf, 0, -0.0, 1]] * ROWS)
    compare(net, net.MatMul(quantiser(net), net.signs(6, 9)) if multiplied else quantiser(net), x)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("mode", ["FLOOR", "ROUND", "ceil"])
def test_trunc_of_five_inputs(mode, opset):
    net = Qonnx(161, opset=opset)
    compare(net, net.q("Trunc", net.x, 0.25, 3, net.typed(8, np.int32), 6, rounding_mode=mode), sweep())


@pytest.mark.parametrize("attributes", [{}, {"signed": 0}, {"narrow": 1}, {"signed": 0, "narrow": 1}])
@pytest.mark.parametrize("mode", ["FLOOR", "ROUND", "ceil"])
def test_trunc_of_six_inputs(mode, attributes):
    net = Qonnx(161, version=2)
    compare(net, net.q("Trunc", net.x, 0.25, 2, 8, 0.9, 3, rounding_mode=mode, **attributes), sweep())


@pytest.mark.parametrize(("parameters", "version"), [((0.25, 0, 8, 6), 1), ((0.25, 0, 8, 1, 3), 2)])
def test_trunc_floors_by_default_under_either_version_of_the_domain(parameters, version):
    net, explicit = Qonnx(161, version=3 - version), Qonnx(161, version=version)
    reference = explicit.model(explicit.q("Trunc", explicit.x, *parameters, rounding_mode="FLOOR"))
    compare(net, net.q("Trunc", net.x, *parameters), sweep(), reference)


@pytest.mark.parametrize("mode", [{}, {"rounding_mode": "FLOOR"}, {"rounding_mode": "CEIL"}])
@pytest.mark.parametrize("form", [(4, 3, 7, 448), (2, 1, 1, 6), (3, 2, 3, 13)])
def test_float_quant(form, mode):
    net, flags = Qonnx(161), {"has_inf": 0, "has_nan": 0, "has_subnormal": 1, "saturation": 1}
    x = sweep()[0] * np.float32([[1], [2**-8], [37]])
    compare(net, net.q("FloatQuant", net.x, 0.5, *form, **flags, **mode), x)


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *(((4,) * rank, "") for rank in (1, 2, 3, 4)),
        *(((4,) * (len(name) - 1), name) for name in ("NC", "NCW", "NWC", "NCHW", "NHWC", "NHCW")),
        ((4, 4), "NCHW"),
    ],
)
def test_multi_threshold_finds_its_channels(shape, layout, opset):
    net = Qonnx(*shape, opset=opset)
    thresholds = np.sort(net.rng.integers(-12, 13, (4, 3)) / 8)
    named = {"data_layout": layout} if layout else {}
    compare(net, net.q("MultiThreshold", net.x, thresholds, out_dtype="INT3", out_scale=2.0, out_bias=-3.0, **named))


def test_multi_threshold_with_no_layout_takes_the_axis_that_fits():
    net, explicit, thresholds = Qonnx(4, 7), Qonnx(4, 7), np.arange(4)[:, None] / 4
    compare(net, net.bits(net.x, thresholds), None, explicit.model(explicit.bits("x", thresholds, data_layout="NCW")))


def test_multi_threshold_keeps_float64_thresholds_exact():
    net = Qonnx(161)
    compare(net, net.bits(net.x, net.typed([[1 - 1e-12, 2 + 1e-12, 1e300]], np.float64)), sweep())


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("tokens", [(), (2, 5)])
def test_xnor_popcount_becomes_binary_layers(tokens, opset):
    net, layout = Qonnx(*tokens, 37, opset=opset), {"data_layout": "NHWC"} if tokens else {}
    x = net.q("XnorPopcountMatMul", net.bits(net.x, np.zeros((1, 1))), net.signs(37, 20) > 0, name="first")
    x = net.bits(x, net.rng.integers(16, 22, (20, 1)), **layout)
    conversion = compare(net, net.q("XnorPopcountMatMul", x, net.signs(20, 6) > 0, name="second"))
    assert ops(conversion) == ["PackBits", "BinaryFC", "BinaryFC"]
    assert [layer.name for layer in conversion.report.layers] == ["first", "second"]


def test_xnor_popcount_takes_a_models_input_as_bits():
    net = Qonnx(37)
    y = net.q("XnorPopcountMatMul", net.x, net.signs(37, 20) > 0)
    assert ops(compare(net, y, np.float32(net.signs(ROWS, 37) > 0))) == ["PackBits", "BinaryFC"]


WINDOWS = [
    {"kernel_size": [3, 3], "stride": [1, 1]},
    {"kernel_size": [2, 3], "stride": [2, 1], "dilations": [1, 2], "pad_amount": [1, 0, 2, 1]},
    {"kernel_size": [3, 2], "stride": [1, 3], "pad_amount": [1, 1, 1, 1], "pad_value": 1},
]


@pytest.mark.parametrize("opset", [9, 13])
@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("reader", ["Neg", "MatMul", "XnorPopcountMatMul"])
def test_a_product_of_im2col_is_a_convolution(reader, window, opset):
    net = Qonnx(6, 7, 5, opset=opset)
    x = net.bits(net.x, net.rng.integers(-4, 5, (5, 1)) / 8, data_layout="NHWC")
    x = net.q("Im2Col", x, input_shape="(1,6,7,5)", **window)
    signs = net.signs(5 * np.prod(window["kernel_size"]), 9)
    if reader == "Neg":
        compare(net, net.Neg(x))
        return
    y = net.MatMul(x, net.q("BipolarQuant", signs, 1)) if reader == "MatMul" else net.q(reader, x, signs > 0)
    assert ops(compare(net, y)) == ["PackBits", "BinaryConv"]


@pytest.mark.parametrize("sizes", [(8, 9), (11,)])
def test_the_channels_last_domain(sizes):
    net, axes = Qonnx(*sizes, 6), len(sizes)
    window = {"kernel_shape": [3] * axes, "pads": [1] * 2 * axes, "domain": CHANNELS_LAST}
    x, channels = net.x, 6
    for groups in (1, 2):
        weights = net.q("BipolarQuant", net.rng.normal(size=(8, *[3] * axes, channels // groups)), 0.5)
        geometry = {"strides": [1] * axes, "dilations": [1] * axes, "group": groups}
        x = net.Conv(net.q("BipolarQuant", x, 1), weights, np.arange(8), **window, **geometry)
        gamma, mean, variance = net.signs(8), np.arange(8) + net.signs(8), np.full(8, 3.75)
        x = net.BatchNormalization(x, gamma, gamma / 2, mean, variance, epsilon=0.25, domain=CHANNELS_LAST)
        x, channels = net.MaxPool(x, **window, strides=[2] * axes), 8
    found = ops(compare(net, x))
    assert found.count("BinaryConv") == 2
    assert not {"Transpose", "MaxPool", "BatchNormalization"} & set(found)


def test_max_pool_nhwc_and_debug_marker():
    net = Qonnx(7, 6, 3)
    x = net.q("DebugMarker", net.x, export_debug_name="seen")
    compare(net, net.q("MaxPoolNHWC", x, kernel_shape=[2, 3], strides=[2, 1], pads=[0, 1, 0, 1], ceil_mode=1))


@pytest.mark.parametrize("layout", [{}, {"data_layout": "NHWC"}])
@pytest.mark.parametrize("bits", [4, 12])
def test_quant_avg_pool(bits, layout):
    net = Qonnx(7, 7, 7)
    y = net.q("QuantAvgPool2d", net.x, kernel=3, stride=2, ibits=6, obits=bits, signed=1, **layout)
    compare(net, y, net.inputs(ROWS) * 8)


def quantised_branch(net):
    node = helper.make_node("BipolarQuant", ["x", net.constant(1)], ["inner"], "sign", domain=GENERAL)
    branch = helper.make_graph([node], "branch", [], [helper.make_tensor_value_info("inner", 1, None)])
    return net.If(net.Greater(net.ReduceSum(net.x), 0), then_branch=branch, else_branch=branch)


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (lambda n: n.q("GenericPartition", n.x), "GenericPartition .* is not supported: .*only BipolarQuant"),
        (lambda n: n.MVAU(n.x, domain="finn.custom_op.fpgadataflow.hls"), "FINN's hardware layers"),
        (lambda n: n.q("Quant", n.x, 1, 0), "takes 4 inputs"),
        (lambda n: n.q("Quant", n.x, 1, 0, n.ReduceMax(n.x)), "computes its bit width at run time"),
        (lambda n: n.q("Quant", n.x, 1, 0, 0), "bit width of 0"),
        (lambda n: n.q("Quant", n.x, 1, 0, 4, rounding_mode="DITHER"), "unknown rounding mode 'DITHER'"),
        (lambda n: n.q("FloatQuant", n.x, 1, 4, 3, 7, 448, saturation=0), "does not saturate"),
        (lambda n: n.bits(n.x, np.zeros(4)), "not a row for each channel"),
        (lambda n: n.bits(n.x, np.zeros((5, 1))), "thresholds for 5 channels"),
        (lambda n: n.q("XnorPopcountMatMul", n.x, np.ones(4)), "not a matrix"),
        (lambda n: n.q("Im2Col", n.x), "lacks its attribute 'kernel_size'"),
        (lambda n: n.q("Im2Col", n.x, **WINDOWS[0]), "NHWC image"),
        (quantised_branch, "BipolarQuant 'sign.*lies inside"),
    ],
)
def test_what_cannot_be_lowered_is_refused_with_its_cause(network, cause):
    net = Qonnx(4)
    with pytest.raises(bnnrt.BnnrtError, match=cause):
        bnnrt.convert(net.model(network(net)))

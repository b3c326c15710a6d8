"""What is left to the host must mean there what it meant in the source, in a session with default options."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import bnnrt
from support.networks import FLOAT, Net, convert_and_compare, ops, run_source


def in_default_session(model, **feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.register_custom_ops_library(str(bnnrt.library_path()))
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feeds)


def int8(net, value):
    net.constants.append(numpy_helper.from_array(np.asarray(value, np.int8), f"c{len(net.constants)}"))
    return net.constants[-1].name


def requantised(net, x):
    return net.DequantizeLinear(net.QuantizeLinear(x, 0.25, int8(net, 0)), 0.25, int8(net, 0))


def quantised_conv(net, x, stored="integers"):
    levels, scales = net.rng.integers(-7, 8, (8, 8, 3, 3)), net.rng.uniform(0.01, 0.05, 8)
    zero, floats = int8(net, np.zeros(8)), levels * scales.reshape(8, 1, 1, 1)
    integers = net.QuantizeLinear(floats, scales, zero, axis=0) if stored == "floats" else int8(net, levels)
    integers = net.Clip(integers, int8(net, -7), int8(net, 7)) if stored != "integers" else integers
    weights = net.DequantizeLinear(integers, scales, zero, axis=0)
    return requantised(net, net.Conv(requantised(net, x), weights, pads=[1] * 4))


@pytest.mark.parametrize("batch", ["N", 1])
@pytest.mark.parametrize("stored", ["integers", "clipped", "floats"])
def test_the_hosts_quantised_weights_stay_as_written(stored, batch):
    net = Net(8, 4, 4, opset=13, batch=batch)
    head = net.DequantizeLinear(int8(net, net.rng.integers(-9, 9, (3, 128))), 0.125, int8(net, 0))
    features = requantised(net, net.Flatten(quantised_conv(net, net.x, stored)))
    source = net.model(net.MatMul(features, net.Transpose(head)))
    conversion = convert_and_compare_quantised(source, net.inputs(9))
    assert sorted(op.replace("Reshape", "Flatten") for op in ops(conversion)) == sorted(
        n.op_type for n in source.graph.node
    )
    kept = {tensor.name: numpy_helper.to_array(tensor) for tensor in conversion.model.graph.initializer}
    for tensor in source.graph.initializer:
        np.testing.assert_array_equal(kept[tensor.name], numpy_helper.to_array(tensor), strict=True)


def convert_and_compare_quantised(source, x):
    conversion, (wanted,) = bnnrt.convert(source), run_source(source, x).values()
    np.testing.assert_allclose(in_default_session(conversion.model, x=x)[0], wanted, atol=1e-4)
    return conversion


def test_quantised_weights_that_are_binary_convert_beside_those_that_stay():
    net = Net(8, 4, 4, opset=13)
    weights = net.DequantizeLinear(int8(net, net.signs(8, 8, 3, 3)), 0.25, int8(net, 0))
    x = net.Sigmoid(net.Conv(net.sign(net.x), weights, pads=[1] * 4))
    conversion = convert_and_compare_quantised(net.model(quantised_conv(net, x)), net.inputs(9))
    assert [layer.op for layer in conversion.report.layers] == ["BinaryConv", "Conv"]
    assert conversion.report.host_ops["DequantizeLinear"] == 3


@pytest.mark.parametrize(("before", "stem"), [(requantised, "MatMul"), (lambda n, x: x, "DirectConv")])
def test_a_stem_stays_the_hosts_if_both_its_operands_are_integers(before, stem):
    net = Net(16, opset=13)
    weights = net.DequantizeLinear(int8(net, net.rng.integers(-9, 9, (16, 8))), 0.125, int8(net, 0))
    source = net.model(net.MatMul(net.sign(net.MatMul(before(net, net.x), weights)), net.signs(8, 3)))
    assert [layer.op for layer in bnnrt.convert(source).report.layers] == [stem, "BinaryFC"]


def test_binary_weights_stored_as_nibbles():
    net = Net(16, opset=21)
    net.constants.append(helper.make_tensor("w", onnx.TensorProto.INT4, [16, 4], net.signs(64).astype(int).tolist()))
    y = net.MatMul(net.sign(net.x), net.DequantizeLinear("w", 0.5))
    assert ops(convert_and_compare(net, y)) == ["PackBits", "BinaryFC"]


def test_compile_leaves_a_quantised_3x3_layer_to_the_host():
    net = Net(8, 4, 4, opset=13)
    source = net.model(quantised_conv(net, net.x))
    compiled = bnnrt.compile(source, arch="sm_90", winograd="always")
    assert [node.op_type for node in compiled.graph.node] == [node.op_type for node in source.graph.node]


def test_verification_runs_what_load_runs(monkeypatch):
    """With float weights in place of the DequantizeLinear, only a session with every optimiser goes wrong."""
    net = Net(8, 4, 4, opset=13)
    source = net.model(quantised_conv(net, net.x))
    model = bnnrt.convert(source).model
    conv = next(node for node in model.graph.node if node.op_type == "Conv")
    node = next(node for node in model.graph.node if node.output[0] == conv.input[1])
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    weights = arrays[node.input[0]] * arrays[node.input[1]].reshape(8, 1, 1, 1)
    model.graph.initializer.append(numpy_helper.from_array(weights, conv.input[1]))
    model.graph.node.remove(node)
    x = net.inputs(50)
    if np.array_equal(in_default_session(model, x=x)[0], *run_source(source, x).values()):
        pytest.skip("this ONNX Runtime does not quantise float weights anew")
    assert bnnrt.verify(source, model, inputs=x, backend="cpu").matching_rows == 50

    session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *args, **_: session(*args))
    verification = bnnrt.verify(source, model, inputs=x, backend="cpu")
    assert [check.op for check in verification.checks if check.problem] == ["whole model's output"]
    assert verification.matching_rows < 25


@pytest.mark.parametrize(
    "around",
    [
        lambda n, y: n.Sigmoid(n.Concat(n.x, y, y, axis=1)),
        lambda n, y: n.Tanh(n.Add(y, n.Sigmoid(n.x))),
        lambda n, y: n.Sigmoid(n.Conv(n.Tanh(y), n.rng.normal(size=(8, 8, 1, 1)))),
    ],
)
def test_half_precision_beside_the_hosts_nodes(around):
    net = Net(8, 3, 3, dtype=np.float16)
    y = net.Conv(net.sign(net.x), net.signs(8, 8, 1, 1) / 4)
    assert "BinaryConv" in ops(convert_and_compare(net, around(net, y)))


def squeezed(net):
    return net.Squeeze(net.GlobalAveragePool(net.Conv(net.sign(net.x), net.signs(8, 4, 3, 3))))


@pytest.mark.parametrize(
    ("head", "binary"),
    [
        (lambda n, x: x, 1),
        (lambda n, x: n.MatMul(x, n.rng.normal(size=(8, 5))), 1),
        (lambda n, x: n.Softmax(n.Add(n.MatMul(n.sign(x), n.signs(8, 5)), n.rng.normal(size=5))), 2),
        (lambda n, x: n.Add(n.MatMul(n.sign(x), n.signs(8, 5)), n.rng.normal(size=(1, 5))), 2),
        (lambda n, x: n.MatMul(n.Reshape(n.sign(x), [-1, 8]), n.signs(8, 5)), 2),
        (lambda n, x: n.Squeeze(n.MatMul(n.Reshape(n.sign(x), [-1, 8]), n.signs(8, 1))), 2),
        (lambda n, x: n.MatMul(x, n.rng.normal(size=(8, 1))), 1),
        (lambda n, x: n.Softmax(x, axis=0), 1),
        (lambda n, x: n.Unsqueeze(x, [0]), 1),
    ],
)
def test_a_squeeze_without_axes_takes_a_batch_of_one(head, binary):
    net = Net(4, 4, 4)
    source = net.model(head(net, squeezed(net)))
    conversion = bnnrt.convert(source)
    assert sum(op.startswith("Binary") for op in ops(conversion)) == binary
    for x in (net.inputs(1), net.inputs(3)):
        (wanted,) = in_default_session(source, x=x)
        for got in (*in_default_session(conversion.model, x=x), bnnrt.load(conversion.model, "cpu")(x)):
            np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)
        assert bnnrt.verify(source, conversion.model, inputs=x, backend="cpu").matching_rows == len(x)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_a_squeezed_output_on_the_gpu(backend):
    net = Net(4, 4, 4)
    source = net.model(net.MatMul(net.sign(squeezed(net)), net.signs(8, 5)))
    model = bnnrt.load(source, backend)
    for x in (net.inputs(1), net.inputs(3)):
        np.testing.assert_array_equal(model(x), *in_default_session(source, x=x), strict=True)


def with_second_input(net, batch, *outputs):
    graph = net.model(*outputs).graph
    graph.input.append(helper.make_tensor_value_info("t", FLOAT, [batch, 8]))
    for output in graph.output:
        output.type.CopyFrom(helper.make_tensor_type_proto(FLOAT, None))
    del graph.value_info[:]
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    return onnx.shape_inference.infer_shapes(model)


@pytest.mark.parametrize("batches", [("N", "M"), (None, None)])
@pytest.mark.parametrize(
    ("join", "rows"),
    [
        (lambda n, y: [n.Add(y, "t")], [(6, 1), (1, 6), (4, 4)]),
        (lambda n, y: [n.MatMul(n.sign(n.Add(n.Relu("t"), y)), n.signs(8, 3))], [(6, 1), (1, 6)]),
        (lambda n, y: [n.Concat(y, n.Expand("t", n.Shape(y)), axis=1)], [(6, 1), (3, 3)]),
        (lambda n, y: [n.Tanh(y), n.Tanh(n.MatMul(n.sign("t"), n.signs(8, 8)))], [(6, 2), (1, 5)]),
        (lambda n, y: [n.MatMul(y, n.Transpose(n.Tanh("t")))], [(6, 2)]),
    ],
)
def test_inputs_with_batch_axes_of_their_own(join, rows, batches):
    net = Net(16, batch=batches[0])
    source = with_second_input(net, batches[1], *join(net, net.MatMul(net.sign(net.x), net.signs(16, 8))))
    conversion = bnnrt.convert(source)
    assert "BinaryFC" in ops(conversion)
    for n, m in rows:
        feeds = {"x": net.inputs(n), "t": net.inputs(m)[:, :8].copy()}
        wanted = in_default_session(source, **feeds)
        for got in (
            in_default_session(conversion.model, **feeds),
            bnnrt.load(conversion.model, "cpu").run(feeds).values(),
        ):
            for found, right in zip(got, wanted, strict=True):
                np.testing.assert_allclose(found, right, atol=1e-5, strict=True)
        assert bnnrt.verify(source, inputs=feeds, backend="cpu").passed


def test_inputs_that_share_a_batch_axis_are_added_in_the_layer():
    net = Net(16)
    source = with_second_input(net, "N", net.Add(net.MatMul(net.sign(net.x), net.signs(16, 8)), "t"))
    assert ops(bnnrt.convert(source)) == ["PackBits", "BinaryFC"]

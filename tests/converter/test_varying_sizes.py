"""Models whose height, width or length varies. tests/converter/test_random_graphs.py draws many more."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import bnnrt
from bnnrt.runtimes.ort import CpuModel
from support.networks import Net, assert_matches, ops, run_source


def converted(net, *outputs, sizes):
    """Each of `sizes` is the shape of a row."""
    source = net.model(*outputs)
    conversion = bnnrt.convert(source, strict=True)
    onnx.checker.check_model(conversion.model, full_check=True)
    for net.shape in sizes:
        assert_matches(source, conversion.model, net.inputs(3))
    return conversion


def binary(net, x, inputs, outputs, size=3, **attributes):
    return net.Conv(net.sign(x), net.signs(outputs, inputs, size, size), **{"pads": [size // 2] * 4} | attributes)


def segmenter():
    net = Net(3, "height", "width")
    return net, binary(net, binary(net, net.x, 3, 8), 8, 2, pads=[0] * 4, name="last")


def test_a_classifier_takes_the_mean_of_any_image():
    net = Net(3, "height", "width", batch=1)
    x = net.GlobalAveragePool(binary(net, binary(net, net.x, 3, 16, strides=[2, 2]), 16, 8))
    y = net.Gemm(net.Reshape(x, [1, -1]), net.rng.normal(size=(8, 5)))
    conversion = converted(net, y, sizes=[(3, 1, 1), (3, 30, 7), (3, 200, 301)])
    assert not conversion.report.host_ops
    assert [axis.dim_param for axis in conversion.model.graph.input[0].type.tensor_type.shape.dim] == [
        "batch",
        "",
        "height",
        "width",
    ]
    assert {own.domain: own.version for own in conversion.model.opset_import}["bnnrt"] == 2


@pytest.mark.parametrize("rule", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (4, 1), (5, 3), (2, 3), (1, 2)])
def test_same_padding_follows_the_size(rule, size, stride):
    net = Net("height", "width", 5)
    x = net.Transpose(net.sign(net.x), perm=[0, 3, 1, 2])
    y = net.Conv(x, net.signs(7, 5, size, size), auto_pad=rule, strides=[stride] * 2)
    conversion = converted(net, net.Transpose(y, perm=[0, 2, 3, 1]), sizes=[(n, 13 - n, 5) for n in range(1, 7)])
    assert ops(conversion) == ["PackBits", "BinaryConv"]


def test_a_u_net_keeps_its_bits_packed_on_the_way_up():
    net = Net(3, "height", "width")
    skip = binary(net, net.x, 3, 8)
    low = binary(net, net.MaxPool(skip, kernel_shape=[4, 4], strides=[4, 4]), 8, 16)
    wide = net.Resize(net.sign(low), "", np.float32([1, 1, 2, 2]), mode="nearest")
    middle = net.Conv(wide, net.signs(8, 16, 3, 3), pads=[1] * 4)
    up = net.ConvTranspose(net.sign(middle), net.signs(8, 8, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 1])
    y = net.DepthToSpace(binary(net, net.Add(up, skip), 8, 12), blocksize=2, mode="CRD")
    conversion = converted(net, y, sizes=[(3, 4, 4), (3, 20, 8)])
    assert ops(conversion) == [
        *("PackBits", "BinaryConv", "BinaryConv", "UnpackBits", "BinaryConv"),
        *("BinaryConvTranspose", "BinaryConv", "Pointwise"),
    ]
    with pytest.raises(bnnrt.BnnrtError, match="shortcut does not match the core in height or width"):
        bnnrt.load(conversion.model, "cpu")(np.zeros((1, 3, 9, 8)))


def test_tokens_may_have_a_table_of_positions_and_heads():
    net = Net("tokens", 32)
    count = net.Gather(net.Shape(net.x), [1])
    x = net.Add(net.x, net.Slice(net.rng.integers(-4, 5, (1, 20, 32)), [0], count, [1]))
    heads = net.Reshape(net.MatMul(net.sign(x), net.signs(32, 24)), net.Concat([-1], count, [3, 8], axis=0))
    conversion = converted(net, heads, sizes=[(1, 32), (11, 32), (20, 32)])
    assert ops(conversion)[-2:] == ["PackBits", "BinaryFC"]
    assert bnnrt.load(conversion.model, "cpu").signature.independent_rows


def test_an_end_of_a_slice_is_no_identity_although_small_images_pass_it():
    net = Net(4, "length")
    x = net.Slice(net.Conv(net.sign(net.x), net.signs(6, 4, 1)), [0], [70000], [2])
    converted(net, net.Conv(net.sign(x), net.signs(2, 6, 1)), sizes=[(4, 9), (4, 70009)])


@pytest.mark.parametrize("batch", ["N", 1])
def test_the_length_of_a_slice_is_no_constant(batch):
    net = Net(4, "length", batch=batch)
    tail = net.Slice(net.Conv(net.sign(net.x), net.signs(6, 4, 1)), [-5], [2**62], [2])
    converted(
        net, net.Div(net.ReduceSum(tail, [2]), net.cast(net.Gather(net.Shape(tail), [2]))), sizes=[(4, 2), (4, 9)]
    )


@pytest.mark.parametrize("name", ["?", "side"])
def test_a_height_and_a_width_of_one_name_may_differ(name):
    net = Net(name, name, 1)
    target = net.Gather(net.Shape(net.x), [0, 3, 1, 2])
    converted(net, binary(net, net.Reshape(net.x, target), 1, 4), sizes=[(2, 3, 1), (5, 1, 1)])


@pytest.mark.parametrize("size", [1, 2])
def test_same_padding_with_a_stride_far_past_the_filter(size):
    net = Net(4, "length")
    source = net.model(net.Conv(net.sign(net.x), net.signs(6, 4, size), auto_pad="SAME_UPPER", strides=[5]))
    model = bnnrt.convert(source).model
    for net.shape in ((4, length) for length in range(5, 11)):
        assert_matches(source, model, net.inputs(2))


def test_an_encoder_and_decoder_may_take_only_odd_sizes():
    net = Net(3, "height", "width")
    halving = {"strides": [2, 2], "pads": [1] * 4}
    x = binary(net, binary(net, binary(net, net.x, 3, 3, **halving), 3, 3, **halving), 3, 3, **halving)
    for _ in range(3):
        x = net.ConvTranspose(net.sign(x), net.signs(3, 3, 3, 3), **halving)
    converted(net, net.Add(x, net.x), sizes=[(3, 1, 9), (3, 41, 17)])


@pytest.mark.parametrize(("step", "rest"), [(4, 2), (8, 4), (16, 3)])
def test_sizes_may_have_to_leave_any_remainder(step, rest):
    net = Net(3, "height", "width")
    x = binary(net, net.x, 3, 3, rest + 1, pads=[0] * 4)
    coarse = net.sign(net.MaxPool(x, kernel_shape=[step] * 2, strides=[step] * 2))
    fine = net.ConvTranspose(coarse, net.signs(3, 3, step, step), strides=[step] * 2)
    converted(net, net.Add(fine, x), sizes=[(3, step + rest, 3 * step + rest), (3, 5 * step + rest, step + rest)])


def test_two_inputs_may_have_to_agree_under_different_names():
    net = Net(3, "a", "b")
    source = net.model(binary(net, net.Add(net.x, "other"), 3, 4))
    source.graph.input.append(onnx.helper.make_tensor_value_info("other", onnx.TensorProto.FLOAT, ["N", 3, "c", "d"]))
    conversion, x = bnnrt.convert(source, strict=True), np.ones((2, 3, 5, 6), np.float32)
    assert "BinaryConv" in ops(conversion)
    assert bnnrt.load(conversion.model, "cpu")(x, x).shape == (2, 4, 5, 6)


@pytest.mark.parametrize(
    ("shape", "head", "complaint"),
    [
        ((3, 8, "width"), lambda n, x: n.Gemm(n.Flatten(x), n.signs(256, 2)), r"3 \(width\).* Gemm .*width=SIZE"),
        ((3, None, 8), lambda n, x: n.Add(x, np.ones((4, 8, 8))), "2 of input 'x'.* Add .*x=SIZExSIZE"),
        ((3, 8, "width"), lambda n, x: n.Reshape(x, [0, 4, 64], name="rows"), r"3 \(width\).* Reshape 'rows'"),
        (("colours", "height", 8), lambda n, x: x, r"1 \(colours\).* Conv 'first'"),
    ],
)
def test_an_axis_that_cannot_vary_is_named(shape, head, complaint):
    net = Net(*shape)
    with pytest.raises(bnnrt.BnnrtError, match=f"axis {complaint}"):
        bnnrt.convert(net.model(head(net, binary(net, net.x, 3, 4, name="first"))))


def test_shape_fixes_some_axes_or_all():
    net, y = segmenter()
    for shapes, wanted in (({"height": 9}, (None, 3, 9, None)), ({"height": 9, "width": 5}, (None, 3, 9, 5))):
        assert bnnrt.load(net.model(y), "cpu", shapes=shapes).inputs[0].shape == wanted


@pytest.mark.parametrize(
    ("size", "complaint"), [((2, 9), "'last'.*larger than its padded input"), ((0, 9), "no pixels")]
)
def test_a_size_that_is_too_small_is_an_error(size, complaint):
    net, y = segmenter()
    with pytest.raises(bnnrt.BnnrtError, match=complaint):
        bnnrt.load(net.model(y), "cpu")(np.zeros((1, 3, *size)))


def test_larger_images_go_in_fewer_at_a_time(monkeypatch):
    (net, y), rows = segmenter(), []
    model, run_whole = bnnrt.load(source := net.model(y), "cpu"), CpuModel.run_whole
    monkeypatch.setattr(CpuModel, "run_whole", lambda own, feeds: rows.append(len(feeds["x"])) or run_whole(own, feeds))
    for net.shape in ((3, 8, 8), (3, 600, 600)):
        x = net.inputs(5)
        np.testing.assert_array_equal(model(x), run_source(source, x)[y])
    assert rows[0] == 5 > max(rows[1:])


def test_verify_finds_a_wrong_weight_at_its_own_sizes_and_at_the_users():
    net, y = segmenter()
    model = bnnrt.convert(source := net.model(y)).model
    net.shape = (3, 5, 70)
    assert bnnrt.verify(source, model, inputs=net.inputs(40)).rows == 40
    (stored,) = (own for own in model.graph.initializer if own.name == "last.weights")
    stored.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(stored) ^ 1, stored.name))
    for inputs in (None, net.inputs(2)):
        (check,) = (own for own in bnnrt.verify(source, model, inputs=inputs).checks if own.layer == "last")
        assert check.wrong


def test_the_commands(cli, tmp_path):
    net, y = segmenter()
    onnx.save(net.model(y), "source.onnx")
    np.save("x.npy", np.ones((2, 3, 6, 11), np.float32))
    cli("convert", "source.onnx", "-o", "any.onnx")
    cli("run", "any.onnx", "--input", "x.npy", "-o", "y.npz", "--backend", "cpu")
    assert np.load("y.npz")[y].shape == (2, 2, 4, 9)
    assert "float32[N, 3, ?, ?]" in cli("inspect", "any.onnx")
    cli.refuses(r"axis 2 \(height\).*a time", "bench", "any.onnx", "--backend", "cpu")
    cli("deploy", "any.onnx", "--triton", "models", "--cpu", "--backend", "python")
    assert "dims:3dims:-1dims:-1" in "".join((tmp_path / "models/any/config.pbtxt").read_text().split())

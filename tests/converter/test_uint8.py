"""A uint8 image, however it is cast, normalised and laid out, is read as it is."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import bnnrt
from bnnrt import compiler
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.models import EXAMPLE
from support.networks import PixelNet, assert_matches, convert_and_compare, ops, run_source, uint8_classifier

MEAN, STD = np.array([123.7, 116.3, 103.5]), np.array([58.4, 57.1, 57.4])
NCHW = {"perm": [0, 3, 1, 2]}


def planes(row):
    return row[:, None, None]


def uint8(net, value):
    net.constants.append(numpy_helper.from_array(np.array(value, np.uint8), f"c{len(net.constants)}"))
    return net.constants[-1].name


# Each takes a net whose input is NHWC with three channels, and gives an NCHW image.
SPELLINGS = {
    "transpose-last": lambda n: n.Transpose(n.Div(n.Sub(n.cast(n.x), MEAN), STD), **NCHW),
    "transpose-first": lambda n: n.Div(n.Sub(n.cast(n.Transpose(n.x, **NCHW)), planes(MEAN)), planes(STD)),
    "transpose-between": lambda n: n.Sub(n.Transpose(n.Div(n.cast(n.x), STD), **NCHW), planes(MEAN / STD)),
    "torchvision": lambda n: n.Div(
        n.Sub(n.Div(n.cast(n.Transpose(n.x, **NCHW)), 255), planes(MEAN / 255)), planes(STD / 255)
    ),
    "keras": lambda n: n.Transpose(n.Add(n.Mul(1 / 127.5, n.cast(n.x)), -1), **NCHW),
    "only-cast": lambda n: n.Transpose(n.cast(n.x), **NCHW),
    "negative": lambda n: n.Transpose(n.Mul(n.Sub(MEAN, n.cast(n.x)), np.array([1, -1, 1]) / 64), **NCHW),
    "batch-norm": lambda n: n.BatchNormalization(n.Transpose(n.cast(n.x), **NCHW), STD / 50, MEAN / 99, MEAN, STD**2),
    "dequantised": lambda n: n.Transpose(n.DequantizeLinear(n.x, 0.02, uint8(n, 114)), **NCHW),
    "through-double": lambda n: n.Transpose(n.Div(n.cast(n.Cast(n.x, to=TensorProto.DOUBLE)), 255), **NCHW),
    "added-to-itself": lambda n: n.Transpose(n.Add(x := n.Div(n.cast(n.x), 255), n.Sub(x, 1)), **NCHW),
    "idle-clip": lambda n: n.Transpose(n.Clip(n.Div(n.cast(n.x), 255), 0, 1), **NCHW),
    "a-dropped-channel": lambda n: n.Transpose(n.Mul(n.Sub(n.cast(n.x), MEAN), np.array([0.02, 0, 0.01])), **NCHW),
}


def weights(net, kind, *shape):
    alphas = net.rng.uniform(0.1, 1, (shape[0], *[1] * (len(shape) - 1)))
    return net.signs(*shape) * alphas if kind == "signs" else net.rng.normal(size=shape)


def binary(net, x, channels=8):
    return net.Conv(net.sign(x), net.signs(4, channels, 1, 1))


def stem(net, image, channels=3, kind="float", size=3, **geometry):
    """Its values, and those of a binary layer after it. With no bias, rounding would decide where sums of signs tie."""
    filters, bias = weights(net, kind, 8, channels, size, size), net.rng.normal(size=8)
    x = net.Conv(image, filters, bias, name="stem", **geometry or {"pads": [1] * 4})
    return x, binary(net, x)


def first_layer(conversion):
    return nodes.to_layer(read(conversion.model).graph[0])


def version(model):
    return read(model).opset_imports[nodes.DOMAIN]


def assert_folded(conversion):
    assert (ops(conversion)[0], conversion.report.host_ops, conversion.report.notes) == ("DirectConv", {}, [])
    assert first_layer(conversion).reads_uint8
    assert version(conversion.model) == 2


@pytest.mark.parametrize("kind", ["float", "signs"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_any_spelling_folds(spelling, kind):
    net = PixelNet(9, 7, 3)
    assert_folded(convert_and_compare(net, *stem(net, SPELLINGS[spelling](net), kind=kind)))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("channels", "geometry"),
    [
        (1, {"size": 5, "strides": [1, 1]}),
        (3, {"size": 7, "strides": [2, 2], "pads": [3] * 4}),
        (4, {"size": 4, "strides": [3, 2], "auto_pad": "SAME_UPPER"}),
        (11, {"size": 3, "dilations": [2, 1], "pads": [0, 2, 1, 0]}),
    ],
)
def test_any_geometry_folds(channels, geometry, last):
    net = PixelNet(10, 13, channels) if last else PixelNet(channels, 10, 13)
    mean, std = (planes(net.rng.uniform(50, 150, channels)) for _ in range(2))
    image = net.Div(net.Sub(net.cast(net.Transpose(net.x, **NCHW) if last else net.x), mean), std)
    assert_folded(convert_and_compare(net, *stem(net, image, channels, **geometry)))


def test_a_grey_image_without_a_channel_axis_and_with_a_pad_of_its_own():
    net = PixelNet(9, 7)
    image = net.Pad(net.Unsqueeze(net.Sub(net.Div(net.cast(net.x), 255), 0.13), [1]), [0, 0, 1, 2, 0, 0, 2, 1])
    assert_folded(convert_and_compare(net, *stem(net, image, 1, strides=[2, 2])))


@pytest.mark.parametrize("kind", ["float", "signs"])
@pytest.mark.parametrize("spelling", ["transpose-last", "torchvision", "keras", None])
def test_a_fully_connected_first_layer(spelling, kind):
    net = PixelNet(5, 4, 3)
    image = SPELLINGS[spelling](net) if spelling else net.Div(net.Sub(net.cast(net.x), MEAN), STD)
    x = net.Gemm(net.Flatten(image), weights(net, kind, 9, 60), np.arange(9), transB=1, alpha=0.5)
    assert_folded(convert_and_compare(net, x, net.MatMul(net.sign(x), net.signs(9, 4))))


@pytest.mark.parametrize(("spelling", "packed"), [("keras", True), ("negative", True), ("torchvision", False)])
def test_signs_stay_packed_under_one_scale(spelling, packed):
    net = PixelNet(9, 7, 3)
    conversion = convert_and_compare(net, *stem(net, SPELLINGS[spelling](net), kind="signs"))
    assert (first_layer(conversion).weights.dtype == np.int32) == packed


@pytest.mark.parametrize("cast_late", [False, True])
def test_a_float16_model(cast_late):
    net = PixelNet(9, 7, 3, dtype=np.float32 if cast_late else np.float16)
    image, net.dtype = SPELLINGS["torchvision"](net), np.dtype(np.float16)
    x = net.Conv(net.cast(image) if cast_late else image, weights(net, "float", 8, 3, 3, 3), pads=[1] * 4)
    source = net.model(x, binary(net, x))
    assert_folded(conversion := bnnrt.convert(source))
    got, wanted = bnnrt.load(conversion.model, "cpu")(pixels := net.inputs(7))[x], run_source(source, pixels)[x]
    np.testing.assert_allclose(got, wanted, atol=4e-3 * np.abs(wanted).max(), strict=True)


def test_a_black_image_still_gives_a_sign_its_zero():
    net = PixelNet(6, 6, 3)
    x = net.Conv(net.Transpose(net.Div(net.cast(net.x), 255), **NCHW), weights(net, "float", 8, 3, 3, 3))
    source = net.model(net.Conv(net.Sign(x), np.ones((4, 8, 1, 1))))
    assert not bnnrt.load(source, "cpu")(np.zeros((1, 6, 6, 3), np.uint8)).any()


THRESHOLDS = {
    "cast": lambda n: n.sign(n.Sub(n.cast(n.x), 127.5)),
    "normalised": lambda n: n.Sign(n.Div(n.Sub(n.cast(n.x), np.array([100, 128, 7])), STD)),
    "compared-as-bytes": lambda n: n.Where(n.Greater(n.x, uint8(n, [100, 128, 254])), 1, -1),
    "flags": lambda n: n.cast(n.LessOrEqual(n.x, uint8(n, 33))),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("spelling", THRESHOLDS)
def test_pixels_that_go_straight_into_a_sign(spelling, dtype):
    net = PixelNet(9, 7, 3, dtype=dtype)
    y = net.Conv(net.Transpose(THRESHOLDS[spelling](net), **NCHW), net.signs(4, 3, 3, 3), pads=[1] * 4)
    conversion = convert_and_compare(net, y, rows=40)
    assert (ops(conversion), conversion.report.notes) == (["PackBits", "BinaryConv"], [])
    assert first_layer(conversion).reads_uint8


def test_a_sign_that_is_no_staircase_of_the_pixels_is_left_to_the_host():
    net = PixelNet(12)
    odd = net.cast(net.Equal(net.Mod(net.x, uint8(net, 2)), uint8(net, 1)))
    conversion = convert_and_compare(net, net.MatMul(odd, net.signs(12, 4)))
    assert (ops(conversion), version(conversion.model)) == (["Mod", "Equal", "Cast", "PackBits", "BinaryFC"], 1)


@pytest.mark.parametrize("reader", ["layer", "shortcut", "host"])
def test_a_second_reader_does_not_stop_the_fold(reader):
    net = PixelNet(9, 7, 3)
    image = SPELLINGS["transpose-last"](net)
    x, y = stem(net, image)
    if reader == "layer":
        other = binary(net, net.Conv(image, weights(net, "float", 8, 3, 1, 1)))
    else:
        other = net.Add(net.Conv(net.sign(x), net.signs(3, 8, 1, 1)), image) if reader == "shortcut" else net.Sin(image)
    conversion = convert_and_compare(net, y, other)
    assert "Cast" in conversion.report.layers[0].fused
    assert (conversion.report.host_ops == {}) == (reader != "host")


@pytest.mark.parametrize(
    ("reason", "hosted", "normalise"),
    [
        ("channel 1 has a scale of zero", False, lambda n, x: n.Add(n.Mul(x, planes(np.array([0.02, 0, 0.01]))), -1)),
        ("channel 0 is shifted too far", False, lambda n, x: n.Add(n.Mul(x, 1e-3), 5)),
        ("more than scale and shift", False, lambda n, x: n.Clip(n.Sub(n.Div(x, 64), 2), -1.5, 1.5)),
        ("more than scale and shift", True, lambda n, x: n.Sqrt(x)),
        ("Sub 'mean' lies between", True, lambda n, x: n.Sub(x, n.rng.normal(128, 9, (3, 9, 7)), name="mean")),
        ("Pad 'grey' lies between", True, lambda n, x: n.Pad(x, [0, 0, 1, 1] * 2, 114, name="grey")),
    ],
)
def test_what_cannot_fold_is_still_right_and_says_why(reason, hosted, normalise):
    net = PixelNet(3, 9, 7)
    conversion = convert_and_compare(net, *stem(net, normalise(net, net.cast(net.x))))
    (note,) = conversion.report.notes
    assert note.startswith("The uint8 input 'x' is not folded into Conv 'stem': ")
    assert reason in note
    assert bool(conversion.report.host_ops) == hosted


def test_a_layer_of_the_hosts_keeps_its_normalisation():
    net = PixelNet(9, 7, 3)
    conversion = convert_and_compare(net, *stem(net, SPELLINGS["keras"](net)), keep_float=["stem"])
    assert conversion.report.notes[0].endswith("that layer is the host's.")
    assert version(conversion.model) == 1


@pytest.mark.parametrize("when", ["convert", "compile"])
def test_winograd_leaves_a_folded_layer_alone(when):
    net = PixelNet(9, 7, 3)
    x = net.Relu(net.Conv(SPELLINGS["keras"](net), weights(net, "float", 8, 3, 3, 3), pads=[1] * 4))
    source = net.model(net.Conv(x, weights(net, "float", 8, 8, 3, 3), pads=[1] * 4))
    converted = bnnrt.convert(source, winograd="f2x2" if when == "convert" else "auto").model
    compiled = bnnrt.compile(converted, arch="sm_89", winograd="f2x2")
    assert_matches(source, converted, net.inputs(3))
    assert (bnnrt.inspect(compiled)["layers"], version(compiled)) == ({"DirectConv": 1, "WinogradConv": 1}, 2)


def test_verify_sees_wrong_zero_points():
    source = uint8_classifier()
    converted = bnnrt.convert(source).model
    zeros = next(own for own in converted.graph.initializer if own.name.endswith("zero_points"))
    zeros.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(zeros) + np.float32(0.01), zeros.name))
    assert "zero points are not the source's" in bnnrt.verify(source, converted, backend="cpu").failures[0]


@pytest.mark.parametrize(("source", "wanted"), [(lambda: EXAMPLE, 1), (uint8_classifier, 2)])
def test_only_a_model_that_needs_it_has_format_version_2(source, wanted):
    converted = bnnrt.convert(source(), verify=False).model
    compiled = bnnrt.compile(converted, arch="sm_89")
    (node,) = read(compiled).graph
    assert version(converted) == version(compiled) == node.attributes["program"].as_tensor().numpy()[1] == wanted
    assert compiler.program_of(node).version == wanted


def test_the_commands_take_it(cli):
    onnx.save(source := uint8_classifier(), "source.onnx")
    assert "Cast Sub Div" in cli("convert", "source.onnx", "-o", "converted.onnx")
    assert "uint8[N, 12, 16, 3]" in cli("inspect", "converted.onnx")
    cli("bench", "source.onnx", "--backend", "cpu", "--seconds", 0.01)
    np.save("whole.npy", pixels := np.random.default_rng(0).integers(0, 256, (5, 12, 16, 3)))
    cli("verify", "source.onnx", "converted.onnx", "--input", "whole.npy", "--backend", "cpu")
    cli("run", "converted.onnx", "--input", "whole.npy", "-o", "y.npy", "--backend", "cpu")
    np.testing.assert_allclose(np.load("y.npy"), *run_source(source, pixels.astype(np.uint8)).values())
    np.save("scaled.npy", pixels / 255)
    cli.refuses("uint8 cannot", "run", "converted.onnx", "--input", "scaled.npy", "-o", "z.npy", "--backend", "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["exact", "fp16"])
@pytest.mark.parametrize("backend", ["native", "cuda"])
def test_it_is_verified_on_the_gpu(backend, precision):
    assert bnnrt.verify(uint8_classifier(), backend=backend, precision=precision).failures == []


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1])
def test_pixels_that_are_on_the_gpu_already(offset):
    """At an odd address, they are copied."""
    cupy = pytest.importorskip("cupy")
    model, pixels = bnnrt.load(uint8_classifier(), "native"), PixelNet(12, 16, 3).inputs(5)
    given = cupy.asarray(np.pad(pixels.ravel(), (offset, 0)))[offset:].reshape(pixels.shape)
    np.testing.assert_array_equal(model(given).get(), model(pixels))
    with pytest.raises(bnnrt.BnnrtError, match="on the GPU must be uint8"):
        model(given.view(np.int8))

"""Gates, picked channels, curves and borders: all of them ours, and none with a layer that it does not need."""

import numpy as np
import onnx
import pytest

import bnnrt
from bnnrt.converters.prepare.read import read
from bnnrt.core import nodes
from bnnrt.core.layers import Step
from support.networks import Net, assert_matches, convert_and_compare, ops


def conv(n, x, inputs=16, outputs=16, size=3, pad=True):
    return n.Conv(
        x, n.signs(outputs, inputs, size, size) * 0.11, n.rng.normal(size=outputs), pads=[size // 2 * pad] * 4
    )


def binary(n, x, inputs=16, outputs=16):
    return conv(n, n.sign(x), inputs, outputs)


def excitation(n, x):
    squeezed = n.Relu(n.MatMul(n.Flatten(n.GlobalAveragePool(x)), n.rng.normal(size=(16, 4))))
    return n.Unsqueeze(n.Sigmoid(n.MatMul(squeezed, n.rng.normal(size=(4, 16)))), [2, 3])


def box(n, x):
    return n.Conv(n.ReduceMean(n.Abs(x), axes=[1]), np.full((1, 1, 3, 3), 1 / 9), pads=[1] * 4)


def flat_mean(n, x):
    return n.Reshape(n.ReduceMean(n.Flatten(n.Abs(x)), axes=[1], keepdims=0), [-1, 1, 1, 1])


def channels(n, x, first, last):
    return n.Slice(x, [first], [last], [1])


def shuffled(n, x):
    return n.Reshape(n.Transpose(n.Reshape(x, [0, 2, 8, 9, 10]), perm=[0, 2, 1, 3, 4]), [0, 16, 9, 10])


def split(n, x):
    n.nodes.append(onnx.helper.make_node("Split", [x, n.constant([4, 12])], ["left", "right"], axis=1))
    return n.Concat(binary(n, "right", 12, 12), "left", axis=1)


def shuffled_halves(n, x):
    """As ShuffleNet V2's own code has it, with the channels folded into the batch."""
    pairs = n.Reshape(n.Transpose(n.Reshape(x, [-1, 2, 90]), perm=[1, 0, 2]), [2, -1, 8, 9, 10])
    even, odd = (n.Gather(pairs, n.Squeeze([half])) for half in (0, 1))
    return n.Add(even, binary(n, odd, 8, 8))


def assigned(n, x):
    """`x[:, 10:] += y`, as the dynamo exporter writes it."""
    new = n.Add(channels(n, x, 10, 16), binary(n, x, 16, 6))
    data, updates = (n.Transpose(own, perm=[1, 0, 2, 3]) for own in (x, new))
    return n.Transpose(n.ScatterND(data, [[i] for i in range(10, 16)], updates), perm=[1, 0, 2, 3])


def assigned_by_shape(n, x):
    """The same, with indices for each row as TorchScript's exporter makes them."""
    rows = n.Range(n.Squeeze([0]), n.Gather(n.Shape(x), n.Squeeze([0])), n.Squeeze([1]))
    parts = n.Reshape(rows, [-1, 1, 1]), n.Reshape(list(range(10, 16)), [1, -1, 1])
    indices = n.Concat(*(n.Expand(own, n.Shape(n.Add(*parts))) for own in parts), axis=-1)
    return n.ScatterND(x, indices, n.Add(channels(n, x, 10, 16), binary(n, x, 16, 6)))


def bordered(mode, first=False):
    def block(n, x):
        pads = [0, 0, 1, 2, 0, 0, 1, 0]
        return conv(n, n.sign(n.Pad(x, pads, mode=mode)) if first else n.Pad(n.sign(x), pads, mode=mode), pad=False)

    return block


def two_bits(n, x):
    return n.Div(n.Round(n.Mul(n.Clip(x, 0, 1), 3)), 3)


# Each with the layers that it takes. A first one before them makes x and its bits.
BLOCKS = {
    "real-to-binary": (lambda n, x: n.Add(n.Mul(binary(n, x), excitation(n, n.norm(x, 16))), x), 4),
    "squeeze-and-excite": (lambda n, x: n.Mul(n.Expand(excitation(n, x), n.Shape(x)), x), 4),
    "map": (lambda n, x: n.Mul(binary(n, x), box(n, x)), 3),
    "sample's mean first": (lambda n, x: conv(n, n.Mul(n.sign(x), n.ReduceMean(n.Abs(x), axes=[1, 2, 3]))), 3),
    "pixel's mean first": (lambda n, x: conv(n, n.Mul(n.sign(x), n.ReduceSum(n.Abs(x), [1])), size=1), 2),
    "flat mean": (lambda n, x: n.Mul(binary(n, x), flat_mean(n, x)), 3),
    "whole": (lambda n, x: n.Mul(n.Tanh(binary(n, x)), binary(n, x)), 2),
    "partial add": (lambda n, x: n.Add(channels(n, x, 5, 13), binary(n, x, 16, 8)), 1),
    "shuffle of bits": (lambda n, x: conv(n, shuffled(n, n.sign(x))), 1),
    "slice of two bits": (lambda n, x: conv(n, channels(n, two_bits(n, x), 3, 12), 9), 2),
    "shuffle": (
        lambda n, x: n.GlobalAveragePool(shuffled(n, n.Concat(channels(n, x, 0, 8), binary(n, x, 16, 8), axis=1))),
        2,
    ),
    "shuffled halves": (shuffled_halves, 3),
    "padded add": (lambda n, x: n.Add(n.Pad(binary(n, x, 16, 6), [0, 10, 0, 0, 0, 0, 0, 0]), x), 2),
    "chained means": (lambda n, x: n.ReduceMean(n.ReduceMean(x, axes=[3]), axes=[2]), 1),
    "mean before a pad": (
        lambda n, x: conv(n, n.Pad(n.Mul(n.sign(x), flat_mean(n, x)), [0, 0, 1, 0, 0, 0, 2, 1]), pad=False),
        3,
    ),
    "split": (split, 3),
    "assignment": (assigned, 2),
    "assignment by shape": (assigned_by_shape, 2),
    "reflect": (bordered("reflect"), 2),
    "edge": (bordered("edge", first=True), 2),
}


def built(name):
    net = Net(16, 9, 10)
    return net, BLOCKS[name][0](net, binary(net, net.x))


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_is_all_ours(name):
    conversion = convert_and_compare(*built(name), strict=True)
    assert conversion.report.host_ops == {}
    assert len(ops(conversion)) == 2 + BLOCKS[name][1], ops(conversion)


@pytest.mark.gpu
@pytest.mark.parametrize("name", BLOCKS)
def test_on_native(name):
    net, y = built(name)
    source = net.model(y)
    converted = bnnrt.convert(source, verify=False).model
    assert_matches(source, converted, net.inputs(5), "native")
    assert bnnrt.verify(source, converted, precision="fp16").failures == []


def test_a_scatter_that_adds_is_no_assignment():
    net = Net(16, 9, 10)
    x = net.Transpose(binary(net, net.x), perm=[1, 0, 2, 3])
    y = net.Transpose(net.ScatterND(x, [[i] for i in range(16)], x, reduction="add"), perm=[1, 0, 2, 3])
    assert "ScatterND" in convert_and_compare(net, y).report.host_ops


def test_a_slice_that_reverses_the_rows_picks_no_channels():
    net = Net(16, 9, 10)
    y = net.Slice(binary(net, net.x), [-1, 2], [-(2**62), 7], [0, 1], [-1, 1])
    assert convert_and_compare(net, y).report.host_ops == {"Slice": 1}


def test_a_sign_after_gelu_sees_the_zeros_of_its_tail():
    net = Net(64, opset=20)
    x = net.Gelu(net.Mul(net.MatMul(net.sign(net.x), net.signs(64, 32)), 2))
    assert convert_and_compare(net, net.MatMul(net.sign(x), net.signs(32, 4))).report.host_ops == {}


def test_a_layer_norm_stays_whole():
    net = Net(7, 16)
    x = net.MatMul(net.sign(net.x), net.signs(16, 12))
    centred = net.Sub(x, net.ReduceMean(x, axes=[-1]))
    y = net.Div(centred, net.Sqrt(net.Add(net.ReduceMean(net.Pow(centred, 2), axes=[-1]), 1e-5)))
    assert convert_and_compare(net, y).report.host_ops["ReduceMean"] == 2


def tanh_gelu(n, x):
    return n.Mul(n.Mul(x, 0.5), n.Add(n.Tanh(n.Mul(n.Add(x, n.Mul(n.Pow(x, 3), 0.044715)), 0.7978845608)), 1))


def slopes(n):
    return np.append([0, 1], n.rng.normal(size=14)).reshape(16, 1, 1)


CURVES = [
    (lambda n, x: n.Where(n.Greater(x, 0), n.Mul(x, slopes(n)), n.Mul(x, slopes(n)[::-1])), Step.PRELU),
    (lambda n, x: n.Sub(n.Mul(n.Relu(x), slopes(n)), n.Mul(n.Relu(n.Neg(x)), slopes(n))), Step.PRELU),
    (lambda n, x: n.Sigmoid(x), Step.SIGMOID),
    (lambda n, x: n.Tanh(x), Step.TANH),
    (lambda n, x: n.HardSigmoid(x), Step.CEILING),
    (lambda n, x: n.HardSwish(x), Step.HARD_SWISH),
    (lambda n, x: n.Div(n.Mul(x, n.Clip(n.Add(x, 3), 0, 6)), 6), Step.HARD_SWISH),
    (lambda n, x: n.Mul(x, n.Sigmoid(x)), Step.SWISH),
    (lambda n, x: n.Mul(x, n.Sigmoid(n.Mul(x, 1.702))), Step.SWISH),
    (lambda n, x: n.Gelu(x), Step.GELU),
    (lambda n, x: n.Mul(n.Mul(x, n.Add(n.Erf(n.Div(x, 2**0.5)), 1)), 0.5), Step.GELU),
    (lambda n, x: n.Gelu(x, approximate="tanh"), Step.GELU_TANH),
    (tanh_gelu, Step.GELU_TANH),
]


@pytest.mark.parametrize(("spelling", "step"), CURVES)
def test_a_curve_is_a_step_of_the_layer_before_it(spelling, step):
    net = Net(16, 9, 10, opset=20)
    x = binary(net, net.x)
    conversion = convert_and_compare(net, net.Add(spelling(net, binary(net, x)), x))
    assert ops(conversion) == ["PackBits", "BinaryConv", "BinaryConv"]
    assert step in nodes.to_layer(read(conversion.model).graph[-1]).steps


@pytest.mark.parametrize(
    "spelling",
    [
        lambda n, x: n.Mul(x, n.Tanh(n.Softplus(x))),
        lambda n, x: n.Mul(x, n.Sigmoid(n.Add(x, 0.001))),
        lambda n, x: n.Mul(n.Min(x, 100), n.Sigmoid(x)),
    ],
)
def test_a_curve_that_only_resembles_one_is_the_hosts(spelling):
    net = Net(16, 9, 10)
    assert "Mul" in convert_and_compare(net, spelling(net, binary(net, net.x))).report.host_ops

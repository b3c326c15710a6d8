"""A node that the trace leaves to the host has a reason, and the report tells it."""

import numpy as np
import pytest

import bnnrt
from support.networks import Net


@pytest.mark.parametrize(
    ("between", "why"),
    [
        (lambda n, x: n.Pad(x, [0, 0, 6, 0] * 2, mode="reflect"), "it repeats channels, or more than the image"),
        (lambda n, x: n.Pad(x, [0, 0, -1, 0] * 2), "it crops"),
        (lambda n, x: n.Sub(x, n.GlobalAveragePool(x)), "it broadcasts a tensor"),
        (lambda n, x: n.Mul(x, n.ReduceMax(x, axes=[2])), "its factor varies along only some pixels"),
        (lambda n, x: n.Add(x, n.rng.normal(size=(4, 6, 6))), "its constants vary over the pixels"),
        (lambda n, x: n.Concat(x, x, axis=2), "it joins along another axis than the channels"),
        (lambda n, x: n.Slice(x, [1], [6], [2], [2]), "it does more than skip pixels or pick channels"),
        (lambda n, x: n.Softmax(x), "it is not over the rows of a matrix"),
        (lambda n, x: n.ReduceMean(x, axes=[2]), "it reduces other axes than the pixels"),
        (lambda n, x: n.Transpose(x, perm=[0, 1, 3, 2]), "it leaves the image neither channels-first nor last"),
        (
            lambda n, x: n.MaxPool(x, kernel_shape=[2, 2], dilations=[2, 2], pads=[1] * 4),
            "a window might see nothing but padding",
        ),
    ],
)
def test_a_float_layer_names_the_node_before_it(between, why):
    net = Net(4, 6, 6)
    x = between(net, net.x)
    node, source = net.nodes[-1], net.model(net.Conv(net.Relu(x), net.signs(3, 4, 1, 1)))
    (layer,) = bnnrt.convert(source, verify=False).report.layers
    assert layer.reason.endswith(f"it comes from {node.op_type} {node.name!r}, which is the host's since {why}")


@pytest.mark.parametrize(
    ("layer", "why"),
    [
        (lambda n, x: n.Gemm(x, n.signs(4, 3), transA=1), "it changes the first axis"),
        (lambda n, x: n.Gemm(x, n.signs(8, 3), np.eye(4, 3)), "its bias varies by row"),
        (lambda n, x: n.MatMul(x, n.signs(1, 8, 3)), "it changes the first axis"),
        (lambda n, x: n.MatMul(x, n.signs(4, 8, 3)), "its weights are no matrix for its input's last axis"),
        (lambda n, x: n.MatMul(x, n.Transpose(x)), "its weights or other parameters are computed from the input"),
    ],
)
def test_a_layer_that_is_not_traced_has_its_own_reason(layer, why):
    net = Net(8, batch=4)
    assert bnnrt.convert(net.model(layer(net, net.sign(net.x))), verify=False).report.layers[0].reason == why

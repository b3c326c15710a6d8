"""Seeded random networks, against ONNX Runtime on the source."""

import pytest

import bnnrt
from support.networks import assert_matches, convert_and_compare, feed_forward, ops, residual

NETWORKS = [(feed_forward, seed) for seed in range(60)] + [(residual, seed) for seed in range(30)]


@pytest.mark.parametrize(("generate", "seed"), NETWORKS)
def test_a_network_converts_whole_and_computes_the_same(generate, seed):
    net, outputs, binary_layers = generate(seed)
    conversion = convert_and_compare(net, *outputs, rows=(1, 5, 13)[seed % 3], strict=True)
    assert sum(op.startswith("Binary") for op in ops(conversion)) == binary_layers
    assert not {"Conv", "Gemm", "MatMul"} & set(ops(conversion))


@pytest.mark.gpu
@pytest.mark.parametrize(("generate", "seed"), NETWORKS[::3])
def test_a_network_computes_the_same_on_the_gpu(generate, seed):
    net, outputs, _ = generate(seed)
    source = net.model(*outputs)
    # Tensor cores truncate their sums, and an output clipped to ±1 keeps the error of the larger values before it.
    assert_matches(source, bnnrt.convert(source, verify=False).model, net.inputs(13), backend=None, tolerance=3e-5)

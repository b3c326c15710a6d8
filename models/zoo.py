"""The benchmark networks: the six of TC-BNN (arXiv 2006.16578), Bi-Real Net (1808.00278), ReActNet (2003.03488),
Real-to-Binary (2003.11535), BiBERT (2203.06390), Leela Zero's float tower, and our own super-resolution network."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.core.errors import BnnrtError
from bnnrt.models import fashion_react
from bnnrt.models.builder import Flow, NetworkBuilder

_CIFAR, _IMAGENET = (3, 32, 32), (3, 224, 224)
_IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class _Bits(NamedTuple):
    weights: str = "±1"
    activation: Callable[[NetworkBuilder, Flow], Flow] = NetworkBuilder.sign


_W1A1, _W1A2, _W2A2 = _Bits(), _Bits("±1", NetworkBuilder.two_bits), _Bits("2-bit", NetworkBuilder.two_bits)
_Stage = Sequence[tuple[int, int, int]]  # convolutions (size, channels, stride), the last of which is pooled


def _classifier(net: NetworkBuilder, x: Flow, widths: Sequence[int], bits: _Bits = _W1A1) -> ir.Model:
    for width in widths[:-1]:
        x = bits.activation(net, net.batch_norm(net.dense(x, width, bits.weights)))
    scores = net.op("Mul", net.dense(x, widths[-1], bits.weights), net.uniform(0.02, 0.04, widths[-1]))
    return net.finish(logits=net.shift(scores))


def _plain(net: NetworkBuilder, stages: Sequence[_Stage], widths: Sequence[int], bits: _Bits = _W1A1) -> ir.Model:
    x = net.input
    for stage in stages:
        for index, (size, channels, stride) in enumerate(stage, 1):
            x = net.conv(x, channels, size, stride, bits.weights)
            x = bits.activation(net, net.batch_norm(net.pool(x) if index == len(stage) else x))
    return _classifier(net, x, widths, bits)


def _vgg(
    net: NetworkBuilder, stages: Sequence[tuple[int, int]], widths: Sequence[int], bits: _Bits = _W1A1
) -> ir.Model:
    return _plain(net, [[(3, channels, 1)] * count for count, channels in stages], widths, bits)


def _vgg_cifar(net: NetworkBuilder, bits: _Bits = _W1A1) -> ir.Model:
    return _vgg(net, [(2, 128), (2, 256), (2, 512)], [1024, 1024, 10], bits)


def _alexnet(net: NetworkBuilder) -> ir.Model:
    return _plain(net, [[(11, 64, 4)], [(5, 192, 1)], [(3, 384, 1), (3, 256, 1), (3, 256, 1)]], [4096, 4096, 1000])


def _resnet(net: NetworkBuilder, size: int, stride: int, stages: Sequence[int], widths: Sequence[int]) -> ir.Model:
    total = net.conv(net.input, stages[0], size, stride)
    x = net.sign(net.batch_norm(total))
    for channels in (channels for channels in stages for _ in range(2)):
        more = channels - total.channels
        if more:
            total = net.op("Pad", net.pool(total), np.array([0, 0, 0, 0, 0, more, 0, 0]))
        x = net.sign(net.batch_norm(net.conv(x, channels, 3, 2 if more else 1)))
        total = net.op("Add", net.conv(x, channels, 3), total)
        x = net.sign(net.batch_norm(total))
    return _classifier(net, x, widths)


def _float_head(net: NetworkBuilder, x: Flow) -> ir.Model:
    return net.finish(logits=net.shift(net.dense(net.op("GlobalAveragePool", x), 1000, "float")))


def _gate(net: NetworkBuilder, x: Flow, channels: int) -> Flow:
    squeezed = net.op("Relu", net.shift(net.dense(net.op("GlobalAveragePool", x), x.channels // 8, "float")))
    return net.op("Unsqueeze", net.op("Sigmoid", net.shift(net.dense(squeezed, channels, "float"))), np.array([2, 3]))


def _birealnet18(net: NetworkBuilder, gated: bool = False) -> ir.Model:
    # The largest of nine values lies about 1.4 deviations above their mean.
    x = net.pool(net.batch_norm(net.conv(net.input, 64, 7, 2, "float"), centre=-1.4), size=3, pad=1)
    for channels in (channels for channels in (64, 128, 256, 512) for _ in range(4)):
        halves = channels != x.channels
        shortcut = net.batch_norm(net.conv(net.pool(x, "Average"), channels, 1, weights="float")) if halves else x
        branch = net.batch_norm(net.conv(net.sign(x), channels, 3, 2 if halves else 1, "±α"))
        x = net.op("Add", net.op("Mul", branch, _gate(net, x, channels)) if gated else branch, shortcut)
    return _float_head(net, x)


def _reactnet_a(net: NetworkBuilder) -> ir.Model:
    def branch(bits: Flow, shortcut: Flow, size: int, stride: int = 1) -> Flow:
        return net.op("Add", net.batch_norm(net.conv(bits, bits.channels, size, stride, "±α")), shortcut)

    def rprelu(x: Flow) -> Flow:
        return net.shift(net.op("PRelu", net.shift(x), net.uniform(0.1, 0.4, x.channels, 1, 1)))

    x = net.batch_norm(net.conv(net.input, 32, 3, 2, "float"))
    for channels in (64, 128, 128, 256, 256, *[512] * 6, 1024, 1024):
        halves = channels not in (x.channels, 64)
        x = rprelu(branch(net.sign(net.shift(x)), net.pool(x, "Average") if halves else x, 3, 2 if halves else 1))
        bits = net.sign(net.shift(x))
        parts = [branch(bits, x, 1) for _ in range(channels // x.channels)]
        x = rprelu(net.op("Concat", *parts, axis=1) if len(parts) > 1 else parts[0])
    return _float_head(net, x)


def _bibert_base(net: NetworkBuilder) -> ir.Model:
    """From the embeddings to the last hidden states."""

    def heads(bits: Flow, *perm: int) -> Flow:
        split = net.op("Reshape", net.project(bits, 768), np.array([0, 0, 12, 64]))
        return net.sign(net.op("Transpose", split, perm=list(perm)))

    x = net.layer_norm(net.input)
    for _ in range(12):
        bits = net.sign(x)
        queries, keys, values = heads(bits, 0, 2, 1, 3), heads(bits, 0, 2, 3, 1), heads(bits, 0, 2, 1, 3)
        scores = net.op("Div", net.op("MatMul", queries, keys), np.array(8, np.float32))
        attention = net.op("Cast", net.op("Greater", scores, np.array(0, np.float32)), to=int(ir.DataType.FLOAT))
        mixed = net.op("Transpose", net.op("MatMul", attention, values), perm=[0, 2, 1, 3])
        mixed = net.sign(net.op("Reshape", mixed, np.array([0, 0, 768])))
        x = net.layer_norm(net.op("Add", net.project(mixed, 768), x))
        hidden = net.gelu(net.project(net.sign(x), 3072))
        x = net.layer_norm(net.op("Add", net.project(net.sign(hidden), 768), x))
    return net.finish(logits=x)


def _sr_x2(net: NetworkBuilder) -> ir.Model:
    """Eight residual binary layers give the detail that the image lacks once its pixels are repeated."""
    x = net.batch_norm(net.conv(net.input, 64, 3, weights="float"))
    for _ in range(8):
        x = net.op("Add", net.batch_norm(net.reflecting_conv(net.sign(x), 64, "±α")), x)
    detail = net.op("Mul", net.reflecting_conv(net.sign(x), 12, "±1"), net.uniform(0.002, 0.006, 12, 1, 1))
    phases = net.op("Add", detail, net.op("Concat", *[net.input] * 4, axis=1))
    return net.finish(image=net.op("DepthToSpace", phases, blocksize=2))


def _leela(net: NetworkBuilder) -> ir.Model:
    def layer(x: Flow, channels: int, size: int = 3) -> Flow:
        return net.batch_norm(net.conv(x, channels, size, weights="float"))

    def head(x: Flow, planes: int, width: int) -> Flow:
        return net.shift(net.dense(net.op("Relu", layer(x, planes, 1)), width, "float"))

    x = net.op("Relu", layer(net.input, 256))
    for _ in range(20):
        x = net.op("Relu", net.op("Add", layer(net.op("Relu", layer(x, 256)), 256), x))
    value = net.shift(net.dense(net.op("Relu", head(x, 1, 256)), 1, "float"))
    return net.finish(policy=head(x, 2, 362), value=net.op("Tanh", value))


_NETWORKS: dict[str, tuple[tuple[int, ...], Callable[[NetworkBuilder], ir.Model]]] = {
    "mlp-mnist": ((1, 28, 28), lambda net: _classifier(net, net.sign(net.input), [1024, 1024, 1024, 10])),
    "vgg-cifar": (_CIFAR, _vgg_cifar),
    "resnet14-cifar": (_CIFAR, lambda net: _resnet(net, 3, 1, [128, 256, 512], [512, 10])),
    "alexnet": (_IMAGENET, _alexnet),
    "vgg16": (_IMAGENET, lambda net: _vgg(net, [(2, 64), (2, 128), (3, 256), (3, 512), (3, 512)], [4096, 4096, 1000])),
    "resnet18": (_IMAGENET, lambda net: _resnet(net, 7, 4, [64, 128, 256, 512], [512, 1000])),
    "birealnet18": (_IMAGENET, _birealnet18),
    "birealnet18-u8": (_IMAGENET, lambda net: _birealnet18(net.take_pixels(*_IMAGENET_STATISTICS))),
    "reactnet-a": (_IMAGENET, _reactnet_a),
    "vgg-cifar-w1a2": (_CIFAR, lambda net: _vgg_cifar(net, _W1A2)),
    "vgg-cifar-w2a2": (_CIFAR, lambda net: _vgg_cifar(net, _W2A2)),
    "real2bin18": (_IMAGENET, lambda net: _birealnet18(net, gated=True)),
    "bibert-base": ((128, 768), _bibert_base),
    "leela-20x256": ((18, 19, 19), _leela),
    "fashion-react": ((1, 28, 28), fashion_react.define),
    "sr-x2": ((3, 64, 64), _sr_x2),
}
_ANY_IMAGE = (3, "height", "width")
_VARYING: dict[str, tuple[int | str, ...]] = {
    **dict.fromkeys(("birealnet18", "reactnet-a", "real2bin18", "sr-x2"), _ANY_IMAGE),
    "bibert-base": ("length", 768),
}
NAMES = tuple(_NETWORKS)


def network(name: str, seed: int = 0, varying: bool = False) -> ir.Model:
    """`varying` frees its height and width, or its length, and changes no weight."""
    if name not in _NETWORKS:
        raise BnnrtError(f"the zoo has no network {name!r}: choose from {', '.join(NAMES)}")
    if varying and name not in _VARYING:
        raise BnnrtError(f"{name} takes one size: those that may vary are {', '.join(_VARYING)}")
    shape, define = _NETWORKS[name]
    return define(NetworkBuilder(name, shape, seed, _VARYING[name] if varying else ()))

"""A ReActNet (arXiv 2003.03488) for Fashion-MNIST, expanded from the weights that scripts/train_fashion.py packs."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from bnnrt.core.layers import Array
from bnnrt.models.builder import Flow, NetworkBuilder

WEIGHTS = Path(__file__).with_suffix(".npz")
# Each block's stride, and by how much it multiplies the channels. A block is a 3×3 layer, then a 1×1 layer.
_BLOCKS = ((2, 1), (1, 1), (1, 2), (1, 1), (2, 2), (1, 1), (1, 1))
LAYERS = [layer for stride, copies in _BLOCKS for layer in ((3, stride, 1), (1, 1, copies))]


def define(net: NetworkBuilder) -> ir.Model:
    with np.load(WEIGHTS) as file:
        stored = dict(file)

    def conv(x: Flow, filters: Array, norm: Array, stride: int = 1) -> Flow:
        size = filters.shape[-1]
        x = net.op("Conv", x, filters, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)
        return net.op("BatchNormalization", x, *norm)

    x = conv(net.input, stored["stem.filters"].reshape(-1, 1, 3, 3), stored["stem.norm"])
    for index, (size, stride, copies) in enumerate(LAYERS):
        own = {key.partition(".")[2]: array for key, array in stored.items() if key.startswith(f"{index}.")}
        filters = np.where(np.unpackbits(own["signs"], axis=1), own["alpha"], -own["alpha"])
        filters = filters.reshape(-1, size, size, x.channels).transpose(0, 3, 1, 2).copy()
        shift, before, slope, after = (own[name][:, None, None] for name in ("shift", "before", "slope", "after"))
        bits, shortcut = net.sign(net.op("Add", x, shift)), net.pool(x, "Average") if stride > 1 else x
        parts = [
            net.op("Add", conv(bits, some, norm, stride), shortcut)
            for some, norm in zip(np.split(filters, copies), np.split(own["norm"], copies, axis=1), strict=True)
        ]
        x = net.op("Concat", *parts, axis=1) if copies > 1 else parts[0]
        x = net.op("Add", net.op("PRelu", net.op("Add", x, before), slope), after)
    features = net.op("Flatten", net.op("GlobalAveragePool", x))
    return net.finish(logits=net.op("Gemm", features, stored["head.weight"], stored["head.bias"], transB=1))

"""Writes a network as plain ONNX with seeded weights, running each node as it is added to calibrate the batch norms."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.converters.graph.evaluate import evaluate
from bnnrt.core.layers import Array
from bnnrt.core.nodes import initializer

_OPSET = 17


class Flow(NamedTuple):
    """A tensor of the network, and what it holds for the calibration batch."""

    value: ir.Value
    sample: Array

    @property
    def channels(self) -> int:
        return self.sample.shape[1]


class NetworkBuilder:
    def __init__(self, name: str, shape: tuple[int, ...], seed: int, axes: Sequence[int | str] = ()) -> None:
        """It is calibrated at `shape`. `axes` are what it declares in place of that, with names for those that vary."""
        self._rng, self._axes = np.random.default_rng(seed), axes
        value = ir.val("input", ir.DataType.FLOAT, ir.Shape(["batch", *(axes or shape)]))
        self._graph = ir.Graph([value], [], nodes=[], name=name, opset_imports={"": _OPSET})
        rows = 4 if math.prod(shape) > 4096 else 32
        self.input = Flow(value, self._rng.standard_normal((rows, *shape), np.float32))

    def op(self, op_type: str, *inputs: Flow | Array, **attributes: Any) -> Flow:
        name = f"{op_type.lower()}{len(self._graph)}"
        values = [
            x.value if isinstance(x, Flow) else initializer(self._graph, f"{name}.{i}", x) for i, x in enumerate(inputs)
        ]
        node = ir.node(op_type, values, attributes, outputs=[ir.Value(name=f"{name}.out")], name=name)
        self._graph.append(node)
        samples = [x.sample if isinstance(x, Flow) else x for x in inputs]
        return Flow(node.outputs[0], evaluate(node, samples, _OPSET)[0])

    def finish(self, **outputs: Flow) -> ir.Model:
        for name, (value, sample) in outputs.items():
            sizes: list[int | None] = list(sample.shape[1:])
            if len(sizes) == len(self._axes):  # an image or tokens, like the input
                sizes = [size if isinstance(axis, int) else None for size, axis in zip(sizes, self._axes, strict=True)]
            value.name, value.dtype, value.shape = name, ir.DataType.FLOAT, ir.Shape(["batch", *sizes])
            self._graph.outputs.append(value)
        return ir.Model(self._graph, ir_version=8, producer_name="bnnrt zoo")

    def take_pixels(self, mean: tuple[float, ...], deviation: tuple[float, ...]) -> "NetworkBuilder":
        """The model's input becomes uint8 and channels-last, and `input` is that image normalised."""
        (value, sample), (channels, *sides) = self.input, self.input.sample.shape[1:]
        value.dtype, value.shape = ir.DataType.UINT8, ir.Shape(["batch", *sides, channels])
        levels = (sample.transpose(0, 2, 3, 1) * deviation + mean) * 255
        x = self.op("Cast", Flow(value, np.rint(levels).clip(0, 255).astype(np.uint8)), to=int(ir.DataType.FLOAT))
        for op_type, operand in (("Div", 255), ("Sub", mean), ("Div", deviation)):
            x = self.op(op_type, x, np.array(operand, np.float32))
        self.input = self.op("Transpose", x, perm=[0, 3, 1, 2])
        return self

    def uniform(self, low: float, high: float, *shape: int) -> Array:
        return self._rng.uniform(low, high, shape).astype(np.float32)

    def sign(self, x: Flow) -> Flow:
        """Zero goes to +1."""
        zero, plus, minus = (np.array(number, np.float32) for number in (0, 1, -1))
        return self.op("Where", self.op("GreaterOrEqual", x, zero), plus, minus)

    def two_bits(self, x: Flow) -> Flow:
        """DoReFa's levels, in thirds from 0 to 1."""
        zero, one, three = (np.array(number, np.float32) for number in (0, 1, 3))
        return self.op("Div", self.op("Round", self.op("Mul", self.op("Clip", x, zero, one), three)), three)

    def gelu(self, x: Flow) -> Flow:
        root, one, half = (np.array(number, np.float32) for number in (math.sqrt(2), 1, 0.5))
        return self.op("Mul", self.op("Mul", x, self.op("Add", self.op("Erf", self.op("Div", x, root)), one)), half)

    def conv(self, x: Flow, channels: int, size: int, stride: int = 1, weights: str = "±1") -> Flow:
        filters = self._weights(weights, channels, x.channels, size, size)
        return self.op("Conv", x, filters, kernel_shape=[size] * 2, strides=[stride] * 2, pads=[size // 2] * 4)

    def reflecting_conv(self, x: Flow, channels: int, weights: str) -> Flow:
        padded = self.op("Pad", x, np.array([0, 0, 1, 1] * 2), mode="reflect")
        return self.op("Conv", padded, self._weights(weights, channels, x.channels, 3, 3), kernel_shape=[3, 3])

    def dense(self, x: Flow, channels: int, weights: str = "±1") -> Flow:
        x = self.op("Flatten", x) if x.sample.ndim > 2 else x
        return self.op("Gemm", x, self._weights(weights, channels, x.channels), transB=1)

    def project(self, tokens: Flow, width: int) -> Flow:
        """With ±α weights and a bias, to about the size of a normalised token."""
        depth = tokens.sample.shape[-1]
        weights = self._weights("±1", depth, width) * (self.uniform(0.5, 1.5, width) / np.float32(math.sqrt(depth)))
        return self.op("Add", self.op("MatMul", tokens, weights), self.uniform(-0.3, 0.3, width))

    def layer_norm(self, tokens: Flow) -> Flow:
        width = tokens.sample.shape[-1]
        return self.op("LayerNormalization", tokens, self.uniform(0.5, 1.5, width), self.uniform(-0.3, 0.3, width))

    def pool(self, x: Flow, kind: str = "Max", size: int = 2, pad: int = 0) -> Flow:
        return self.op(f"{kind}Pool", x, kernel_shape=[size] * 2, strides=[2, 2], pads=[pad] * 4)

    def shift(self, x: Flow) -> Flow:
        return self.op("Add", x, self.uniform(-0.3, 0.3, x.channels, *[1] * (x.sample.ndim - 2)))

    def batch_norm(self, x: Flow, centre: float = 0) -> Flow:
        """One gamma in eight is negative. A flat tensor has too few samples for a channel's own statistics."""
        axes = (0, *range(2, x.sample.ndim)) if x.sample.ndim > 2 else None
        mean, variance = (
            np.broadcast_to(statistic(x.sample, axes, np.float64), x.channels) for statistic in (np.mean, np.var)
        )
        # Coarse statistics make the file the same on every CPU, whatever order it sums in.
        deviation = 2 ** (np.round(np.log2(variance + 1e-3)) / 2)
        mean = np.round(mean / deviation * 4) / 4 * deviation + 0.0
        gamma = self.uniform(0.5, 1.5, x.channels) * np.where(self.uniform(0, 1, x.channels) < 1 / 8, -1, 1)
        rows = gamma, self.uniform(-0.3, 0.3, x.channels) + centre * np.abs(gamma), mean, deviation**2
        return self.op("BatchNormalization", x, *(row.astype(np.float32) for row in rows))

    def _weights(self, kind: str, *shape: int) -> Array:
        if kind == "float":
            return self._rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[1:])))
        if kind == "2-bit":
            return self._rng.integers(-2, 2, shape, np.int8) * self.uniform(
                0.02, 0.06, shape[0], *[1] * (len(shape) - 1)
            )
        signs = self._rng.integers(0, 2, shape, np.int8).astype(np.float32)
        signs *= 2
        signs -= 1
        return signs * self.uniform(0.02, 0.06, shape[0], *[1] * (len(shape) - 1)) if kind == "±α" else signs

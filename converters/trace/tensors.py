"""The source graph as the converter sees it: images, and the few kinds of operation that make one from others.

A Transpose, Flatten or Reshape makes no new image. It gives another view of the same one, which is how NHWC graphs and
flattened inputs lose their layout nodes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from bnnrt.core.layers import UNIT_WINDOW, Array, Border, Norm, Reduce, Shuffle, Step, Window

Steps = list[tuple[Step, Array | float]]


class Extent(NamedTuple):
    channels: int
    height: int = 1
    width: int = 1


@dataclass(eq=False)
class Tensor:
    """The base class is an image that the host provides: a graph input, or the result of a node that is not ours."""

    value: ir.Value  # where it first appears
    extent: Extent
    channels_last: bool  # in that value
    inputs: list[Tensor] = field(default_factory=list)
    consumers: list[Tensor | None] = field(default_factory=list, init=False)  # None is the host

    @property
    def sources(self) -> list[Tensor]:
        """What a layer would compute it from."""
        return self.inputs

    @property
    def node(self) -> ir.Node:
        node = self.value.producer()
        assert node is not None
        return node

    @property
    def name(self) -> str:
        return self.node.name or str(self.value.name)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        assert self.value.dtype is not None
        return self.value.dtype.numpy()

    @property
    def is_float(self) -> bool:
        return self.value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)

    @property
    def is_pixels(self) -> bool:
        """Whether it is a uint8 input of the model, which our layers read as it is."""
        return self.value.dtype == ir.DataType.UINT8 and self.value.is_graph_input()


@dataclass(eq=False, kw_only=True)
class Map(Tensor):
    """One elementwise node, whose result is a function, for each channel, of one element of `root`."""

    operands: list[Tensor | Array | None]  # the node's inputs; a constant is a scalar or has an entry for each channel
    root: Tensor
    parent: Tensor  # the last tensor through which every path from the root passes
    depth: int  # of parents
    curve: Steps | None = None  # that compute it from its parent, where several nodes spell one function

    @property
    def sources(self) -> list[Tensor]:
        return [self.parent] if self.curve else self.inputs


@dataclass(eq=False, kw_only=True)
class Linear(Tensor):
    """Conv, Gemm or MatMul with constant weights: `gain * (weights · input) + bias`."""

    weights: Array  # [channels, filter height, filter width, input channels of a group]
    window: Window
    groups: int = 1
    gain: float = 1.0
    bias: Array

    @property
    def takes_padding(self) -> bool:
        """Whether a Pad before it can join its window."""
        return self.node.op_type == "Conv" and self.window.has_fixed_padding


@dataclass(eq=False, kw_only=True)
class Transposed(Linear):
    """A ConvTranspose. Its weights are as the source has them, and its window is that of its phases."""

    shuffle: Shuffle
    taps: tuple[Array, Array]  # for each axis, [phases, window]: the source's tap, or −1 where a phase has none

    @property
    def has_gaps(self) -> bool:
        return any((own < 0).any() for own in self.taps)

    def in_phases(self, filters: Array) -> Array:
        """Numbers in the shape of its weights, as the filters of one phase after another."""
        down, along = self.taps
        padded = np.pad(filters, [(0, 0), (0, 1), (0, 1), (0, 0)])
        phases = padded[:, down[:, None, :, None], along[None, :, None, :]].transpose(1, 2, 0, 3, 4, 5)
        return phases.reshape(-1, *phases.shape[3:])


@dataclass(eq=False, kw_only=True)
class Upsampled(Tensor):
    """Each pixel becomes several: the same, or with those of its channels that `picks` lists for each phase."""

    shuffle: Shuffle
    picks: tuple[int, ...]


@dataclass(eq=False, kw_only=True)
class Pool(Tensor):
    window: Window
    reduce: Reduce


@dataclass(eq=False, kw_only=True)
class Pad(Tensor):
    """Constant padding of either the pixels or the channels."""

    fill: float
    pixels: Window = UNIT_WINDOW
    first_channel: int = 0

    @property
    def pads_channels(self) -> bool:
        return self.extent.channels != self.inputs[0].extent.channels


@dataclass(eq=False, kw_only=True)
class Bordered(Tensor):
    """Padded with its own pixels."""

    pixels: Window
    border: Border


@dataclass(eq=False, kw_only=True)
class Pick(Tensor):
    """Some channels of its inputs, which are counted end to end: a slice, a shuffle, or a Concat of such."""

    picks: tuple[int, ...]

    @property
    def takes_all(self) -> bool:
        return self.picks == tuple(range(sum(source.extent.channels for source in self.inputs)))


@dataclass(eq=False, kw_only=True)
class Total(Tensor):
    """`gain` times the sum over the channels, and over the pixels too if it has but one."""

    gain: float


@dataclass(eq=False, kw_only=True)
class Paired(Tensor):
    """A product of two activations, head by head: queries times keys, or else attention times values."""

    heads: int
    scores: bool


@dataclass(eq=False, kw_only=True)
class LineSoftmax(Tensor):
    """Of attention's scores. It divides by the sum of its terms, or by the largest."""

    reduce: Reduce


@dataclass(eq=False, kw_only=True)
class Normed(Tensor):
    """LayerNorm or RMSNorm over the channels."""

    norm: Norm
    steps: Steps  # its scale and shift


class Gate(Tensor):
    """The product of an image and a factor, which may have one channel or one pixel for all."""


class Sum(Tensor):
    """Of two images that have different roots."""


class Masked(Sum):
    """Of attention's scores and a mask, which may have one channel or one line for all."""


class Concat(Tensor):
    """Along the channels."""


class Softmax(Tensor):
    """Or LogSoftmax, over the channels."""


class View(NamedTuple):
    """A value's elements are the image's in NHWC or NCHW order, whatever its shape."""

    tensor: Tensor
    channels_last: bool


def root_of(tensor: Tensor) -> Tensor:
    return tensor.root if isinstance(tensor, Map) else tensor


def tensors_between(start: Tensor, end: Tensor) -> list[Tensor]:
    """Those after `start` that `end` is computed from, and `end`, each after its inputs."""
    ordered: dict[Tensor, None] = {start: None}
    pending = [end]
    while pending:
        if missing := [source for source in pending[-1].inputs if source not in ordered and pending[-1] not in ordered]:
            pending.append(missing[0])
        else:
            ordered[pending.pop()] = None
    return list(ordered)[1:]

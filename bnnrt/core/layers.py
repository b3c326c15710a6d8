"""A layer: the one description that the converter writes and the reference and all kernels read.

Every layer is a core, which yields one float32 value for each output pixel and channel, and an epilogue, a list of
steps applied to that value. The value after the last step may be stored, and one SIGN step may emit bits on the way.
docs/ops.md is the specification.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MAX_INPUTS = 32
MAX_ZERO_POINT = 1024  # in size, so that a half holds any pixel less a whole zero point


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


class Op(enum.StrEnum):
    BINARY_FC = "BinaryFC"
    BINARY_CONV = "BinaryConv"
    DIRECT_CONV = "DirectConv"
    WINOGRAD_CONV = "WinogradConv"
    PACK_BITS = "PackBits"
    UNPACK_BITS = "UnpackBits"
    POINTWISE = "Pointwise"
    ROW_SOFTMAX = "RowSoftmax"
    ROW_LOG_SOFTMAX = "RowLogSoftmax"

    @property
    def is_binary(self) -> bool:
        return self in (Op.BINARY_FC, Op.BINARY_CONV)

    @property
    def has_weights(self) -> bool:
        return self.is_binary or self in (Op.DIRECT_CONV, Op.WINOGRAD_CONV)

    @property
    def is_softmax(self) -> bool:
        return self in (Op.ROW_SOFTMAX, Op.ROW_LOG_SOFTMAX)


class Encoding(enum.IntEnum):
    """How a tensor holds its values. A packed value is `low + gain * (number of its planes that are set)`."""

    FLOAT32 = 0
    FLOAT16 = 1
    SIGNS = 2  # −1, +1
    FLAGS = 3  # 0, 1
    TERNARY = 4  # −1, 0, +1
    UINT8 = 5  # an image from the host, which no layer writes

    @property
    def packed(self) -> bool:
        return self in (Encoding.SIGNS, Encoding.FLAGS, Encoding.TERNARY)

    @property
    def planes(self) -> int:
        return 2 if self is Encoding.TERNARY else 1

    @property
    def low(self) -> int:
        return 0 if self is Encoding.FLAGS else -1

    @property
    def gain(self) -> int:
        return 2 if self is Encoding.SIGNS else 1

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("int32" if self.packed else self.name.lower())


class Port(NamedTuple):
    """One sample of a tensor that a layer reads or writes. Packed tensors are always channels-last."""

    encoding: Encoding
    channels: int
    height: int = 1
    width: int = 1
    channels_last: bool = True

    @property
    def pixels(self) -> int:
        return self.height * self.width

    @property
    def depth(self) -> int:
        """Stored elements for each pixel: numbers, or the words of all planes."""
        return self.encoding.planes * ceil_div(self.channels, 32) if self.encoding.packed else self.channels

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.height, self.width, self.depth) if self.channels_last else (self.depth, self.height, self.width)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.encoding.dtype.itemsize


class Slide(NamedTuple):
    """How a window moves along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    def outputs(self, length: int) -> int:
        return (length + self.before + self.after - (self.size - 1) * self.dilation - 1) // self.stride + 1


class Window(NamedTuple):
    y: Slide = Slide()
    x: Slide = Slide()

    @property
    def taps(self) -> int:
        return self.y.size * self.x.size

    @property
    def padded(self) -> bool:
        return any(slide.before or slide.after for slide in self)

    @property
    def suits_winograd(self) -> bool:
        return all((slide.size, slide.stride, slide.dilation) == (3, 1, 1) for slide in self)

    def outputs(self, height: int, width: int) -> tuple[int, int]:
        return self.y.outputs(height), self.x.outputs(width)


UNIT_WINDOW = Window()


class Reduce(enum.IntEnum):
    MAX = 0
    MEAN = 1  # padding counts as zeros
    MEAN_INSIDE = 2  # padding does not count


class Step(enum.IntEnum):
    SCALE = 0  # v * row
    SHIFT = 1  # v + row
    FLOOR = 2  # v < row ? row : v
    CEILING = 3  # v > row ? row : v
    PRELU = 4  # v < 0 ? v * row : v
    SHORTCUT = 5  # v + shortcut
    SIGN = 6  # emits any(over the pool window, (v >= threshold) ^ below) ^ invert, and leaves v alone
    # The specialiser's own, which no model stores
    AFFINE = 7  # v * row + next row, with one rounding
    ROUND = 8  # v becomes a half, and so do the rows and the results of all later steps


class Form(enum.StrEnum):
    """How a GPU computes a WinogradConv. It is named for the outputs of one tile: F(4×4, 3×3), or F(4, 3) downwards."""

    F2X2 = "f2x2"
    F4X4 = "f4x4"
    F2 = "f2"
    F4 = "f4"
    F6 = "f6"

    def error(self, half: bool) -> float:
        """A bound on the relative L2 error of its sums. docs/winograd.md has what was measured."""
        return {Form.F4X4: 3e-3, Form.F4: 2e-3, Form.F6: 3e-3}.get(self, 1e-3) if half else 1e-5


class Shortcut(NamedTuple):
    """A float tensor to add. After pooling, its channels repeat over output channels [first, first + span)."""

    port: Port
    first: int
    span: int
    window: Window = UNIT_WINDOW
    reduce: Reduce = Reduce.MAX


@dataclass(frozen=True)
class Layer:
    op: Op
    inputs: tuple[Port, ...]  # several are concatenated along their channels
    channels: int
    window: Window = UNIT_WINDOW
    groups: int = 1
    pad_value: int = 0  # of a binary core
    reduce: Reduce = Reduce.MAX  # of a core without weights
    steps: tuple[Step, ...] = ()
    shortcut: Shortcut | None = None
    values: Port | None = None
    values_shape: tuple[int, ...] = ()  # the shape that the host sees, less the batch
    bits: Port | None = None
    pool: Window = UNIT_WINDOW  # of the bits
    form: Form | None = None  # of a WinogradConv
    # [channels, filter height, filter width, ...]: int32 words of signs, or float32
    weights: Array | None = field(default=None, compare=False, repr=False)
    # float32 [rows, channels], the steps' parameters in order
    table: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32), compare=False, repr=False)
    # float32 [input channels], of a DirectConv on uint8: what it takes from each pixel before it pads and multiplies
    zero_points: Array | None = field(default=None, compare=False, repr=False)
    # The specialiser's own, which no model stores: float16 [input channels], what that layer pads with in place of zero
    fills: Array | None = field(default=None, compare=False, repr=False)

    @property
    def extent(self) -> tuple[int, int]:
        """Height and width of the core's result."""
        return self.window.outputs(self.inputs[0].height, self.inputs[0].width)

    @property
    def operands(self) -> tuple[Port, ...]:
        return self.inputs + ((self.shortcut.port,) if self.shortcut else ())

    @property
    def results(self) -> tuple[Port, ...]:
        return tuple(port for port in (self.values, self.bits) if port)

    @property
    def result_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(port.shape if port.encoding.packed else self.values_shape or port.shape for port in self.results)

    @property
    def fan_in(self) -> int:
        return self.window.taps * self.inputs[0].channels // self.groups

    @property
    def reads_uint8(self) -> bool:
        return any(port.encoding is Encoding.UINT8 for port in self.inputs)

    def rows(self, step: Step) -> int:
        """How many rows of the table a step takes. SIGN has a threshold for each plane, `below` and `invert`."""
        if step is Step.SIGN:
            assert self.bits
            return self.bits.encoding.planes + 2
        return {Step.SHORTCUT: 0, Step.ROUND: 0, Step.AFFINE: 2}.get(step, 1)

    def epilogue(self) -> Iterator[tuple[Step, Array]]:
        """Each step with its rows of the table."""
        first = 0
        for step in self.steps:
            yield step, self.table[first : first + self.rows(step)]
            first += self.rows(step)

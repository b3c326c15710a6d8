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

from bnnrt.core.expressions import varies

Array = NDArray[Any]

ANY = 0  # in place of a height or a width that varies, and of a window's size that covers one
SAME = -1  # in place of one side's padding: as much as ONNX's SAME takes, with the odd pixel on that side
MAX_FACTOR = 64  # of a shuffle, along one axis
MAX_INPUTS = 32
MAX_NORM_CHANNELS = 4096  # a warp keeps them in registers
MAX_ZERO_POINT = 1024  # in size, so that a half holds any pixel less a whole zero point
MAX_PLANE_PAIRS = 4  # each costs a binary product, and int8 costs eight
MAX_FEW_BIT_FAN_IN = 1 << 18  # float32 holds every sum


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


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
    BINARY_CONV_TRANSPOSE = "BinaryConvTranspose"
    BINARY_MAT_MUL = "BinaryMatMul"
    ROW_NORM = "RowNorm"
    LINE_SOFTMAX = "LineSoftmax"

    @property
    def is_binary(self) -> bool:
        """Whether it multiplies bits by packed weights."""
        return self in (Op.BINARY_FC, Op.BINARY_CONV, Op.BINARY_CONV_TRANSPOSE)

    @property
    def is_pool(self) -> bool:
        return self in (Op.PACK_BITS, Op.UNPACK_BITS, Op.POINTWISE)

    @property
    def has_weights(self) -> bool:
        return self.is_binary or self in (Op.DIRECT_CONV, Op.WINOGRAD_CONV)

    @property
    def is_of_transformers(self) -> bool:
        return self in (Op.BINARY_MAT_MUL, Op.ROW_NORM, Op.LINE_SOFTMAX)

    @property
    def is_softmax(self) -> bool:
        return self in (Op.ROW_SOFTMAX, Op.ROW_LOG_SOFTMAX)


class Encoding(enum.IntEnum):
    """How a tensor holds its values. A packed value is `low + gain * Σ plane << exponent`."""

    FLOAT32 = 0
    FLOAT16 = 1
    SIGNS = 2  # −1, +1
    FLAGS = 3  # 0, 1
    TERNARY = 4  # −1, 0, +1
    UINT8 = 5  # an image from the host, which no layer writes
    UINT2 = 6  # 0 to 3, with a plane for each binary digit
    UINT3 = 7
    UINT4 = 8

    @classmethod
    def holding(cls, levels: int) -> Encoding | None:
        """The packed one with the fewest planes, for evenly spaced levels about any zero point."""
        options = (cls.SIGNS, cls.TERNARY, cls.UINT2, cls.UINT3, cls.UINT4)
        return next((own for own in options if len(own.levels) >= levels), None)

    @property
    def packed(self) -> bool:
        return self.positional or self in (Encoding.SIGNS, Encoding.FLAGS, Encoding.TERNARY)

    @property
    def positional(self) -> bool:
        return self >= Encoding.UINT2

    @property
    def planes(self) -> int:
        return 2 + self - Encoding.UINT2 if self.positional else 2 if self is Encoding.TERNARY else 1

    @property
    def exponents(self) -> tuple[int, ...]:
        return tuple(plane * self.positional for plane in range(self.planes))

    @property
    def low(self) -> int:
        return 0 if self is Encoding.FLAGS or self.positional else -1

    @property
    def gain(self) -> int:
        return 2 if self is Encoding.SIGNS else 1

    @property
    def thresholds(self) -> int:
        """One between each level and the next."""
        return sum(1 << exponent for exponent in self.exponents)

    @property
    def levels(self) -> range:
        return range(self.low, self.low + self.gain * self.thresholds + 1, self.gain)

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
    def extent(self) -> tuple[int, int]:
        return self.height, self.width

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

    @property
    def is_same(self) -> bool:
        return SAME in (self.before, self.after)

    def outputs(self, length: int) -> int:
        if self.is_same:
            return ceil_div(length, self.stride)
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
    def has_fixed_padding(self) -> bool:
        return not (self.y.is_same or self.x.is_same)

    @property
    def suits_winograd(self) -> bool:
        return all((slide.size, slide.stride, slide.dilation) == (3, 1, 1) for slide in self)

    def only_pads(self, image: Port, border: Border) -> bool:
        """And by no more than that border can take from the image."""
        spare = {Border.REFLECT: -1, Border.WRAP: 0}.get(border, math.inf)
        sides = zip(self, image.extent, strict=True)
        fitting = (length == ANY or max(own.before, own.after) <= length + spare for own, length in sides)
        return all(own[:3] == (1, 1, 1) for own in self) and all(fitting)

    def outputs(self, height: int, width: int) -> tuple[int, int]:
        return self.y.outputs(height), self.x.outputs(width)


UNIT_WINDOW = Window()
BROADCAST = Slide(stride=0)  # every output sees the first input


class Spread(NamedTuple):
    """Along one axis, each pixel becomes `factor` of them, and then some are cropped from either end."""

    factor: int = 1
    before: int = 0
    after: int = 0

    def outputs(self, length: int) -> int:
        return length * self.factor - self.before - self.after


class Shuffle(NamedTuple):
    """Makes pixels of a core's channels, which hold one phase after another, or else one for all."""

    y: Spread
    x: Spread

    @property
    def phases(self) -> int:
        return self.y.factor * self.x.factor

    def outputs(self, height: int, width: int) -> tuple[int, int]:
        return self.y.outputs(height), self.x.outputs(width)


class Norm(NamedTuple):
    epsilon: float
    centres: bool  # as LayerNorm does, and RMSNorm does not


class Reduce(enum.IntEnum):
    MAX = 0
    MEAN = 1  # padding counts as zeros
    MEAN_INSIDE = 2  # padding does not count


class Border(enum.IntEnum):
    """What lies outside the image, as ONNX's Pad names it."""

    CONSTANT = 0
    REFLECT = 1
    EDGE = 2
    WRAP = 3


class Step(enum.IntEnum):
    SCALE = 0  # v * row
    SHIFT = 1  # v + row
    FLOOR = 2  # v < row ? row : v
    CEILING = 3  # v > row ? row : v
    PRELU = 4  # v < 0 ? v * row : v
    SHORTCUT = 5  # v + shortcut
    SIGN = 6  # emits max(over the pool window, (the thresholds that v reaches) ^ below) ^ invert, and leaves v alone
    GATE = 7  # v * gate
    HARD_SWISH = 8
    SIGMOID = 9
    TANH = 10
    SWISH = 11
    GELU = 12
    GELU_TANH = 13
    # The specialiser's own, which no model stores
    AFFINE = 14  # v * row + next row, with one rounding
    ROUND = 15  # v becomes a half, and so do the rows and the results of all later steps

    @property
    def is_curve(self) -> bool:
        """A fixed function of v."""
        return Step.HARD_SWISH <= self <= Step.GELU_TANH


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
    """A float tensor to add. After pooling, its channels repeat over output channels [first, first + span).

    A negative `first` leaves out as many of them, for a slice, which then covers all the output channels.
    """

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
    values_shape: tuple[int, ...] = ()  # as the host sees it, less the batch. One that varies is a `sizes.Axis`
    bits: Port | None = None
    pool: Window = UNIT_WINDOW  # of the bits
    form: Form | None = None  # of a WinogradConv
    # [filters, filter height, filter width, ...]: int32 words of all planes, or float32
    weights: Array | None = field(default=None, compare=False, repr=False)
    # float32 [rows, channels], the steps' parameters in order
    table: Array = field(default_factory=lambda: np.zeros((0, 0), np.float32), compare=False, repr=False)
    # float32. Of a DirectConv on uint8, [input channels]: what it takes from each pixel before it pads and multiplies.
    # Of a binary core, [1 + filters]: what it takes from each input, and from each filter's weights
    zero_points: Array | None = field(default=None, compare=False, repr=False)
    # The specialiser's own, which no model stores: float16 [input channels], what that layer pads with in place of zero
    fills: Array | None = field(default=None, compare=False, repr=False)
    coding: Encoding = Encoding.SIGNS  # of packed weights
    gate: Port | None = None  # floats to multiply by. Their channels, their pixels or both may be one for all
    picks: tuple[int, ...] = ()  # of a core without weights: which of the inputs' channels it takes, if not all
    border: Border = Border.CONSTANT  # of such a core, whose window then only pads
    shuffle: Shuffle | None = None  # of such a core, or of a BinaryConvTranspose
    norm: Norm | None = None  # of a RowNorm
    scores: bool = False  # whether a BinaryMatMul is Q·Kᵀ. If not, it is attention times V. Its groups are the heads

    @property
    def extent(self) -> tuple[int, int]:
        """Height and width of the core's result."""
        first, last = self.inputs[0], self.inputs[-1]
        if self.op is Op.BINARY_MAT_MUL:
            return (first.width, last.width) if self.scores else (1, first.height)
        extent = self.window.outputs(*first.extent)
        return self.shuffle.outputs(*extent) if self.shuffle else extent

    @property
    def filter_count(self) -> int:
        return self.channels * (self.shuffle.phases if self.shuffle else 1)

    @property
    def varies(self) -> bool:
        """Then only `sizes.sized` knows its extents."""
        return any(ANY in port.extent for port in self.operands)

    @property
    def is_general(self) -> bool:
        """Whether its sizes are expressions, which a run works out."""
        return any(varies(*port.extent) for port in self.operands)

    @property
    def operands(self) -> tuple[Port, ...]:
        return tuple(port for port in (*self.inputs, self.gate, self.shortcut and self.shortcut.port) if port)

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

    @property
    def is_few_bit(self) -> bool:
        """Whether a binary core has more than ±1 weights and inputs of at most ±1."""
        plain = self.coding is Encoding.SIGNS and self.zero_points is None and not self.inputs[0].encoding.positional
        return self.op.is_binary and not plain

    @property
    def counts_in_16_bits(self) -> bool:
        """A GPU needs that of a few-bit core in groups."""
        return self.fan_in * self.inputs[0].encoding.thresholds * self.coding.thresholds < 1 << 16

    def rows(self, step: Step) -> int:
        """How many rows of the table a step takes. SIGN has its thresholds, `below` and `invert`."""
        if step is Step.SIGN:
            assert self.bits
            return self.bits.encoding.thresholds + 2
        return 2 if step is Step.AFFINE else int(step <= Step.PRELU)

    def epilogue(self) -> Iterator[tuple[Step, Array]]:
        """Each step with its rows of the table."""
        first = 0
        for step in self.steps:
            yield step, self.table[first : first + self.rows(step)]
            first += self.rows(step)

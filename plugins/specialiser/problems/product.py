"""A layer with weights, seen as the matrix product that the kernels compute. It is the same for every GPU and tile."""

import enum
import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bnnrt.core.expressions import gcd, varies
from bnnrt.core.layers import UNIT_WINDOW, Encoding, Layer, Port, Reduce, Slide, Step, Window, ceil_div, round_up
from bnnrt.plugins.specialiser.problems.planes import Gains, Planes, Term
from bnnrt.plugins.specialiser.target import Precision, Target, Unit

POOL_2X2 = Window(Slide(2, 2), Slide(2, 2))
_MAX_IRREGULAR_LOADS = 12  # each keeps its offset in a register
_MAX_EMULATED = 1280  # columns times slices, past which the code outgrows the instruction cache


class Math(enum.Enum):
    BITS = enum.auto()
    XOR_BITS = enum.auto()
    HALF = enum.auto()
    BFLOAT = enum.auto()


class Interior(NamedTuple):
    """The border classes along one axis: see plugins/cuda/mainloop/rows.cuh."""

    first: int
    last: int
    classes: int

    @classmethod
    def of(cls, slide: Slide, length: int) -> "Interior":
        outputs = slide.outputs(length)
        first = min(ceil_div(slide.before, slide.stride), outputs - 1)
        last = max(first, slide._replace(after=0).outputs(length) - 1)
        return cls(first, last, first + outputs - last)

    def positions(self) -> list[int]:
        """One output position of each class."""
        return [index if index <= self.first else index - self.first + self.last for index in range(self.classes)]


class Losses(NamedTuple):
    """The same along an axis that varies: the most taps that a window loses at either end."""

    before: int
    after: int
    classes: int

    @classmethod
    def of(cls, slide: Slide) -> "Losses":
        pads = [ceil_div((slide.size - 1) * slide.dilation, 2) if varies(own) else own for own in slide[3:]]  # SAME
        before, after = (min(slide.size, ceil_div(own, slide.dilation)) for own in pads)
        return cls(before, after, (before + 1) * (after + 1))


class Raster(NamedTuple):
    """`Raster` in plugins/cuda/mainloop/rows.cuh."""

    line: int
    places: int
    rows: int
    period: int
    image_stride: int

    @classmethod
    def of(cls, height: int, width: int, window_rows: bool) -> "Raster":
        lines, line = (height // 2, width // 2) if window_rows else (height, width)
        rows = lines * line * (4 if window_rows else 1)
        return cls(line, lines * line, rows, rows // gcd(rows, 64), 64 // gcd(rows, 64))


class Pooled(NamedTuple):
    """The 2×2 pool of a layer's values, which it stores in their place."""

    port: Port
    reduce: Reduce


def padded_columns(channels: int) -> int:
    """The channels, padded so that tiles of 32, 64 and 128 columns divide them, as far as they are that wide."""
    return round_up(channels, 32 if channels <= 32 else 64 if channels <= 64 else 128)


@dataclass(frozen=True)
class Problem:
    layer: Layer
    precision: Precision
    pooled: Pooled | None = None
    sums_strips: bool = False  # of its values, for passes/means.py

    @cached_property
    def flat(self) -> bool:
        """Whether the filter covers the whole image, which is then one long pixel."""
        image, window = self.layer.inputs[0], self.layer.window
        covers = not window.padded and (window.y.size, window.x.size) == (image.height, image.width)
        return covers and (image.pixels == 1 or not image.encoding.positional)  # whose planes alternate

    @cached_property
    def input(self) -> Port:
        image = self.layer.inputs[0]
        if not self.flat or image.encoding.positional:
            return image
        unit = 32 // image.encoding.planes if image.encoding.packed else 1
        return Port(image.encoding, image.pixels * image.depth * unit)

    @property
    def depth(self) -> int:
        """The elements of a pixel that one term multiplies."""
        image = self.input
        return image.depth // image.encoding.planes if image.encoding.positional else image.depth

    @cached_property
    def planes(self) -> Planes:
        return Planes(self.layer)

    def terms(self, math: Math | None = None) -> list[Term]:
        return self.planes.terms(math is Math.XOR_BITS) if self.math is Math.BITS else [Term()]

    def gains(self, math: Math) -> Gains:
        return self.planes.gains(math is Math.XOR_BITS) if self.math is Math.BITS else Gains()

    @property
    def filter_planes(self) -> int:
        return self.planes.filter_planes if self.math is Math.BITS else 1

    @property
    def window(self) -> Window:
        return UNIT_WINDOW if self.flat else self.layer.window

    @cached_property
    def math(self) -> Math:
        weights = self.layer.weights
        assert weights is not None
        if self.layer.op.is_binary:
            return Math.BITS
        if self.layer.reads_uint8:  # passes/pixels.py brings its filters into range
            return Math.HALF
        with np.errstate(over="ignore"):
            halves = weights.astype(np.float16) if weights.dtype == np.float32 else None
        if self.precision is Precision.FP16:
            return Math.HALF if halves is None or np.isfinite(halves).all() else Math.BFLOAT
        lossless = self.input.encoding is Encoding.FLOAT16 and (halves is None or np.array_equal(halves, weights))
        return Math.HALF if lossless else Math.BFLOAT

    def math_on(self, target: Target) -> Math:
        xor = self.math is Math.BITS and target.unit is Unit.TURING and self.layer.groups == 1
        return Math.XOR_BITS if xor and self.planes.are_signs else self.math

    def unrolls(self, target: Target, columns: int) -> bool:
        """Whether a kernel may spell out the products of that many columns. sm_75 makes each AND of three XORs."""
        emulated = self.layer.is_few_bit and target.unit is Unit.TURING and self.math_on(target) is Math.BITS
        return not emulated or columns * self.slices * len(self.terms()) <= _MAX_EMULATED

    @property
    def filter_parts(self) -> int:
        assert self.layer.weights is not None
        if self.math is Math.BITS:
            return 2 if self.layer.groups > 1 and not self.planes.masked else 1
        if self.layer.weights.dtype != np.float32:
            return 1
        return (
            3 if self.math is Math.BFLOAT else 2 if self.layer.reads_uint8 and self.precision is Precision.EXACT else 1
        )

    @property
    def parts(self) -> int:
        return 3 if self.math is Math.BFLOAT else 1 if self.layer.reads_uint8 else self.filter_parts

    @property
    def slice_elements(self) -> int:
        """Stored elements that a lane holds of one row in one slice."""
        return 2 if self.math is Math.BITS else 4

    @cached_property
    def vector(self) -> int:
        """Elements in one load. Wider ones are fewer, but a quad's four loads should not overshoot a pixel."""
        depth = self.depth
        if self.math is not Math.BITS:
            return 4 if self.input.channels_last and depth % 4 == 0 else 1
        if self.lanes_along_x:
            return depth
        if self.window.taps == 1:
            return 4 if depth % 4 == 0 and depth > 8 else 2 if depth % 2 == 0 and depth > 4 else 1
        return next(width for width in (4, 2, 1) if depth % (4 * width) == 0 or width == 1)

    @property
    def lanes_along_x(self) -> bool:
        """Whether a quad's lanes take neighbouring pixels, rather than neighbouring channels."""
        if self.math is Math.BITS:
            return self.depth <= 2 and self.window.x.size in (3, 4)
        thin = self.layer.reads_uint8 and self.input.depth < 4  # a quad's pixels share a sector anyway
        return (thin or not self.input.channels_last) and self.window.x.size > 2

    @cached_property
    def axes(self) -> tuple[int, int]:
        """K in cells: the outer axes together, and the innermost one with its padding."""
        inner = self.window.x.size if self.lanes_along_x else self.depth // self.vector
        outer = self.window.taps * self.depth // self.vector // inner
        tight, regular = (outer, inner), (outer, round_up(inner, 4))
        # A tight load costs an address, which is worth one slice only where that slice is three products.
        saves_slices = self._slices(*tight) + (self.math is not Math.BFLOAT) < self._slices(*regular)
        return tight if saves_slices and outer * inner <= 4 * _MAX_IRREGULAR_LOADS else regular

    def _slices(self, outer: int, run: int) -> int:
        return ceil_div(ceil_div(outer * run, 4) * self.vector, self.slice_elements)

    @property
    def slices(self) -> int:
        """One term's K, in the depth of one instruction, which is 32 bytes: 256 bits, or 16 halves."""
        return self._slices(*self.axes)

    @property
    def plain_bits(self) -> bool:
        """Whether a slice is one binary product."""
        return self.math is Math.BITS and self.parts == 1

    @property
    def column_bytes(self) -> int:
        return 32 * self.slices * self.filter_parts * self.filter_planes

    @property
    def columns(self) -> int:
        return padded_columns(self.layer.channels)

    @property
    def fused_pool(self) -> bool:
        return self.layer.pool == POOL_2X2 and not self.layer.values

    @property
    def window_rows(self) -> bool:
        """Whether rows run over the windows of a 2×2 pool: see plugins/cuda/mainloop/rows.cuh."""
        return self.fused_pool or self.pooled is not None

    @cached_property
    def raster(self) -> Raster:
        return Raster.of(*self.layer.extent, self.window_rows)

    @property
    def rows(self) -> int:
        """Rows of the product for each sample."""
        return self.raster.rows

    @cached_property
    def tile_bytes(self) -> int:
        """The most input that 64 rows span, in whole lines, as `StagedLoader` in loader.cuh copies it."""
        image, slide, width = self.input, self.window.y, self.layer.extent[1]
        firsts = np.arange(0, math.lcm(self.rows, 64), 64)
        band, line = (2, width // 2 * 4) if self.window_rows else (1, width)  # output lines that rows take together
        top = firsts % self.rows // line * band * slide.stride - slide.before
        last_line = ((firsts + 63) % self.rows // line + 1) * band - 1
        bottom = last_line * slide.stride + (slide.size - 1) * slide.dilation + 1 - slide.before
        images = (firsts + 63) // self.rows - firsts // self.rows
        lines = images * image.height + bottom.clip(0, image.height) - top.clip(0, image.height)
        line_bytes = image.nbytes // image.height
        return round_up(max(1, int(lines.max()) * line_bytes) + (line_bytes % 16 and 15), 16)

    @property
    def narrow(self) -> bool:
        """Whether a sum less a threshold fits in 16 bits."""
        whole = self.math is Math.BITS and not self.planes.real
        return whole and self.planes.reach[1] - self.planes.reach[0] + 1 < 1 << 15

    @property
    def integer_sign(self) -> bool:
        """Whether it only thresholds whole sums. Only the plainest layers' spare columns are sure to set no bit."""
        layer = self.layer
        if layer.values or not layer.bits or not self.narrow:
            return False
        if layer.steps != (Step.SIGN,):
            return self.is_band
        return layer.channels % 32 == 0 or (layer.bits.encoding.planes == 1 and not layer.is_few_bit)

    @property
    def is_band(self) -> bool:
        """Whether it compares a whole sum's distance from a middle, with no rounding, as passes/bands.py writes it."""
        layer = self.layer
        if layer.steps != (Step.SHIFT, Step.PRELU, Step.SIGN) or len(layer.table) != 5 or layer.is_few_bit:
            return False
        shifts, slopes = layer.table[:2]
        exact = (np.abs(shifts) < 1 << 20).all() and not (2 * shifts % 1).any()
        return bool(exact and (slopes == -1).all()) and layer.channels % 32 == 0 and not self.fused_pool

    @property
    def pools_sums(self) -> bool:
        """Whether it takes the largest sum of a window's column, before it compares that with several thresholds."""
        return self.integer_sign and self.fused_pool and len(self.layer.table) > 3 and not self.layer.table[-2].any()

    @cached_property
    def interiors(self) -> tuple[Interior | Losses, Interior | Losses]:
        """Where padding reads as what it stands for, every pixel is alike."""
        alike = (
            self.math is not Math.BITS or self.layer.pad_value == self.input.encoding.low - self.planes.zero_points[0]
        )

        def along(slide: Slide, length: int, outputs: int) -> Interior | Losses:
            if varies(length):
                return Losses.of(Slide() if alike else slide)
            return Interior(0, outputs - 1, 1) if alike else Interior.of(slide, length)

        down, across = map(along, self.window, self.input.extent, self.layer.extent)
        return down, across


def even_stage(problem: Problem, longest: int) -> int:
    """The slices of each, when K goes in as few stages as `longest` allows."""
    return ceil_div(problem.slices, ceil_div(problem.slices, longest))


def whole_loads(problem: Problem, slices: int) -> int:
    """`slices`, rounded up to a whole number of loads."""
    return round_up(slices, ceil_div(problem.vector, problem.slice_elements))

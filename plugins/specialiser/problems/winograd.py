"""A WinogradConv as its kernels see it: tiles, slabs of 16 channels, and transformed filters."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bnnrt.core.layers import Array, Encoding, Layer, Port, Step, ceil_div
from bnnrt.core.packing import filters
from bnnrt.plugins.specialiser.problems import cook_toom, operands
from bnnrt.plugins.specialiser.problems.product import Math, padded_columns
from bnnrt.plugins.specialiser.target import Precision

_SLAB = 16


@dataclass(frozen=True)
class Winograd:
    layer: Layer
    precision: Precision

    @cached_property
    def axes(self) -> tuple[cook_toom.Axis, cook_toom.Axis]:
        assert self.layer.form
        return cook_toom.axes(self.layer.form)

    @property
    def math(self) -> Math:
        return Math.HALF if self.precision is Precision.FP16 else Math.BFLOAT

    @property
    def parts(self) -> int:
        return 1 if self.math is Math.HALF else 3

    @property
    def slab_bytes(self) -> int:
        return _SLAB * (2 if self.math is Math.HALF else 4)

    @property
    def points(self) -> int:
        return self.axes[0].points * self.axes[1].points

    @property
    def slabs(self) -> int:
        return ceil_div(self.layer.inputs[0].channels, _SLAB)

    @property
    def product_slabs(self) -> int:
        return 2 * ceil_div(self.layer.channels, 32)

    @property
    def columns(self) -> int:
        return padded_columns(max(64, self.layer.channels))

    @property
    def tiles(self) -> tuple[int, int]:
        (y, x), (height, width) = self.axes, self.layer.extent
        return ceil_div(height, y.outputs), ceil_div(width, x.outputs) + x.taps - 1

    @property
    def tiled(self) -> Port:
        """A sample's transformed tiles."""
        encoding = Encoding.FLOAT16 if self.math is Math.HALF else Encoding.FLOAT32
        return Port(encoding, self.slabs * _SLAB, math.prod(self.tiles), self.points)

    @property
    def products(self) -> Port:
        return self.tiled._replace(channels=self.product_slabs * _SLAB)

    @property
    def rescaled(self) -> Layer:
        """The layer whose epilogue first undoes the filters' scaling."""
        layer = self.layer
        table = np.vstack([self._transformed[1], layer.table.reshape(-1, layer.channels)]).astype(np.float32)
        return replace(layer, steps=(Step.SCALE, *layer.steps), table=table)

    @property
    def filters(self) -> Array:
        """In the domain: [point, channel, tap, input channel]."""
        return self._transformed[0]

    def arranged_filters(self) -> Array:
        """For each point, a matrix as `operands.arranged_filters` lays it out, with a slice for each tap and slab."""
        u = np.pad(self.filters, [(0, 0)] * 3 + [(0, -self.layer.inputs[0].channels % _SLAB)])
        lanes = u.reshape(self.points, self.layer.channels, -1, 4, 4).swapaxes(2, 3)
        parts = np.stack(operands.float_parts(lanes.reshape(*lanes.shape[:3], -1), self.math, self.parts), axis=1)
        by_point = np.ascontiguousarray(parts).view(np.int32)
        return np.stack([operands.in_blocks(words, self.columns) for words in by_point])

    @cached_property
    def _transformed(self) -> tuple[Array, Array]:
        """The filters, and the power of two that each channel has been divided by."""
        y, x = map(cook_toom.filter_transform, self.axes)
        u = np.einsum("pi,qtj,nijc->pqntc", y[:, 0], x, filters(self.layer).astype(np.float64), optimize=True)
        u = u.reshape(-1, *u.shape[2:])
        scales = 2.0 ** np.frexp(np.abs(u).sum((2, 3)).max(0))[1].clip(-126, 127)
        return u / scales[:, None, None], scales

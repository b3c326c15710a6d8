"""A binary layer's sum, from what the tensor cores count.

An input is a = low + g·A, where A = Σ pᵢ·2^i over its planes, and a weight is w = low′ + h·Q likewise. With the zero
points z and z′, and with C = Σ A·Q and N = Σ A over a window,

    Σ (a − z)(w − z′) = g·h·C + g·(low′ − z′)·N + T.

T depends only on the channel and the border class. C is a product for each pair of planes, a *term*. Terms are taken
from the highest down, and the sums are doubled between them. A ternary input's planes lie end to end, as one.

Where the zero points are multiples of ½, and all filters share theirs, that is whole once it is multiplied by a
denominator. Otherwise the layer is *real*, and finishes in floats as docs/ops.md says.

A filter of a layer in groups is zero beyond its group, and N differs from group to group. Weights of ±1 need no N, as
pop(a & plus) + pop(~a & minus). Others are *masked*: one more plane holds the group, and counts N in a sum's top half.
"""

from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bnnrt.core.layers import Array, Encoding, Layer
from bnnrt.core.packing import filters

_MASK_EXPONENT = 16


class Term(NamedTuple):
    """`Term` in plugins/cuda/mainloop/gather.cuh."""

    plane: int = 0
    filter_plane: int = 0
    shift: int = 0  # doublings before it
    counted: bool = False  # towards N


class Gains(NamedTuple):
    """`Gains` in plugins/cuda/epilogue/sums.cuh."""

    match: int = 0  # of what the products count
    row: int = 0  # of N
    denominator: int = 1
    real: bool = False
    masked: bool = False


@dataclass(frozen=True)
class Planes:
    layer: Layer

    @property
    def _input(self) -> Encoding:
        return self.layer.inputs[0].encoding

    @cached_property
    def zero_points(self) -> Array:
        """float64: the input's, and then each filter's."""
        given = self.layer.zero_points
        return np.zeros(1 + self.layer.channels) if given is None else given.astype(np.float64)

    @cached_property
    def are_signs(self) -> bool:
        """Whether the weights are ±1, and the sums whole."""
        return self.layer.coding is Encoding.SIGNS and not self.zero_points[1:].any() and self._are_whole

    @cached_property
    def masked(self) -> bool:
        return self.layer.groups > 1 and not self.are_signs

    @property
    def real(self) -> bool:
        return self.masked or not self._are_whole

    @property
    def filter_planes(self) -> int:
        return self.layer.coding.planes + self.masked

    @cached_property
    def denominator(self) -> int:
        return 1 if self.real else int(np.prod([Fraction(own).denominator for own in self.zero_points[:2]]))

    def gains(self, xor: bool = False) -> Gains:
        """With XOR, or in groups, the offsets take in a term for the filter: see `operands.offsets`."""
        gain, coding = self._input.gain * self.denominator, self.layer.coding
        if xor or (self.layer.groups > 1 and not self.masked):
            return Gains(-gain if xor else gain, 0, self.denominator)
        low = coding.low - (0 if self.real else self.zero_points[1])
        return Gains(gain * coding.gain, int(gain * low), self.denominator, self.real, self.masked)

    def terms(self, xor: bool = False) -> list[Term]:
        inputs = self._input.exponents if self._input.positional else (0,)
        weights = self.layer.coding.exponents + (_MASK_EXPONENT,) * self.masked
        pairs = sorted(((a + w, i, j) for i, a in enumerate(inputs) for j, w in enumerate(weights)), reverse=True)
        counts = not self.masked and (self.real or self.gains(xor).row != 0)
        return [
            Term(plane, filter_plane, before - exponent, counts and filter_plane == 0)
            for (before, *_), (exponent, plane, filter_plane) in pairwise([pairs[0], *pairs])
        ]

    @cached_property
    def reach(self) -> tuple[int, int]:
        """No whole sum, times the denominator, lies outside these."""
        layer, (zero, filter_zero) = self.layer, self.zero_points[:2]
        if not layer.is_few_bit:
            return -layer.fan_in, layer.fan_in
        inputs = self._input.levels[0] - zero, self._input.levels[-1] - zero, layer.pad_value, 0
        weights = filters(layer).reshape(layer.channels, -1) - np.float32(filter_zero)
        plus, minus = (np.maximum(own, 0).sum(1, np.float64) * self.denominator for own in (weights, -weights))
        low, high = min(inputs), max(inputs)
        return int((low * plus - high * minus).min()), int((high * plus - low * minus).max())

    @property
    def _are_whole(self) -> bool:
        """And so small that the floats of a real layer would not round either."""
        zeros, layer = self.zero_points, self.layer
        if (2 * zeros % 1).any() or np.ptp(zeros[1:]):
            return False
        sizes = (own.thresholds + 1 + abs(zero) for own, zero in zip((self._input, layer.coding), zeros, strict=False))
        return not zeros.any() or 4 * layer.fan_in * np.prod(list(sizes)) < 1 << 24

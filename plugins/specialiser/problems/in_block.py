"""One layer of a rolling block: the product that the tensor cores compute, and the table that finishes its sums.

plugins/cuda/mainloop/bit_ring.cuh explains doubled bits, and plugins/cuda/epilogue/counts.cuh the sums.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bnnrt.core.layers import Array, Encoding, Port, Step, round_up
from bnnrt.core.packing import filters, pack
from bnnrt.plugins.specialiser.problems import operands
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Target, Unit


class InRing(Problem):
    """A binary layer that reads its bits from shared memory, in the order of `RingGather`."""

    vector = 1
    lanes_along_x = False
    flat = False

    @cached_property
    def axes(self) -> tuple[int, int]:
        return self.window.taps, round_up(self.depth, 4)

    @property
    def integer_sign(self) -> bool:
        return super().integer_sign and len(self.layer.table) == 3  # of one threshold

    @cached_property
    def doubled(self) -> "InRing | None":
        """The product over the bits and their complement, where that is at most a slice deeper."""
        layer, image = self.layer, self.input
        balanced = not layer.window.padded or (layer.pad_value == 0 and image.channels % 2 == 0)
        shallow = self._slices(self.window.taps, round_up(2 * image.depth, 4)) <= self.slices + 1
        if image.encoding is not Encoding.SIGNS or layer.groups > 1 or layer.is_few_bit or not balanced or not shallow:
            return None
        signs, both = filters(layer), Port(Encoding.FLAGS, 64 * image.depth, image.height, image.width)
        weights = np.concatenate([pack(signs > 0), pack(signs < 0)], axis=-1)
        return InRing(replace(layer, inputs=(both,), weights=weights), self.precision)


@dataclass(frozen=True)
class InBlock:
    problem: Problem
    target: Target

    @cached_property
    def product(self) -> Problem:
        """sm_75 counts the bits that differ, which needs no term for the row, so it never doubles them."""
        problem = self.problem
        return (isinstance(problem, InRing) and self.target.unit is not Unit.TURING and problem.doubled) or problem

    @property
    def is_doubled(self) -> bool:
        return self.product is not self.problem

    @cached_property
    def counting_columns(self) -> int:
        """Of ones. `mma.sync` takes those from a register, and also counts for a shallow layer, in fewer registers."""
        counts = any(term.counted for term in self.problem.terms()) and not self.is_doubled
        return 8 * (self.target.wgmma and counts and self.problem.slices > 2)

    @cached_property
    def has_half_sums(self) -> bool:
        layer, image = self.problem.layer, self.problem.input
        even = image.encoding is Encoding.SIGNS and image.channels % 2 == 0 and layer.fan_in < 2048
        plain = self.problem.plain_bits and not layer.is_few_bit and self.target.unit is not Unit.TURING
        return even and plain and (self.problem.integer_sign or layer.steps[:1] == (Step.ROUND,))

    @cached_property
    def prescaling(self) -> int:
        """The exponent of the power of two by which the first scale is multiplied."""
        layer, halves = self.problem.layer, self.has_half_sums
        if not (halves or self.is_doubled) or layer.steps[halves : halves + 1] not in ((Step.SCALE,), (Step.AFFINE,)):
            return 0
        exponent, largest = (11, 31) if halves else (24, 2.0**100)
        return exponent if (np.abs(layer.table[0]) <= largest).all() else 0

    @cached_property
    def classes(self) -> int:
        """Rows of offsets."""
        if self.is_doubled:
            return int(self.problem.integer_sign)
        if not self.problem.layer.op.is_binary:
            return 0
        return math.prod(own.classes for own in self.problem.interiors) + self.problem.planes.real

    @cached_property
    def table_rows(self) -> int:
        layer = self.problem.layer
        return max(1, self.classes + (0 if self.problem.integer_sign else len(layer.table) - 2 * bool(layer.bits)))

    @cached_property
    def table_loads(self) -> int:
        """Of 16 bytes, for a lane's eight channels. Its pixels' offsets differ in one place or so."""
        loads, each = 0, 2
        for step, rows in () if self.problem.integer_sign else self.problem.layer.epilogue():
            each = 1 if step is Step.ROUND else each
            loads += each * (len(rows) - 2 * (step is Step.SIGN))
        return loads + min(self.classes, 2) * (1 if self.has_half_sums else 2)

    def table(self) -> Array:
        """The steps' rows, and then the offsets."""
        layer = self.problem.layer
        if self.prescaling:
            layer = replace(layer, table=np.vstack([np.ldexp(layer.table[0], self.prescaling), layer.table[1:]]))
        rows = self._offsets() if self.problem.integer_sign else np.vstack([operands.table(layer), self._offsets()])
        return np.pad(rows, [(0, self.table_rows - len(rows)), (0, 0)])

    def _offsets(self) -> Array:
        problem, layer = self.problem, self.problem.layer
        if not self.classes:
            return np.zeros((0, problem.columns), np.float32)
        if self.is_doubled:
            offsets = operands.less_thresholds(problem, np.full((1, layer.channels), -layer.fan_in))
        else:
            offsets = operands.offsets(problem, problem.math_on(self.target))
        if problem.planes.real:
            return offsets.view(np.float32)
        if self.has_half_sums:  # an even sum reaches an odd threshold just when it reaches the next even one
            return operands.as_rows(np.ldexp(offsets & ~1, -11).astype(np.float16))
        return np.ldexp(offsets / problem.planes.denominator, -24).astype(np.float32)

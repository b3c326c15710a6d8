"""Layers of one size as a rolling block sees them: how far each lags behind the first, and which rows must be kept.

Rows run over the pixels of a batch, margins included: see plugins/cuda/mainloop/rolling.cuh.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bnnrt.core.layers import UNIT_WINDOW, Layer, round_up
from bnnrt.plugins.specialiser.problems.product import Problem

ALIGNMENT = 32  # of lags and rings: the most rows that a warp takes, which then never wrap around


class InRing(Problem):
    """A layer that reads its bits from a ring, in the order of `RingGather`."""

    vector = 1
    lanes_along_x = False

    @cached_property
    def axes(self) -> tuple[int, int]:
        return self.window.y.size, round_up(self.window.x.size * self.input.depth, 4)


class Member(NamedTuple):
    problem: Problem
    input_from: int | None  # the member whose bits it reads, if one makes them
    shortcut_from: int | None
    stores_values: bool  # for a reader outside the block
    stores_bits: bool


@dataclass(frozen=True)
class Block:
    members: tuple[Member, ...]

    def layer(self, index: int) -> Layer:
        return self.members[index].problem.layer

    @property
    def extent(self) -> tuple[int, int]:
        return self.layer(0).extent

    @property
    def is_possible(self) -> bool:
        """Whether all that its members read of one another can be read from rings, and some of that is a stream."""
        inputs = all(_reads_in_place(own.problem.layer) for own in self.members if own.input_from is not None)
        adding = [own for own in self.members if own.shortcut_from is not None]
        unpooled = not any(self.members[own.shortcut_from or 0].problem.pooled for own in adding)
        return inputs and bool(adding) and unpooled and all(_adds_in_place(own.problem.layer) for own in adding)

    @cached_property
    def margins(self) -> tuple[int, int]:
        windows = [own.problem.window for own in self.members if own.input_from is not None]
        above, before = (max((side for own in windows for side in own[axis][3:]), default=0) for axis in (0, 1))
        return above, before

    @property
    def pitch(self) -> int:
        return self.margins[1] + self.extent[1]

    @property
    def period(self) -> int:
        return (self.margins[0] + self.extent[0]) * self.pitch

    @property
    def lead(self) -> int:
        return self.pitch + 1 if any(own.problem.pooled for own in self.members) else 0

    def reach(self, index: int) -> tuple[int, int]:
        """How many rows before its own, and after it, a member's window reads."""
        y, x = self.layer(index).window
        return y.before * self.pitch + x.before, y.after * self.pitch + x.after

    @cached_property
    def lags(self) -> list[int]:
        """The longer reach counts, so that a lag is also the halo on either side of a segment."""
        lags: list[int] = []
        for index, own in enumerate(self.members):
            ready = 0 if own.input_from is None else lags[own.input_from] + round_up(max(self.reach(index)), ALIGNMENT)
            lags.append(max([ready, *lags]))
        return lags

    @property
    def windows(self) -> Iterator[tuple[int, int, int]]:
        """For the bits on chip: their writer, the rows kept from earlier bands, and the most that a window spans."""
        for writer in range(len(self.members)):
            if readers := [index for index, own in enumerate(self.members) if own.input_from == writer]:
                kept = max(self.lags[index] + self.reach(index)[0] for index in readers) - self.lags[writer]
                yield writer, kept, max(sum(self.reach(index)) for index in readers)

    @cached_property
    def streams(self) -> list[tuple[list[int], int]]:
        """For the values on chip: the members that write over one another's, and the rows kept from earlier bands."""
        streams: dict[int, list[int]] = {}
        oldest: dict[int, int] = {}
        for index, own in enumerate(self.members):
            needs = [self.lags[reader] for reader, other in enumerate(self.members) if other.shortcut_from == index]
            if needs := needs + [self.lags[index] + self.lead] * bool(own.problem.pooled):
                source = own.shortcut_from
                streams[index] = [
                    *(streams.pop(source) if source is not None and self._overwrites(index) else ()),
                    index,
                ]
                oldest[index] = max(needs)
        return [(writers, oldest[last] - self.lags[writers[0]]) for last, writers in streams.items()]

    def _overwrites(self, index: int) -> bool:
        """Whether a member is the last to read its shortcut, and each lane writes just what it read."""
        source, layer = self.members[index].shortcut_from, self.layer(index)
        if source is None or any(own.shortcut_from == source for own in self.members[index + 1 :]):
            return False
        return layer.shortcut is not None and layer.shortcut[:3] == (layer.values, 0, layer.channels)


def _reads_in_place(layer: Layer) -> bool:
    contiguous = layer.window.x.dilation == 1 or layer.inputs[0].depth % 4 == 0
    return layer.op.is_binary and contiguous and all(own.stride == 1 and own.outputs(1) == 1 for own in layer.window)


def _adds_in_place(layer: Layer) -> bool:
    assert layer.shortcut
    port, first, span, window, _ = layer.shortcut
    aligned = first % 32 == 0 and span % 32 == 0 and port.channels % 32 == 0
    return window == UNIT_WINDOW and (aligned or port.channels == span == layer.channels)

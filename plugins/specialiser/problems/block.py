"""Layers of one size as a rolling block sees them: what each reads of the others, and how far its window reaches.

Rows run over the pixels of a batch: see plugins/cuda/mainloop/rolling.cuh.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bnnrt.core.expressions import less, varies
from bnnrt.core.layers import UNIT_WINDOW, Layer, Slide, ceil_div, round_up
from bnnrt.plugins.specialiser.problems.product import Problem

_EDGE_FLAGS, _WINDOW_FLAGS = 15, 31  # of `Strip::edges`, and of `Gather::Origin`
LARGEST_IMAGE = 1 << 22  # pixels


class Edges(NamedTuple):
    """`Edges` in plugins/cuda/mainloop/rolling.cuh."""

    length: int
    before: int
    after: int
    shift: int = 0

    @classmethod
    def of(cls, slide: Slide, length: int) -> "Edges":
        outputs = slide.outputs(length)
        before, after = ceil_div(slide.before, slide.stride), outputs - slide._replace(after=0).outputs(length)
        return cls(outputs, min(before, outputs), min(after, outputs))


class Member(NamedTuple):
    problem: Problem
    input_from: int | None  # the member whose bits it reads, if one makes them
    shortcut_from: int | None
    stores_values: bool  # for a reader outside the block
    stores_bits: bool


@dataclass(frozen=True)
class Block:
    members: tuple[Member, ...]
    widest: int = 0  # image that it has room for, if its width varies

    def layer(self, index: int) -> Layer:
        return self.members[index].problem.layer

    def reader_of(self, index: int) -> int | None:
        """The member that reads another's bits."""
        return next((reader for reader, own in enumerate(self.members) if own.input_from == index), None)

    @property
    def extent(self) -> tuple[int, int]:
        return self.layer(0).extent

    @property
    def pixels(self) -> int:
        return self.extent[0] * self.extent[1]

    @property
    def is_general(self) -> bool:
        return varies(*self.extent)

    @property
    def line(self) -> int:
        """The longest."""
        return self.widest if varies(self.extent[1]) else self.extent[1]

    @property
    def keeps_lines(self) -> bool:
        """If not, as along a sequence, it takes any width."""
        windows = (own.problem.window for own in self.members if own.problem.layer.op.is_binary)
        return any(own.problem.pooled for own in self.members) or any(own.y != Slide() for own in windows)

    @property
    def takes_size(self) -> int:
        """A condition."""
        return less(self.extent[1], self.line + 1) * less(self.pixels, LARGEST_IMAGE + 1)

    @property
    def is_possible(self) -> bool:
        """Whether all that its members read of one another can stay on chip, and some of that is a stream."""
        writers = [own.input_from for own in self.members if own.input_from is not None]
        inputs = all(_reads_in_place(own.problem.layer) for own in self.members if own.input_from is not None)
        staged = all(_reads_in_order(own.problem.layer) for own in self.members if own.problem.layer.op.is_binary)
        adding = [own for own in self.members if own.shortcut_from is not None]
        unpooled = not any(self.members[own.shortcut_from or 0].problem.pooled for own in adding)
        streams = bool(adding) and unpooled and all(_adds_in_place(own.problem.layer) for own in adding)
        flagged = sum(self.edges[1][1:]) <= _EDGE_FLAGS and all(self._has_flags(own.problem) for own in self.members)
        return len(set(writers)) == len(writers) and inputs and staged and streams and flagged and bool(self.takes_size)

    def _has_flags(self, problem: Problem) -> bool:
        """For each line and column of its window, if it needs those."""
        window, binary = problem.window, problem.layer.op.is_binary
        needed = window.padded and (self.is_general or not binary)
        return not needed or window.y.size + window.x.size <= (_EDGE_FLAGS if binary else _WINDOW_FLAGS)

    @cached_property
    def edges(self) -> tuple[Edges, Edges]:
        layers = [own.problem.layer for own in self.members if own.problem.layer.op.is_binary and not self.is_general]

        def along(axis: int) -> Edges:
            each = (Edges.of(layer.window[axis], layer.inputs[0][2 + axis]) for layer in layers)
            return Edges(*map(max, zip(Edges(self.extent[axis], 0, 0), *each, strict=True)))

        return along(0), along(1)._replace(shift=along(0).before + along(0).after)

    @cached_property
    def shortcut_words(self) -> int:
        """What divides, in words, every bound of the shortcuts on chip that are partial or repeated. With none, 0."""
        layers = (own.problem.layer for own in self.members if own.shortcut_from is not None)
        moved = [own.shortcut for own in layers if own.shortcut and not _adds_all(own)]
        return math.gcd(*(size // 32 for own in moved for size in (own.first, own.span, own.port.channels)))

    @property
    def lead(self) -> int:
        """The rows before its own that a pool reads."""
        return self.line if any(own.problem.pooled for own in self.members) else 0

    def reach(self, index: int) -> tuple[int, int]:
        """How many input rows before the one under it, and after that, a member's window reads."""
        (y, x), width = self.layer(index).window, _most_inputs(self.layer(index), 1, self.line)
        before = y.before * width + x.before
        return before, (y.size - 1) * y.dilation * width + (x.size - 1) * x.dilation - before

    def lags(self, strip: int) -> list[int]:
        """In whole strips. The longer reach counts, so that a lag is also the halo on either side of a segment."""
        lags: list[int] = []
        for index, own in enumerate(self.members):
            ready = 0 if own.input_from is None else lags[own.input_from] + round_up(max(self.reach(index)), strip)
            lags.append(max([ready, *lags]))
        return lags

    def rows_under(self, index: int, band: int) -> int:
        """The most input rows that lie under a band of a member's own."""
        layer, (height, width) = self.layer(index), self.extent
        if self.is_general:
            narrower = range(1, min(self.line, 2 * band)) if varies(width) else ()
            return max(_rows_under(layer, band, own) for own in (*narrower, self.line))
        image, line, x = np.unravel_index(np.arange(self.pixels + band), (band + 2, height, width))
        (down, along), source = layer.window, layer.inputs[0]
        under = (image * source.height + line * down.stride) * source.width + x * along.stride
        return int((under[band - 1 :] - under[: 1 - band]).max()) + 1


def _most_inputs(layer: Layer, axis: int, outputs: int) -> int:
    """The longest input that gives so many outputs along an axis."""
    (size, stride, dilation, before, after), length = layer.window[axis], layer.inputs[0].extent[axis]
    return outputs * stride + (size - 1) * dilation - before - after if varies(length) else length


def _rows_under(layer: Layer, band: int, width: int) -> int:
    """At any height: each line that the band ends may end an image too."""
    (down, along), line = layer.window, _most_inputs(layer, 1, width)
    lines = max(down.stride, _most_inputs(layer, 0, 1) if varies(layer.extent[0]) else _last_step(layer))
    return (band - 1) * along.stride + ceil_div(band - 1, width) * max(0, lines * line - width * along.stride) + 1


def _last_step(layer: Layer) -> int:
    """Input lines from under an image's last output line to the next image."""
    return layer.inputs[0].height - (layer.extent[0] - 1) * layer.window.y.stride


def _reads_in_place(layer: Layer) -> bool:
    return layer.op.is_binary and all(own.stride == 1 and own.outputs(1) == 1 for own in layer.window)


def _reads_in_order(layer: Layer) -> bool:
    """Whether later windows lie over later input rows, which very wide padding would upset."""
    (height, width), (y, x), image = layer.extent, layer.window, layer.inputs[0]
    if layer.is_general:
        return not varies(*y, *x) and all(own.before + own.after <= (own.size - 1) * own.dilation for own in (y, x))
    return (height - 1) * y.stride < image.height and (width - 1) * x.stride < image.width


def _adds_in_place(layer: Layer) -> bool:
    assert layer.shortcut
    port, first, span, window, _ = layer.shortcut
    aligned = first % 32 == 0 and span % 32 == 0 and port.channels % 32 == 0
    return window == UNIT_WINDOW and first >= 0 and (aligned or _adds_all(layer))


def _adds_all(layer: Layer) -> bool:
    return layer.shortcut is not None and layer.shortcut.port.channels == layer.shortcut.span == layer.channels

"""plugins/cuda/kernels/swept_stem.cuh: ResNet's first layer and pool, with the filters in registers."""

from dataclasses import dataclass

from bnnrt.core.expressions import equal, maximum
from bnnrt.core.layers import Layer, ceil_div, round_up
from bnnrt.plugins.specialiser.kernels import (
    BlockShape,
    Grid,
    Kernel,
    from_batch,
    product_layer,
    specialised,
    stem_conv,
)
from bnnrt.plugins.specialiser.kernels.pointwise import pointwise_layer
from bnnrt.plugins.specialiser.problems import operands
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.target import Target

_CREWS = 2
_LEAST_LINES = 6  # of a crew: with fewer, filling its ring takes too much of its time
_MOST_REGISTERS = 200  # of a team that multiplies, which leaves 56 for the one that stages


@dataclass(frozen=True)
class SweptTile:
    pairs: int  # of a lane, each of which becomes a pooled pixel
    strips: int  # of an image
    pitch: int
    parts: int
    filter_parts: int
    registers: int

    def shared_bytes(self, problem: Problem, pool: Layer) -> int:
        rows = _CREWS * self.parts * ((problem.window.y.size + 2) * problem.input.channels + 1) + 1
        tables = sum(max(1, len(operands.table(layer))) for layer in (problem.layer, pool))
        return 16 * self.pitch * self.pairs * rows + 1024 * tables

    def first_batch(self, problem: Problem, pool: Layer, target: Target) -> int:
        lines = self.strips * problem.layer.extent[0] // 2 * ceil_div(problem.layer.channels, 64)
        return from_batch(ceil_div(_LEAST_LINES * _CREWS * target.multiprocessors, lines), _is_whole(problem, pool))

    def kernel(self, problem: Problem, target: Target, pool: Layer | None = None) -> Kernel:
        assert pool
        block = BlockShape(256 * _CREWS, target.unit, self.shared_bytes(problem, pool))
        grid = Grid(self.strips * pool.extent[0], _CREWS, ceil_div(pool.channels, 64), persistent=True)
        structs = {"Layer": product_layer(problem, target), "Pool": pointwise_layer(pool), "Tile": self}
        return specialised("SweptStem", block, grid, "FusedArguments<2>", **structs)


def options(problem: Problem, pool: Layer, target: Target) -> list[SweptTile]:
    """Best first: the strips that compute the fewest pixels."""
    band, (y, x), width = stem_conv.paired(problem), problem.window, pool.extent[1]
    windows = y.stride == x.stride == 2 and x.before in (3, 4) and band.window.x.size == 4
    pooled = all(slide.before == 1 for slide in pool.window) and _is_whole(problem, pool)
    stored = not pool.values or (pool.values.channels_last and pool.channels % 2 == 0)
    if not (
        target.wgmma
        and windows
        and pooled
        and stored
        and not pool.shortcut
        and problem.columns >= 64
        and stem_conv.rises(problem.layer)
    ):
        return []

    def tile(pairs: int, pitch: int) -> SweptTile:
        registers = max(128, round_up(4 * band.slices * band.filter_parts + 6 * pairs + 28, 8))
        return SweptTile(
            pairs, maximum(1, ceil_div(width - 1, 4 * pairs - 1)), pitch, band.parts, band.filter_parts, registers
        )

    every = (tile(pairs, pitch) for pairs in range(16, 7, -2) for pitch in (9, 8))
    fitting = (own for own in every if own.shared_bytes(problem, pool) <= target.shared_bytes)
    return sorted(
        (own for own in fitting if own.registers <= _MOST_REGISTERS), key=lambda own: int(own.strips) * own.pairs
    )


def _is_whole(problem: Problem, pool: Layer) -> int:
    """A condition: its lines are whole fours of pixels, and its result is whole pairs."""
    (height, width), (lines, line) = problem.layer.extent, pool.extent
    return equal(problem.input.width % 4, 0) * equal(height, 2 * lines) * equal(width, 2 * line)

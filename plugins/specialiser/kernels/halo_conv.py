"""plugins/cuda/kernels/halo_conv.cuh, for float convolutions in half precision on sm_90, and its halo_pipeline.cuh."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnnrt.core.expressions import varies
from bnnrt.core.layers import Array, Port, Window, ceil_div, round_up
from bnnrt.core.packing import filters
from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, product_layer, specialised
from bnnrt.plugins.specialiser.problems.operands import in_blocks
from bnnrt.plugins.specialiser.problems.product import Math, Problem, Raster, padded_columns
from bnnrt.plugins.specialiser.target import Target

# What a slice takes all the teams of a block, by its columns and teams. The tensor cores need columns × teams / 2.
_CYCLES = {(32, 1): 45, (32, 2): 66, (32, 3): 96, (32, 4): 128}
_CYCLES |= {(64, 1): 55, (64, 2): 86, (64, 3): 123, (64, 4): 162, (128, 1): 75, (128, 2): 132, (128, 3): 196}
_TILE_CYCLES, _STORE_CYCLES = 500, 3  # beside the products: for a tile, and for each of its teams' columns
# Those that a layer of each width is compiled with.
_USUAL = {
    32: [(32, 1), (32, 3), (32, 4)],
    64: [(64, 1), (64, 2), (64, 3), (64, 4)],
    128: [(64, 1), (128, 1), (64, 3), (128, 2), (128, 3)],
}
_WAVES = 4  # of the largest tiles, past which an idle part of the last matters little
_SMALL_STAGE = 24 << 10
SHALLOWEST = 16  # input channels: fewer leave most of each slice empty
_MOST_TAPS = 49  # a part is unrolled


@dataclass(frozen=True)
class HaloShape:
    slices: int  # of a pixel, in one part of its channels
    behind: int  # pixels held before the first row's window
    line: int  # pixels held for each line of the filter
    pixels: int
    per_image: int


@dataclass(frozen=True)
class HaloTile:
    columns: int
    teams: int
    stage_taps: int
    filter_slots: int
    halo_slots: int
    stagger: int  # slices between the starts of two teams

    def kernel(self, problem: Problem, target: Target) -> Kernel:
        return _pipeline(problem).kernel("HaloConv", product_layer(problem, target), self, target)


class Pipeline(NamedTuple):
    """A product with a row for each place of a window."""

    image: Port
    window: Window
    channels: int
    table_rows: int
    slices: int
    window_rows: bool = False

    @property
    def parts(self) -> int:
        return ceil_div(self.image.channels, 16 * self.slices)

    @property
    def rows(self) -> int:
        return Raster.of(*self.window.outputs(*self.image.extent), self.window_rows).rows

    def shared_bytes(self, tile: HaloTile) -> int:
        stage = 32 * tile.columns * self.slices * tile.stage_taps
        halo = round_up(_shape(self, tile.teams).pixels * (128 if self.slices > 2 else 32 * self.slices), 128)
        rings = tile.filter_slots * (stage + 16) + tile.halo_slots * (halo + 16)
        return round_up(128 + rings + 4 * tile.columns * max(1, self.table_rows), 128)

    def fitted(self, target: Target, columns: int, teams: int) -> HaloTile | None:
        """Each stage costs a wait, so it is a line of the filter, or a small filter whole. Filters stay if they can,
        and only then do teams have the slack to start far apart."""
        taps, small = self.window.taps, self.window.taps * self.slices * columns <= _SMALL_STAGE // 32
        tiles = []
        for length in (taps,) if small else (max(own.size for own in self.window), 1):
            stages = self.parts * taps // length
            tiles += [HaloTile(columns, teams, length, stages, halos, taps * self.slices // 3) for halos in (4, 3, 2)]
            slots = [own for own in (12, 9, 6, 4, 3) if own < stages]
            tiles += [HaloTile(columns, teams, length, own, 2, self.slices) for own in slots]
        return next((tile for tile in tiles if self.shared_bytes(tile) <= target.shared_bytes), None)

    def kernel(self, template: str, layer: object, tile: HaloTile, target: Target) -> Kernel:
        block = BlockShape(128 * (tile.teams + 1), target.unit, self.shared_bytes(tile))
        grid = Grid(self.rows, 64 * tile.teams, ceil_div(self.channels, tile.columns), persistent=True)
        return specialised(template, block, grid, Layer=layer, Shape=_shape(self, tile.teams), Tile=tile)

    def arranged(self, weights: Array) -> Array:
        """From [channel, ..., input channel], a matrix for each part and tap, as `operands.in_blocks` lays one out."""
        halves = weights.astype(np.float16).reshape(self.channels, self.window.taps, -1)
        halves = np.pad(halves, [(0, 0), (0, 0), (0, -halves.shape[2] % (16 * self.slices))])
        words = np.ascontiguousarray(halves).view(np.int32).reshape(*halves.shape[:2], self.parts, -1, 4)
        taps = words.transpose(2, 1, 0, 4, 3).reshape(-1, 1, self.channels, 4, 2 * self.slices)  # by lane and chunk
        return np.stack([in_blocks(tap, padded_columns(self.channels)) for tap in taps])


def applies(problem: Problem, target: Target) -> bool:
    """The filters' order and the sums' depend on this kernel, so it takes a layer at every batch or at none."""
    window = problem.window
    halves = problem.math is Math.HALF and not problem.layer.reads_uint8 and problem.input.channels >= SHALLOWEST
    overlapping = 1 < window.taps <= _MOST_TAPS and window.y.stride == window.x.stride == 1
    bounded = not problem.layer.is_general or (problem.layer.extent == problem.input.extent and not problem.window_rows)
    return target.wgmma and halves and overlapping and bounded and bool(_usual(problem, target))


def options(problem: Problem, target: Target) -> list[HaloTile]:
    return _fitting(problem, target, (size for size in _CYCLES if size[0] <= problem.columns))


def defaults(problem: Problem, target: Target) -> list[tuple[int, HaloTile]]:
    """The cheapest at each batch, by whole waves of blocks. After a few waves, the one that is cheapest at large."""
    tiles, across = _usual(problem, target), ceil_div(problem.layer.channels, 128)
    step = 64 if varies(problem.rows) else problem.rows
    last = ceil_div(_WAVES * 256 * target.multiprocessors, step * across)
    rows = step * np.append(np.arange(1, last), 1000 * last)
    best = np.argmin([_cycles(problem, target, tile, rows) for tile in tiles], axis=0)
    changes = np.flatnonzero(np.diff(best, prepend=-1)).tolist()
    return [((index and index * step // problem.rows) + 1, tiles[best[index]]) for index in changes]


def _usual(problem: Problem, target: Target) -> list[HaloTile]:
    return _fitting(problem, target, _USUAL[min(128, problem.columns)])


def _fitting(problem: Problem, target: Target, sizes: Iterable[tuple[int, int]]) -> list[HaloTile]:
    return [tile for size in sizes if (tile := _pipeline(problem).fitted(target, *size))]


def _cycles(problem: Problem, target: Target, tile: HaloTile, rows: Array) -> Array:
    own, across = _pipeline(problem), ceil_div(problem.layer.channels, tile.columns)
    waves = np.ceil(rows / (64 * tile.teams * max(1, target.multiprocessors // across)))
    products = own.parts * own.slices * own.window.taps * _CYCLES[tile.columns, tile.teams]
    return waves * (products + _TILE_CYCLES + _STORE_CYCLES * tile.teams * tile.columns)


def arranged_filters(problem: Problem) -> Array:
    return _pipeline(problem).arranged(filters(problem.layer))


def _pipeline(problem: Problem) -> Pipeline:
    layer, image = problem.layer, problem.input
    return Pipeline(image, problem.window, layer.channels, len(layer.table), even_slices(image, 4), problem.window_rows)


def even_slices(image: Port, most: int) -> int:
    """Of each part, when the channels go in as few as `most` allows."""
    return ceil_div(image.channels, 16 * ceil_div(image.channels, 16 * most))


def _corners(pipeline: Pipeline) -> Array:
    """The pixel at which each row's window begins, but for a constant."""
    image, (y, x) = pipeline.image, pipeline.window
    height, width = pipeline.window.outputs(image.height, image.width)
    corners = np.arange(height)[:, None] * y.stride * image.width + np.arange(width) * x.stride
    if pipeline.window_rows:
        corners = corners[: height // 2 * 2, : width // 2 * 2].reshape(height // 2, 2, -1, 2).swapaxes(1, 2)
    return corners.ravel()


@functools.cache
def _shape(pipeline: Pipeline, teams: int) -> HaloShape:
    """Wide enough for a tile wherever it may begin. A general kernel's rows are its input's pixels, in order."""
    image, (y, x), rows = pipeline.image, pipeline.window, 64 * teams
    if varies(image.pixels):
        span = rows + (x.size - 1) * x.dilation
        return HaloShape(pipeline.slices, 0, span, y.size * span, image.pixels)
    corners = _corners(pipeline)
    firsts = np.arange(0, corners.size, math.gcd(corners.size, rows))
    images = np.arange(ceil_div(firsts[-1] + rows, corners.size))
    corners = (images[:, None] * image.pixels + corners).ravel()
    lowest, highest = np.minimum.accumulate(corners[::-1])[::-1], np.maximum.accumulate(corners)
    behind, ahead = int((corners - lowest)[firsts].max()), int((highest[firsts + rows - 1] - corners[firsts]).max())
    span = behind + ahead + (x.size - 1) * x.dilation + 1
    line = min(span, y.dilation * image.width)
    return HaloShape(pipeline.slices, behind, line, (y.size - 1) * line + span, image.pixels)

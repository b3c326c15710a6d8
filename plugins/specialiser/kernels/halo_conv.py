"""plugins/cuda/kernels/halo_conv.cuh, for float convolutions in half precision on sm_90, and its halo_pipeline.cuh."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnnrt.core.layers import Array, Port, Window, ceil_div, round_up
from bnnrt.core.packing import filters
from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, product_layer, specialised
from bnnrt.plugins.specialiser.problems.operands import in_blocks
from bnnrt.plugins.specialiser.problems.product import Math, Problem, padded_columns
from bnnrt.plugins.specialiser.target import Target


@dataclass(frozen=True)
class HaloShape:
    slices: int  # of a pixel, in one part of its channels
    stage_taps: int
    behind: int  # pixels held before the first row's window
    line: int  # pixels held for each line of the filter
    pixels: int


@dataclass(frozen=True)
class HaloTile:
    columns: int
    teams: int
    halo_slots: int
    filter_slots: int
    paired: bool = False
    stagger: int = 0
    blocks_per_sm: int = 1
    probe: int = 0

    def kernel(self, problem: Problem, target: Target) -> Kernel:
        return pipeline(problem).kernel("HaloConv", product_layer(problem, target), self, target)


class Pipeline(NamedTuple):
    """A product with a row for each place of a window."""

    image: Port
    window: Window
    channels: int
    slices: int
    stage_taps: int
    window_rows: bool = False

    @property
    def parts(self) -> int:
        return ceil_div(self.image.channels, 16 * self.slices)

    @property
    def stages(self) -> int:
        return self.parts * self.window.taps // self.stage_taps

    @property
    def rows(self) -> int:
        return _corners(self).size

    def shared_bytes(self, tile: HaloTile) -> int:
        stage = 32 * tile.columns * self.slices * self.stage_taps
        halo = _shape(self, tile.teams).pixels * (32 * self.slices + 16)
        return round_up(256 + tile.filter_slots * (stage + 16) + tile.halo_slots * (halo + 16), 128)

    def fitted(self, target: Target, columns: int, teams: int, halos: int = 2, blocks: int = 1) -> HaloTile | None:
        """With as many filters as there is room for."""
        room = (target.shared_bytes + 1024) // blocks - 1024
        counts = self.stages, *range(min(self.stages, 24), 2, -1)
        tiles = (HaloTile(columns, teams, halos, slots, blocks_per_sm=blocks) for slots in counts)
        return next((tile for tile in tiles if self.shared_bytes(tile) <= room), None)

    def kernel(self, template: str, layer: object, tile: HaloTile, target: Target) -> Kernel:
        shared = self.shared_bytes(tile)
        block = BlockShape(128 * (tile.teams + 1), target.unit, shared, tile.blocks_per_sm, 1 + tile.paired)
        across = ceil_div(self.channels, tile.columns)
        grid = Grid(self.rows, 64 * tile.teams * block.cluster, across * block.cluster, persistent=True)
        return specialised(template, block, grid, Layer=layer, Shape=_shape(self, tile.teams), Tile=tile)

    def arranged(self, weights: Array) -> Array:
        """From [channel, tap, ..., input channel] to a matrix for each stage, as `operands.in_blocks` lays one out."""
        halves = weights.astype(np.float16).reshape(self.channels, -1, self.stage_taps, self.image.channels)
        halves = np.pad(halves, [(0, 0)] * 3 + [(0, -self.image.channels % (16 * self.slices))])
        words = np.ascontiguousarray(halves).view(np.int32).reshape(*halves.shape[:3], self.parts, -1, 4)
        stages = words.transpose(3, 1, 0, 5, 2, 4).reshape(self.stages, 1, self.channels, 4, -1)  # lane, tap and chunk
        return np.stack([in_blocks(stage, padded_columns(self.channels)) for stage in stages])


def applies(problem: Problem, target: Target) -> bool:
    window = problem.window
    suits = problem.math is Math.HALF and problem.input.channels >= 16 and 1 < window.taps <= 49
    return target.wgmma and suits and window.y.stride == window.x.stride == 1 and bool(options(problem, target))


def options(problem: Problem, target: Target) -> list[HaloTile]:
    sizes = [(32, 2), (32, 4), (64, 2), (64, 3), (64, 4), (128, 2), (128, 3)]
    tiles = (pipeline(problem).fitted(target, *size) for size in sizes if size[0] <= problem.columns)
    return [tile for tile in tiles if tile]


def defaults(problem: Problem, target: Target) -> list[tuple[int, HaloTile]]:
    return [(1, options(problem, target)[-1])]


def arranged_filters(problem: Problem) -> Array:
    return pipeline(problem).arranged(filters(problem.layer))


def pipeline(problem: Problem) -> Pipeline:
    """A shallow stage is a whole line of the filter."""
    image, wide = problem.input, problem.window.x.size
    slices = even_slices(image, 4)
    stage_taps = wide if slices * wide <= 6 else 1
    return Pipeline(image, problem.window, problem.layer.channels, slices, stage_taps, problem.window_rows)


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
    """Wide enough for a tile wherever it may begin."""
    image, (y, x), rows, corners = pipeline.image, pipeline.window, 64 * teams, _corners(pipeline)
    firsts = np.arange(0, corners.size, math.gcd(corners.size, rows))
    images = np.arange(ceil_div(firsts[-1] + rows, corners.size))
    corners = (images[:, None] * image.pixels + corners).ravel()
    lowest, highest = np.minimum.accumulate(corners[::-1])[::-1], np.maximum.accumulate(corners)
    behind, ahead = int((corners - lowest)[firsts].max()), int((highest[firsts + rows - 1] - corners[firsts]).max())
    span = behind + ahead + (x.size - 1) * x.dilation + 1
    line = min(span, y.dilation * image.width)
    return HaloShape(pipeline.slices, pipeline.stage_taps, behind, line, (y.size - 1) * line + span)

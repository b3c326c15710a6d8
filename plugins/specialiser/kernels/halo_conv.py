"""plugins/cuda/kernels/halo_conv.cuh, for float convolutions in half precision on sm_90."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from bnnrt.core.layers import Array, Port, Window, ceil_div, round_up
from bnnrt.core.packing import filters
from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, product_layer, specialised
from bnnrt.plugins.specialiser.problems.operands import in_blocks
from bnnrt.plugins.specialiser.problems.product import Math, Problem
from bnnrt.plugins.specialiser.target import Target


@dataclass(frozen=True)
class HaloShape:
    slices: int  # of a pixel, in one part of its channels
    stage_taps: int
    behind: int  # pixels held before the first row's window
    line: int  # pixels held for each line of the filter
    pixels: int

    @property
    def nbytes(self) -> int:
        return self.pixels * (32 * self.slices + 16)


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

    def shared_bytes(self, problem: Problem) -> int:
        shape, table = _shape(problem, self.teams), 4 * self.columns * max(1, len(problem.layer.table))
        stage = 32 * self.columns * shape.slices * shape.stage_taps
        return round_up(256 + table + self.filter_slots * (stage + 16) + self.halo_slots * (shape.nbytes + 16) + 8, 128)

    def kernel(self, problem: Problem, target: Target) -> Kernel:
        block = BlockShape(128 * (self.teams + 1), target.unit, self.shared_bytes(problem), self.blocks_per_sm, 1 + self.paired)
        across = ceil_div(problem.layer.channels, self.columns)
        grid = Grid(problem.rows, 64 * self.teams * block.cluster, across * block.cluster, persistent=True)
        layer = product_layer(problem, target)
        return specialised("HaloConv", block, grid, Layer=layer, Shape=_shape(problem, self.teams), Tile=self)


def applies(problem: Problem, target: Target) -> bool:
    window = problem.window
    suits = problem.math is Math.HALF and problem.input.channels >= 16 and 1 < window.taps <= 49
    return target.wgmma and suits and window.y.stride == window.x.stride == 1 and bool(fitted(problem, target, 32, 2))


def fitted(problem: Problem, target: Target, columns: int, teams: int, halos: int = 2, blocks: int = 1) -> HaloTile | None:
    """With as many filters as there is room for."""
    shape = _shape(problem, teams)
    stages = _parts(problem) * problem.window.taps // shape.stage_taps
    tiles = (HaloTile(columns, teams, halos, slots, blocks_per_sm=blocks) for slots in (stages, *range(min(stages, 24), 2, -1)))
    return next((tile for tile in tiles if tile.shared_bytes(problem) <= (target.shared_bytes + 1024) // blocks - 1024), None)


def options(problem: Problem, target: Target) -> list[HaloTile]:
    sizes = [(32, 2), (32, 4), (64, 2), (64, 3), (64, 4), (128, 2), (128, 3)]
    tiles = (fitted(problem, target, *size) for size in sizes if size[0] <= problem.columns)
    return [tile for tile in tiles if tile]


def defaults(problem: Problem, target: Target) -> list[tuple[int, HaloTile]]:
    return [(1, options(problem, target)[-1])]


def arranged_filters(problem: Problem) -> Array:
    """For each stage, a matrix as `operands.arranged_filters` lays it out, with K in the order of the channels."""
    shape, parts, channels = _shape(problem, 1), _parts(problem), problem.layer.channels
    halves = filters(problem.layer).astype(np.float16)
    halves = np.pad(halves, [(0, 0)] * 3 + [(0, 16 * shape.slices * parts - halves.shape[3])])
    words = np.ascontiguousarray(halves).view(np.int32).reshape(channels, -1, shape.stage_taps, parts, 2 * shape.slices, 4)
    by_stage = words.transpose(3, 1, 0, 5, 2, 4)  # part, stage, channel, lane, tap, chunk
    stages = by_stage.reshape(-1, 1, channels, 4, 2 * shape.slices * shape.stage_taps)
    return np.stack([in_blocks(stage, problem.columns) for stage in stages])


def _parts(problem: Problem) -> int:
    return ceil_div(problem.input.channels, 64)


def _shape(problem: Problem, teams: int) -> HaloShape:
    image, (y, x) = problem.input, problem.window
    slices = ceil_div(image.channels, 16 * _parts(problem))
    behind, ahead = _reach(image, problem.window, problem.window_rows, 64 * teams)
    span = behind + ahead + (x.size - 1) * x.dilation + 1
    line = min(span, y.dilation * image.width)
    return HaloShape(slices, x.size if slices * x.size <= 6 else 1, behind, line, (y.size - 1) * line + span)


@functools.cache
def _reach(image: Port, window: Window, window_rows: bool, rows: int) -> tuple[int, int]:
    """How many pixels before and after its first row's window the other windows of a tile may begin."""
    height, width = window.outputs(image.height, image.width)
    corners = np.arange(height)[:, None] * image.width + np.arange(width)
    if window_rows:
        corners = corners[: height // 2 * 2, : width // 2 * 2].reshape(height // 2, 2, -1, 2).swapaxes(1, 2)
    firsts = np.arange(0, corners.size, math.gcd(corners.size, rows))
    images = np.arange(ceil_div(firsts[-1] + rows, corners.size))
    corners = (images[:, None] * image.pixels + corners.ravel()).ravel()
    lowest, highest = np.minimum.accumulate(corners[::-1])[::-1], np.maximum.accumulate(corners)
    return int((corners - lowest)[firsts].max()), int((highest[firsts + rows - 1] - corners[firsts]).max())

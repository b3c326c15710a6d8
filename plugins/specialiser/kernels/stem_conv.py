"""A strided first layer alone or with its max-pool: stem_conv.cuh, pooled_stem.cuh and sample_range.cuh."""

from dataclasses import dataclass, replace

import numpy as np

from bnnrt.core.expressions import varies
from bnnrt.core.layers import Encoding, Layer, Op, Port, Slide, Step, Window, ceil_div, round_up
from bnnrt.core.packing import filters
from bnnrt.plugins.specialiser import kernels
from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, specialised
from bnnrt.plugins.specialiser.kernels.pointwise import pointwise_layer
from bnnrt.plugins.specialiser.problems.product import Math, Problem, Raster, even_stage
from bnnrt.plugins.specialiser.target import Target

RANGES = Port(Encoding.FLOAT32, 32)  # the largest magnitude in each part of a sample
_DEEP_SLICES = 24  # past these, the products take longer than the staging
_MOST_HELD_SLICES = 11
_WIDEST_STRIP = 112  # two teams' pixels under a pool, whose windows reach two more on either side
_SMALLEST_SHARED = 64 << 10  # the filters' order depends on this kernel, so it must serve every GPU or none


class Paired(Problem):
    """The convolution on a staged band: its pixels are pairs of halves, and a quad's lanes take neighbouring ones."""

    vector = 2
    lanes_along_x = True
    flat = False
    math = Math.HALF


class SplitPaired(Paired):
    """The same, with two halves for each float32."""

    filter_parts = 2


class PixelsPaired(SplitPaired):
    """Only the filters are split, since one half holds a pixel."""

    parts = 1


@dataclass(frozen=True)
class RangeLayer:
    input: Port


@dataclass(frozen=True)
class StagedLayer(kernels.GatheredLayer):
    margin: int
    origin: int
    stage_slices: int
    bands: int  # of an image, in all its strips
    strips: int
    strip: int  # output pixels
    lead: int  # those before its own that a strip computes
    raster: Raster  # of a band
    rising: bool  # the layer's steps never reverse the order of two values


@dataclass(frozen=True)
class StemTile:
    columns: int
    teams: int
    lines: int  # of the result in a band
    blocks_per_sm: int
    holds_filters: bool = False  # in registers, for `mma.sync`

    def shared_bytes(self, problem: Problem) -> int:
        return _shared_bytes(problem, paired(problem, self.lines), self.columns)

    def kernel(self, problem: Problem, target: Target, pool: Layer | None = None) -> Kernel:
        tile, last = (replace(self, lines=self.lines // 2), pool) if pool else (self, problem.layer)
        staged = staged_layer(problem, target, self.lines, ceil_div(last.extent[0], tile.lines), pool)
        block = BlockShape(128 * self.teams, target.unit, self.shared_bytes(problem), self.blocks_per_sm)
        grid = Grid(staged.bands, 1, ceil_div(last.channels, self.columns), persistent=True)
        layer = kernels.product_layer(problem, target)
        if pool is None:
            return specialised("StemConv", block, grid, Layer=layer, Staged=staged, Tile=tile)
        structs = {"Layer": layer, "Staged": staged, "Pool": pointwise_layer(pool), "Tile": tile}
        return specialised("PooledStem", block, grid, "FusedArguments<2>", **structs)


def staged_layer(problem: Problem, target: Target, lines: int, bands: int, pool: Layer | None = None) -> StagedLayer:
    band, strips, strip, lead = paired(problem, lines), 1, problem.layer.extent[1], 0
    if _goes_in_strips(problem):
        width = 2 * pool.extent[1] if pool else strip
        strips, lead = ceil_div(width, _WIDEST_STRIP), 2 * bool(pool)
        strip = round_up(ceil_div(width, strips), 2)
    stage_slices = even_stage(band, 11 if band.filter_parts == 1 else 4)
    gathered = vars(kernels.gathered_layer(band, target))
    gathered |= {"margin": margin(problem), "origin": origin(problem), "strips": strips, "strip": strip, "lead": lead}
    gathered |= {"raster": Raster.of(lines, strip, problem.window_rows)}
    return StagedLayer(**gathered, stage_slices=stage_slices, bands=bands * strips, rising=rises(problem.layer))


def applies(problem: Problem) -> bool:
    """A small filter that begins a residual stream is left for a rolling block, which need not store its values."""
    if problem.layer.values and problem.layer.bits and problem.window.taps <= 9:
        return False
    image, (y, x) = problem.input, problem.window
    planes = (problem.layer.reads_uint8 or not image.channels_last) and image.channels <= 4 and not varies(*x)
    strided = x.stride % 2 == 0 and x.size > x.stride and y.dilation == x.dilation == 1
    half = problem.math is Math.HALF or splits(problem)
    return half and planes and strided and StemTile(32, 2, 3, 1).shared_bytes(problem) <= _SMALLEST_SHARED


def _goes_in_strips(problem: Problem) -> bool:
    width = problem.layer.extent[1]
    return varies(width) or (
        width > _WIDEST_STRIP and _shared_bytes(problem, _paired(problem, 3, width), 32) > _SMALLEST_SHARED
    )


def _shared_bytes(problem: Problem, band: Paired, columns: int) -> int:
    constants = columns * (band.column_bytes + 4 * max(1, len(problem.layer.table)))
    return constants + round_up(band.parts * band.input.nbytes + 8, 16)


def splits(problem: Problem) -> bool:
    """Whether three products of halves are worth finding each sample's range, in place of six of bfloat16."""
    return problem.filter_parts == 3 and problem.input.encoding is Encoding.FLOAT32 and problem.layer.fan_in > 64


def sample_range(image: Port) -> Kernel:
    return specialised("SampleRange", BlockShape(256), Grid(RANGES.channels, 1), Layer=RangeLayer(image))


def rises(layer: Layer) -> bool:
    slopes = (rows for step, rows in layer.epilogue() if step in (Step.SCALE, Step.PRELU))
    return all((rows >= 0).all() for rows in slopes) and not any(step.is_curve for step in layer.steps)


def margin(problem: Problem) -> int:
    """Zeros before each staged line: its padding, in whole stores."""
    return round_up(problem.window.x.before, 4)


def origin(problem: Problem) -> int:
    """Where the first window starts in a staged line. After odd padding it starts a pixel early, with a zero weight."""
    return margin(problem) - round_up(problem.window.x.before, 2)


def paired(problem: Problem, lines: int = 1) -> Paired:
    return _paired(problem, lines, _WIDEST_STRIP + 4 if _goes_in_strips(problem) else problem.layer.extent[1])


def _paired(problem: Problem, lines: int, outputs: int) -> Paired:
    layer, image, (y, x) = problem.layer, problem.input, problem.window
    early = x.before % 2
    size, weights = round_up(early + x.size, 2), filters(layer).astype(np.float32)
    weights = np.pad(weights.swapaxes(2, 3), [(0, 0)] * 3 + [(early, size - early - x.size)])
    width = round_up(origin(problem) + (outputs - 1) * x.stride + size, 4)
    band = Port(Encoding.FLOAT16, 2, ((lines - 1) * y.stride + y.size) * image.channels, width // 2)
    window = Window(Slide(y.size * image.channels, y.stride * image.channels), Slide(size // 2, x.stride // 2))
    weights = weights.reshape(layer.channels, window.y.size, window.x.size, 2)
    kind = SplitPaired if splits(problem) else PixelsPaired if problem.filter_parts == 2 else Paired
    weights = weights * 2**14 if splits(problem) else weights
    return kind(Layer(Op.DIRECT_CONV, (band,), layer.channels, window, weights=weights), problem.precision)


def holding(problem: Problem, target: Target) -> StemTile | None:
    """Under a pool. `mma.sync` is bound by its loads of the filters, unless registers hold 32 of them."""
    band = paired(problem)
    if target.wgmma or band.slices * band.filter_parts > _MOST_HELD_SLICES or band.parts > 1:
        return None
    tiles = (StemTile(32, 1, lines + 1, 3, holds_filters=True) for lines in range(16, 6, -2))
    return next((tile for tile in tiles if 3 * (tile.shared_bytes(problem) + 1024) <= target.shared_bytes + 1024), None)


def options(problem: Problem, shared_bytes: int, pooled: bool = False) -> list[StemTile]:
    """Best first: tall bands whose tiles the teams share evenly. A multiprocessor has two blocks, so that one stages
    while the other multiplies, unless the filters are deep enough to be worth sharing among four teams. Under a pool,
    a band of pooled lines has twice as many and one more."""
    height, width = map(int, problem.layer.extent)
    width = ceil_div(width, ceil_div(width, _WIDEST_STRIP)) if _goes_in_strips(problem) else width

    def busy(tile: StemTile) -> float:
        if pooled:
            return height / (ceil_div(height, tile.lines - 1) * tile.lines)
        rows = ceil_div(height, tile.lines) * round_up(tile.lines * width, 64 * tile.teams)
        return height * width / rows * tile.lines / (tile.lines + 1)

    shapes = [(64, 2, 2), (64, 2, 1), (32, 2, 2), (32, 2, 1)]
    if paired(problem).slices > _DEEP_SLICES and not pooled:
        shapes.insert(0, (64, 4, 1))
    for columns, teams, blocks in shapes:
        heights = range(2, 17 if pooled or blocks == 1 else 9, 2)
        bands = (StemTile(min(columns, problem.columns), teams, lines + pooled, blocks) for lines in heights)
        if fitting := [tile for tile in bands if blocks * (tile.shared_bytes(problem) + 1024) <= shared_bytes + 1024]:
            return sorted(fitting, key=busy, reverse=True)
    raise AssertionError("`applies` has seen the smallest one fit")

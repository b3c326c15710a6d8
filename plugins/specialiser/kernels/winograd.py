"""Winograd's kernels, in plugins/cuda/kernels: winograd_fused.cuh, and for F(4×4) winograd_transform.cuh and
winograd_products.cuh. A layer's shape leaves each of them one tile."""

import math
from dataclasses import dataclass, replace
from typing import Any

from bnnrt.core.layers import Encoding, Form, Layer, Op, Port, Step, Window, ceil_div
from bnnrt.plugins.specialiser.kernels import BlockShape, EpilogueLayer, Grid, Kernel, epilogue_layer, specialised
from bnnrt.plugins.specialiser.problems.cook_toom import Axis
from bnnrt.plugins.specialiser.problems.product import Math
from bnnrt.plugins.specialiser.problems.winograd import Winograd
from bnnrt.plugins.specialiser.target import Precision, Target

_UNREAD = vars(epilogue_layer(Layer(Op.POINTWISE, (Port(Encoding.FLOAT32, 1),), 1)))  # where no layer ends


@dataclass(frozen=True)
class WinogradLayer(EpilogueLayer):
    input: Port
    window: Window
    y: Axis
    x: Axis
    math: Math
    filter_columns: int


@dataclass(frozen=True)
class DomainLayer:
    math: Math
    tiles: int
    slabs: int
    product_slabs: int
    filter_columns: int


@dataclass(frozen=True)
class TransformLayer(EpilogueLayer):
    math: Math
    axis: Axis
    ends: bool
    begins: bool
    image: Port
    top: int
    left: int
    next_tiles_y: int
    next_tiles_x: int


@dataclass(frozen=True)
class DomainTile:
    columns: int
    teams: int
    stage_slices: int

    def shared_bytes(self, problem: Winograd) -> int:
        return self.columns * 32 * problem.slabs * problem.parts + 16


@dataclass(frozen=True)
class PatchTile:
    tiles_y: int
    tiles_x: int
    slabs: int
    threads: int
    blocks_per_sm: int


def fits(form: Form, image: Port, precision: Precision, target: Target) -> bool:
    """F(4×4) keeps 32 or more of a point's filters in shared memory."""
    problem = Winograd(Layer(Op.WINOGRAD_CONV, (image,), 32), precision)
    return form is not Form.F4X4 or DomainTile(32, 1, 1).shared_bytes(problem) <= target.shared_bytes


def stays_in_domain(layer: Layer, following: Layer) -> bool:
    in_a_row = layer.form is following.form is Form.F4X4 and layer.values == following.inputs[0]
    return in_a_row and all(slide.before <= 2 for slide in following.window)


def multiplies_in_place(problem: Winograd, target: Target) -> bool:
    """Where one team reads the whole of a row, and writes as much."""
    return problem.slabs == problem.product_slabs and problem.layer.channels <= choose_products(problem, target).columns


def transforms_in_place(ending: Winograd, beginning: Winograd, target: Target) -> bool:
    """Where one block reads the whole of an image's slab, and writes as much."""
    patch = choose_patch(ending, ending.tiles, ending.product_slabs, target, joins=True)
    return ending.tiles == beginning.tiles == (patch.tiles_y, patch.tiles_x) and ending.product_slabs == beginning.slabs


def fused(problem: Winograd, target: Target) -> Kernel:
    layer, (_, x) = problem.layer, problem.axes
    groups = 1 if problem.points == 16 else 4 if problem.points == 4 and layer.channels > 64 else 2
    threads = 32 * problem.points * groups
    rows = threads // 8
    shared = problem.points * max((rows + x.taps - 1) * problem.slab_bytes, 16 * 4 * (32 * groups + 4))
    grid = Grid(math.prod(problem.tiles), rows - (x.taps - 1), ceil_div(layer.channels, 32 * groups))
    return specialised("WinogradFused", BlockShape(threads, target.unit, shared), grid, Layer=winograd_layer(problem))


def winograd_layer(problem: Winograd) -> WinogradLayer:
    layer, (y, x) = problem.layer, problem.axes
    return WinogradLayer(
        **_epilogue(layer),
        input=layer.inputs[0],
        window=layer.window,
        y=y,
        x=x,
        math=problem.math,
        filter_columns=problem.columns,
    )


def choose_products(problem: Winograd, target: Target) -> DomainTile:
    half = problem.math is Math.HALF
    stage_slices = next(slices for slices in range(8 if half else 4, 0, -1) if problem.slabs % slices == 0)
    widest = 64 if not half else 256 if target.wgmma and problem.columns % 256 == 0 else 128
    allowed = (columns for columns in (256, 128, 64, 32) if columns <= min(widest, problem.columns))
    options = (DomainTile(columns, 2 if columns == 256 else 3, stage_slices) for columns in allowed)
    return next(tile for tile in options if tile.shared_bytes(problem) <= target.shared_bytes)


def products(problem: Winograd, target: Target) -> Kernel:
    tile, tiles = choose_products(problem, target), math.prod(problem.tiles)
    layer = DomainLayer(problem.math, tiles, problem.slabs, problem.product_slabs, problem.columns)
    block = BlockShape(128 * tile.teams, target.unit, tile.shared_bytes(problem))
    # At least a block for each point, however few its rows.
    grid = Grid(problem.points * tiles, min(64, tiles), ceil_div(problem.layer.channels, tile.columns), persistent=True)
    return specialised("WinogradProducts", block, grid, Layer=layer, Tile=tile)


def choose_patch(problem: Winograd, tiles: tuple[int, ...], slabs: int, target: Target, joins: bool) -> PatchTile:
    """Between two layers a whole image, where that fits, needs no tiles from its neighbours. Otherwise about 28 tiles
    and slabs to a block keep the most blocks in flight."""
    whole = 7 if target.shared_bytes > 72 << 10 else 6
    high, wide = (ceil_div(count, ceil_div(count, 5 if count > whole else whole)) for count in tiles)
    if not joins and high * wide > 32:
        high = 2
    deep = next((deep for deep in (4, 2) if deep <= slabs and deep * high * wide <= 32), 1)
    threads = 32 * ceil_div(deep * high * wide, 4)
    resident = 640 if problem.math is not Math.HALF else 850 if joins else 900  # threads whose registers an SM has
    return PatchTile(high, wide, deep, threads, max(1, resident // threads))


def transform(ending: Winograd | None, beginning: Winograd | None, target: Target, stores: bool = True) -> Kernel:
    """Out of one layer's domain, into the next one's, or both."""
    problem = ending or beginning
    assert problem
    layer = _transform_layer(problem, bool(ending), beginning, stores)
    tiles = tuple(map(max, problem.tiles, (layer.next_tiles_y, layer.next_tiles_x)))
    slabs = problem.product_slabs if ending else problem.slabs
    tile, halo = choose_patch(problem, tiles, slabs, target, layer.ends and layer.begins), 2 * layer.begins
    shared = 80 * tile.slabs * (4 * tile.tiles_y + halo) * (4 * tile.tiles_x + halo)
    block = BlockShape(tile.threads, shared_bytes=shared, blocks_per_sm=tile.blocks_per_sm)
    blocks = ceil_div(tiles[0], tile.tiles_y) * ceil_div(tiles[1], tile.tiles_x) * ceil_div(slabs, tile.slabs)
    return specialised("WinogradTransform", block, Grid(blocks, 1), Layer=layer, Tile=tile)


def _transform_layer(problem: Winograd, ends: bool, beginning: Winograd | None, stores: bool) -> TransformLayer:
    layer, image = problem.layer, problem.layer.inputs[0]
    if ends:
        image = layer.values or Port(image.encoding, layer.channels, *layer.extent)
    epilogue = _epilogue(layer if stores else replace(layer, values=None)) if ends else _UNREAD
    top, left = (slide.before for slide in beginning.layer.window) if beginning else (0, 0)
    next_tiles = beginning.tiles if beginning else (0, 0)
    return TransformLayer(
        **epilogue,
        math=problem.math,
        axis=problem.axes[0],
        ends=ends,
        begins=bool(beginning),
        image=image,
        top=top,
        left=left,
        next_tiles_y=next_tiles[0],
        next_tiles_x=next_tiles[1],
    )


def _epilogue(layer: Layer) -> dict[str, Any]:
    """With the step that `Winograd.rescaled` adds."""
    return vars(epilogue_layer(replace(layer, steps=(Step.SCALE, *layer.steps))))

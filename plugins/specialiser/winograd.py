"""A WinogradConv as its kernels see it: transformed filters, tiles, and the kernels' configurations."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from bnnrt.layers import Array, Form, Layer, Op, Port, Step, ceil_div
from bnnrt.packing import filters
from bnnrt.plugins.specialiser import cook_toom, operands
from bnnrt.plugins.specialiser.kernels import Kernel, epilogue
from bnnrt.plugins.specialiser.problem import Math, padded_columns
from bnnrt.plugins.specialiser.source import instantiate
from bnnrt.plugins.specialiser.target import Precision, Target

_SLAB = 16


@dataclass(frozen=True)
class Winograd:
    layer: Layer
    precision: Precision

    @cached_property
    def axes(self) -> tuple[cook_toom.Axis, cook_toom.Axis]:
        assert self.layer.form
        return cook_toom.axes(self.layer.form)

    @property
    def math(self) -> Math:
        return Math.HALF if self.precision is Precision.FP16 else Math.BFLOAT

    @property
    def parts(self) -> int:
        return 1 if self.math is Math.HALF else 3

    @property
    def slab_bytes(self) -> int:
        return _SLAB * (2 if self.math is Math.HALF else 4)

    @property
    def points(self) -> int:
        return self.axes[0].points * self.axes[1].points

    @property
    def slabs(self) -> int:
        return ceil_div(self.layer.inputs[0].channels, _SLAB)

    @property
    def product_slabs(self) -> int:
        return 2 * ceil_div(self.layer.channels, 32)

    @property
    def columns(self) -> int:
        return padded_columns(max(64, self.layer.channels))

    @property
    def tiles(self) -> tuple[int, int]:
        (y, x), (height, width) = self.axes, self.layer.extent
        return ceil_div(height, y.outputs), ceil_div(width, x.outputs) + x.taps - 1

    @property
    def input_bytes(self) -> int:
        """Of a sample in the domain."""
        return math.prod(self.tiles) * self.points * self.slabs * self.slab_bytes

    @property
    def product_bytes(self) -> int:
        return math.prod(self.tiles) * self.points * self.product_slabs * self.slab_bytes

    @property
    def rescaled(self) -> Layer:
        """The layer whose epilogue first undoes the filters' scaling."""
        layer = self.layer
        table = np.vstack([self._transformed[1], layer.table.reshape(-1, layer.channels)]).astype(np.float32)
        return replace(layer, steps=(Step.SCALE, *layer.steps), table=table)

    def arranged_filters(self) -> Array:
        """For each point, a matrix as `operands.arranged_filters` lays it out, with a step for each tap and slab."""
        u = np.pad(self._transformed[0], [(0, 0)] * 3 + [(0, -self.layer.inputs[0].channels % _SLAB)])
        lanes = u.reshape(self.points, self.layer.channels, -1, 4, 4).swapaxes(2, 3)
        parts = np.stack(operands.float_parts(lanes.reshape(*lanes.shape[:3], -1), self.math, self.parts), axis=1)
        return np.stack(
            [operands.in_blocks(words, self.columns) for words in np.ascontiguousarray(parts).view(np.int32)]
        )

    @cached_property
    def _transformed(self) -> tuple[Array, Array]:
        """[point, channel, tap, input channel], and the power of two that each channel has been divided by."""
        y, x = map(cook_toom.filter_transform, self.axes)
        u = np.einsum("pi,qtj,nijc->pqntc", y[:, 0], x, filters(self.layer).astype(np.float64), optimize=True)
        u = u.reshape(-1, *u.shape[2:])
        scales = 2.0 ** np.frexp(np.abs(u).sum((2, 3)).max(0))[1].clip(-126, 127)
        return u / scales[:, None, None], scales


@dataclass(frozen=True)
class Products:
    """The configuration of winograd_products.cuh."""

    columns: int
    teams: int
    stage_steps: int

    def shared_bytes(self, problem: Winograd) -> int:
        return self.columns * 32 * problem.slabs * problem.parts + 16


@dataclass(frozen=True)
class Patch:
    """The configuration of winograd_transform.cuh."""

    tiles_y: int
    tiles_x: int
    slabs: int
    threads: int
    blocks_per_sm: int


def fits(form: Form, image: Port, precision: Precision, target: Target) -> bool:
    """F(4×4) keeps 32 or more of a point's filters in shared memory."""
    problem = Winograd(Layer(Op.WINOGRAD_CONV, (image,), 32), precision)
    return form is not Form.F4X4 or Products(32, 1, 1).shared_bytes(problem) <= target.shared_bytes


def stays_in_domain(layer: Layer, following: Layer) -> bool:
    near = all(slide.before <= 2 for slide in following.window)
    return layer.form is following.form is Form.F4X4 and layer.values == following.inputs[0] and near


def multiplies_in_place(problem: Winograd, target: Target) -> bool:
    """Where one team reads the whole of a row, and writes as much."""
    return problem.slabs == problem.product_slabs and problem.layer.channels <= choose_products(problem, target).columns


def transforms_in_place(ending: Winograd, beginning: Winograd, target: Target) -> bool:
    """Where one block reads the whole of an image's slab, and writes as much."""
    patch = choose_patch(ending, ending.tiles, ending.product_slabs, target, joins=True)
    return ending.tiles == beginning.tiles == (patch.tiles_y, patch.tiles_x) and ending.product_slabs == beginning.slabs


def fused(problem: Winograd, target: Target) -> Kernel:
    layer, (y, x) = problem.layer, problem.axes
    groups = 1 if problem.points == 16 else 4 if problem.points == 4 and layer.channels > 64 else 2
    threads = 32 * problem.points * groups
    rows = threads // 8
    shared = problem.points * max((rows + x.taps - 1) * problem.slab_bytes, 16 * 4 * (32 * groups + 4))
    constants = epilogue(problem.rescaled) | {"input": layer.inputs[0], "window": layer.window, "y": y, "x": x}
    constants |= {"math": problem.math, "filter_columns": problem.columns}
    tile = {"groups": groups, "shared_bytes": shared, "unit": target.unit}
    source = instantiate("winograd_fused.cuh", "WinogradFused", {"L": constants, "T": tile}, (threads, 1))
    return Kernel(
        source, threads, math.prod(problem.tiles), rows - (x.taps - 1), ceil_div(layer.channels, 32 * groups), shared
    )


def choose_products(problem: Winograd, target: Target) -> Products:
    half = problem.math is Math.HALF
    stage_steps = next(steps for steps in range(8 if half else 4, 0, -1) if problem.slabs % steps == 0)
    widest = 64 if not half else 256 if target.wgmma and problem.columns % 256 == 0 else 128
    options = (Products(columns, 2 if columns == 256 else 3, stage_steps) for columns in (256, 128, 64, 32))
    return next(
        tile
        for tile in options
        if tile.columns <= min(widest, problem.columns) and tile.shared_bytes(problem) <= target.shared_bytes
    )


def products(problem: Winograd, target: Target) -> Kernel:
    tile, tiles = choose_products(problem, target), math.prod(problem.tiles)
    threads, shared = 128 * tile.teams, tile.shared_bytes(problem)
    constants = {"math": problem.math, "tiles": tiles, "slabs": problem.slabs, "product_slabs": problem.product_slabs}
    structs = {
        "L": constants | {"filter_columns": problem.columns},
        "T": asdict(tile) | {"shared_bytes": shared, "unit": target.unit},
    }
    source = instantiate("winograd_products.cuh", "WinogradProducts", structs, (threads, 1))
    across = ceil_div(problem.layer.channels, tile.columns)
    # At least a block for each point, however few its rows.
    return Kernel(source, threads, problem.points * tiles, min(64, tiles), across, shared, blocks_per_sm=1)


def choose_patch(problem: Winograd, tiles: tuple[int, ...], slabs: int, target: Target, joins: bool) -> Patch:
    """Between two layers a whole image, where that fits, needs no tiles from its neighbours. Otherwise about 28 tiles
    and slabs to a block keep the most blocks in flight."""
    whole = 7 if target.shared_bytes > 72 << 10 else 6
    high, wide = (ceil_div(count, ceil_div(count, 5 if count > whole else whole)) for count in tiles)
    if not joins and high * wide > 32:
        high = 2
    deep = next((deep for deep in (4, 2) if deep <= slabs and deep * high * wide <= 32), 1)
    threads = 32 * ceil_div(deep * high * wide, 4)
    resident = 640 if problem.math is not Math.HALF else 850 if joins else 900  # threads whose registers an SM has
    return Patch(high, wide, deep, threads, max(1, resident // threads))


def transform(ending: Winograd | None, beginning: Winograd | None, target: Target, stores: bool = True) -> Kernel:
    """Out of one layer's domain, into the next one's, or both."""
    problem = ending or beginning
    assert problem
    image = problem.layer.inputs[0]
    constants: dict[str, object] = {
        "math": problem.math,
        "axis": problem.axes[0],
        "ends": bool(ending),
        "begins": bool(beginning),
    }
    if ending:
        height, width = ending.layer.extent
        image = ending.layer.values or image._replace(
            channels=ending.layer.channels, height=height, width=width, channels_last=True
        )
        constants |= epilogue(ending.rescaled if stores else replace(ending.rescaled, values=None))
    top, left = (slide.before for slide in beginning.layer.window) if beginning else (0, 0)
    next_tiles = beginning.tiles if beginning else (0, 0)
    constants |= {
        "image": image,
        "top": top,
        "left": left,
        "next_tiles_y": next_tiles[0],
        "next_tiles_x": next_tiles[1],
    }

    tiles, slabs = tuple(map(max, problem.tiles, next_tiles)), ending.product_slabs if ending else problem.slabs
    tile, halo = choose_patch(problem, tiles, slabs, target, bool(ending and beginning)), 2 * bool(beginning)
    shared = 80 * tile.slabs * (4 * tile.tiles_y + halo) * (4 * tile.tiles_x + halo)
    structs = {"L": constants, "T": asdict(tile) | {"shared_bytes": shared}}
    source = instantiate("winograd_transform.cuh", "WinogradTransform", structs, (tile.threads, tile.blocks_per_sm))
    blocks = ceil_div(tiles[0], tile.tiles_y) * ceil_div(tiles[1], tile.tiles_x) * ceil_div(slabs, tile.slabs)
    return Kernel(source, tile.threads, blocks, 1, shared_bytes=shared)

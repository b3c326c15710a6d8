"""One module for each kernel family, and here what they share.

A dataclass that is handed to CUDA becomes a struct of constants, which must satisfy the concept of the same name in
plugins/cuda.
"""

import enum
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnnrt.core.expressions import maximum
from bnnrt.core.layers import UNIT_WINDOW, Border, Layer, Port, Reduce, Window, ceil_div
from bnnrt.plugins.specialiser.problems.operands import pools
from bnnrt.plugins.specialiser.problems.planes import Gains, Term
from bnnrt.plugins.specialiser.problems.product import Interior, Losses, Math, Problem, Raster, padded_columns
from bnnrt.plugins.specialiser.program import NULL, Launch, Pointer
from bnnrt.plugins.specialiser.source import instantiate, sizes_in
from bnnrt.plugins.specialiser.target import Target, Unit

MAX_INDEX = 2**31 - 1
MAX_LAYERS = 8  # of one launch: the executor's limit on its pointers


class Source(NamedTuple):
    """`Source` in plugins/cuda/layer.cuh."""

    port: Port | None = None
    first: int = 0
    span: int = 0
    window: Window = UNIT_WINDOW
    reduce: Reduce = Reduce.MAX
    read_once: bool = False
    border: Border = Border.CONSTANT


class Centring(NamedTuple):
    """`Centring` in plugins/cuda/mainloop/pixels.cuh."""

    inside: int = 0
    outside: int = 0


class Buffers(NamedTuple):
    """`Buffers` in plugins/cuda/layer.cuh."""

    filters: Pointer = NULL
    offsets: Pointer = NULL
    table: Pointer = NULL
    masks: Pointer = NULL
    values: Pointer = NULL
    bits: Pointer = NULL
    transformed: Pointer = NULL
    shortcut: Pointer = NULL
    inputs: tuple[Pointer, ...] = ()
    gate: Pointer = NULL

    def pointers(self) -> tuple[Pointer, ...]:
        either = self.transformed if self.offsets == NULL else self.offsets
        return self.filters, either, *self[2:6], self.gate, self.shortcut, *self.inputs


class Step(enum.Enum):
    """Closes a list of steps, since C++ has no empty arrays."""

    END = enum.auto()


@dataclass(frozen=True)
class Kernel:
    """grid.x is `batch * items / items_per_block`, or at most what keeps `blocks_per_sm` blocks on each SM."""

    source: str
    threads: int
    items: int
    items_per_block: int
    grid_y: int = 1
    shared_bytes: int = 0
    blocks_per_sm: int = 0
    min_batch: int = 1
    max_batch: int = MAX_INDEX
    sizes: tuple[int, ...] = ()  # of a general kernel

    def launch(self, number: int, pointers: tuple[Pointer, ...]) -> Launch:
        return Launch._make([number, *(getattr(self, name) for name in Launch._fields[1:-2]), pointers, self.sizes])


@dataclass(frozen=True)
class BlockShape:
    threads: int
    unit: Unit = Unit.WARP
    shared_bytes: int = 0
    blocks_per_sm: int = 1  # that must fit, which limits the registers
    cluster: int = 1


class Grid(NamedTuple):
    """See `Kernel`."""

    items: int
    items_per_block: int
    y: int = 1
    persistent: bool = False  # no more blocks than fit at once, each of which takes many items


def specialised(
    template: str, block: BlockShape, grid: Grid, arguments: str = "Arguments<1>", **structs: object
) -> Kernel:
    """The template's arguments are the block and then `structs`, in order and by those names."""
    header = re.sub(r"\B(?=[A-Z])", "_", template).lower() + ".cuh"
    constants = {name: vars(struct) for name, struct in ({"Block": block} | structs).items()}
    source = instantiate(header, template, constants, (block.threads, block.blocks_per_sm), arguments, block.cluster)
    most_blocks = block.blocks_per_sm if grid.persistent else 0
    return Kernel(source, block.threads, *grid[:3], block.shared_bytes, most_blocks, sizes=sizes_in(constants))


def from_batch(start: int, condition: int) -> int:
    """The first batch of a kernel that takes only the sizes that meet a condition."""
    return maximum(start, (1 - condition) * MAX_INDEX)


@dataclass(frozen=True)
class EpilogueLayer:
    channels: int
    columns: int
    height: int
    width: int
    steps: list[enum.Enum]
    shortcut: Source
    values: Port | None
    bits: Port | None
    gate: Port | None


@dataclass(frozen=True)
class GatheredLayer:
    input: Port
    window: Window
    math: Math
    filter_parts: int
    vector: int
    lanes_along_x: bool
    run: int
    centring: list[Centring]  # of a uint8 image: one for each channel, or one for all
    terms: list[Term]
    filter_planes: int


@dataclass(frozen=True)
class ProductLayer(GatheredLayer, EpilogueLayer):
    fused_pool: bool
    window_rows: bool
    pooled_values: Port | None
    pooled_by: Reduce
    narrow: bool
    integer_sign: bool
    interior_y: Interior | Losses
    interior_x: Interior | Losses
    slot_bytes: int  # of a tile's input, where that is staged in shared memory
    gains: Gains
    pools_sums: bool
    sums_strips: bool
    raster: Raster


def epilogue_layer(layer: Layer, problem: Problem | None = None) -> EpilogueLayer:
    shortcut = Source(*layer.shortcut or ())
    ports = layer.values, unpooled_bits(layer, problem) or layer.bits, layer.gate
    steps = [*layer.steps, Step.END]
    return EpilogueLayer(layer.channels, padded_columns(layer.channels), *layer.extent, steps, shortcut, *ports)


def eights(layer: Layer) -> int:
    """`kEights` in plugins/cuda/epilogue/steps.cuh."""
    return 4 * ceil_div(layer.channels, 32) if layer.bits else ceil_div(layer.channels, 8)


def gathered_layer(problem: Problem, target: Target) -> GatheredLayer:
    cells = problem.vector, problem.lanes_along_x, problem.axes[1], centring(problem.layer)
    math = problem.math_on(target)
    planes = problem.terms(math), problem.filter_planes
    return GatheredLayer(problem.input, problem.window, math, problem.filter_parts, *cells, *planes)


def centring(layer: Layer) -> list[Centring]:
    """From the centres and fills of passes/pixels.py."""
    if layer.zero_points is None or layer.op.is_binary:
        return [Centring()]
    assert layer.fills is not None, "the layer has not been centred"
    halves = np.column_stack([-layer.zero_points, layer.fills]).astype(np.float16)
    each = [Centring(*pair) for pair in halves.view(np.uint16).tolist()]
    return each if len(set(each)) > 1 else each[:1]


def product_layer(problem: Problem, target: Target, slot_bytes: int = 0) -> ProductLayer:
    return ProductLayer(
        **vars(epilogue_layer(problem.layer, problem)),
        **vars(gathered_layer(problem, target)),
        fused_pool=problem.fused_pool,
        window_rows=problem.window_rows,
        pooled_values=problem.pooled.port if problem.pooled else None,
        pooled_by=problem.pooled.reduce if problem.pooled else Reduce.MAX,
        narrow=problem.narrow,
        integer_sign=problem.integer_sign,
        interior_y=problem.interiors[0],
        interior_x=problem.interiors[1],
        slot_bytes=slot_bytes,
        sums_strips=problem.sums_strips,
        raster=problem.raster,
        pools_sums=problem.pools_sums,
        gains=problem.gains(problem.math_on(target)),
    )


def unpooled_bits(layer: Layer, problem: Problem | None = None) -> Port | None:
    """Where the layer's own kernel cannot pool its bits: what it writes instead, for `pool_bits` to read."""
    if not layer.bits or not pools(layer) or (problem and problem.fused_pool):
        return None
    height, width = layer.extent
    return layer.bits._replace(height=height, width=width)

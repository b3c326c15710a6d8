"""The kernels that one layer needs: their sources, their grids, and the buffers that they are passed."""

import enum
import itertools
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from bnnrt.layers import UNIT_WINDOW, Layer, Op, Port, Reduce, Window, ceil_div
from bnnrt.plugins.specialiser import stem, tiles
from bnnrt.plugins.specialiser.operands import pools
from bnnrt.plugins.specialiser.problem import Compacted, Math, Problem, padded_columns
from bnnrt.plugins.specialiser.program import NULL, Launch, Pointer
from bnnrt.plugins.specialiser.source import instantiate
from bnnrt.plugins.specialiser.target import Target

MAX_INDEX = 2**31 - 1
_THREADS = 256
_TILE: dict[str, object] = {"threads": _THREADS}


class Source(NamedTuple):
    """`Source` in plugins/cuda/layer.cuh."""

    port: Port | None = None
    first: int = 0
    span: int = 0
    window: Window = UNIT_WINDOW
    reduce: Reduce = Reduce.MAX
    read_once: bool = False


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

    def pointers(self) -> tuple[Pointer, ...]:
        return (*self[:-1], *self.inputs)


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

    def launch(self, number: int, pointers: tuple[Pointer, ...]) -> Launch:
        return Launch._make([number, *(getattr(self, name) for name in Launch._fields[1:-1]), pointers])


def unpooled_bits(layer: Layer, problem: Problem | None = None) -> Port | None:
    """Where the layer's own kernel cannot pool its bits: what it writes instead, for `pool_bits` to read."""
    if not layer.bits or not pools(layer) or (problem and problem.fused_pool):
        return None
    height, width = layer.extent
    return layer.bits._replace(height=height, width=width)


def products(problem: Problem, target: Target, choices: tiles.Choices) -> list[Kernel]:
    ends = [start - 1 for start, _ in choices[1:]] + [MAX_INDEX]
    return [
        replace(product(problem, target, tile), min_batch=start, max_batch=end)
        for (start, tile), end in zip(choices, ends, strict=True)
    ]


def product(problem: Problem, target: Target, tile: tiles.Tile) -> Kernel:
    channels, configuration = problem.layer.channels, asdict(tile) | {"unit": target.unit}
    structs = {"L": product_constants(problem, target), "T": configuration}
    if isinstance(tile, tiles.Split):
        source = instantiate("split_conv.cuh", "SplitConv", structs, (32 * tile.warps, 1))
        return Kernel(source, 32 * tile.warps, problem.rows, 16, ceil_div(channels, 32))
    shared = configuration["shared_bytes"] = tile.shared_bytes(problem)
    threads, across = 128 * tile.teams, ceil_div(channels, tile.columns)
    if isinstance(tile, stem.Stem):
        structs = dict(zip("LVT", stem_constants(problem, target, tile), strict=True))
        bands = structs["T"]["bands"] = ceil_div(problem.layer.extent[0], tile.lines)
        source = instantiate("stem_conv.cuh", "StemConv", structs, (threads, tile.blocks_per_sm))
        return Kernel(source, threads, bands, 1, across, shared, tile.blocks_per_sm)
    if isinstance(tile, tiles.Streamed):
        blocks = 1 + tile.paired
        source = instantiate("streamed_conv.cuh", "StreamedConv", structs, (threads, 1), cluster=blocks)
        return Kernel(source, threads, problem.rows, 64 * tile.teams * blocks, across * blocks, shared)
    configuration["slot_bytes"] = problem.tile_bytes if tile.slots else 0
    source = instantiate("resident_conv.cuh", "ResidentConv", structs, (threads, tile.blocks_per_sm))
    return Kernel(source, threads, problem.rows, 64, across, shared, tile.blocks_per_sm)


def weightless(layer: Layer, sole_reader: bool = False) -> Kernel:
    """`sole_reader` says that the inputs are the host's, and that no other layer reads them."""
    height, width = layer.extent
    if layer.op.is_softmax:
        constants = epilogue(layer) | {"input": layer.inputs[0], "logarithm": layer.op is Op.ROW_LOG_SOFTMAX}
        source = instantiate("softmax.cuh", "Softmax", {"L": constants, "T": _TILE}, (_THREADS, 1))
        return Kernel(source, _THREADS, height * width, _THREADS // 32)
    structs = {"L": pointwise_constants(layer, sole_reader), "T": _TILE}
    source = instantiate("pointwise.cuh", "Pointwise", structs, (_THREADS, 1), f"Arguments<{len(layer.inputs)}>")
    octets = 4 * ceil_div(layer.channels, 32) if layer.bits else ceil_div(layer.channels, 8)
    return Kernel(source, _THREADS, height * width * octets, _THREADS)


def pool_bits(layer: Layer, unpooled: Port) -> Kernel:
    assert layer.bits
    constants = {"input": unpooled, "window": layer.pool, "bits": layer.bits, "columns": padded_columns(layer.channels)}
    source = instantiate("pool_bits.cuh", "PoolBits", {"L": constants, "T": _TILE}, (_THREADS, 1))
    return Kernel(source, _THREADS, layer.bits.pixels * layer.bits.depth, _THREADS)


def peak(math: Math, target: Target) -> tuple[Kernel, int]:
    """A kernel that takes a block for each sample, and the operations that the block does."""
    steps, rounds, teams = 8, 32, 4
    constants = {"math": math, "steps": steps, "rounds": rounds}
    source = instantiate("peak.cuh", "Peak", {"L": constants, "T": {"unit": target.unit}}, (128 * teams, 1))
    return Kernel(source, 128 * teams, 1, 1), 2 * teams * 64 * 128 * rounds * steps * (16 if math is Math.HALF else 256)


def product_constants(problem: Problem, target: Target) -> dict[str, object]:
    layer = problem.layer
    return (
        epilogue(layer, problem)
        | _operand_constants(problem, target)
        | {
            "fused_pool": problem.fused_pool,
            "window_rows": problem.window_rows,
            "compact": layer.compact if isinstance(layer, Compacted) else None,
            "compact_reduce": layer.compact_reduce if isinstance(layer, Compacted) else Reduce.MAX,
            "narrow": problem.narrow,
            "integer_sign": problem.integer_sign,
            "interior_y": problem.interiors[0],
            "interior_x": problem.interiors[1],
        }
    )


def stem_constants(problem: Problem, target: Target, tile: stem.Stem) -> list[dict[str, object]]:
    """The layer, the convolution on its staged band, and the configuration."""
    band = stem.paired(problem, tile.lines)
    configuration = asdict(tile) | {
        "margin": stem.margin(problem),
        "origin": stem.origin(problem),
        "stage_steps": ceil_div(band.steps, ceil_div(band.steps, 11)),
        "shared_bytes": tile.shared_bytes(problem),
        "unit": target.unit,
    }
    return [product_constants(problem, target), _operand_constants(band, target), configuration]


def _operand_constants(problem: Problem, target: Target) -> dict[str, object]:
    return {
        "input": problem.input,
        "window": problem.window,
        "math": problem.math_on(target),
        "filter_parts": problem.filter_parts,
        "vector": problem.vector,
        "lanes_along_x": problem.lanes_along_x,
        "run": problem.axes[1],
    }


def pointwise_constants(layer: Layer, sole_reader: bool = False) -> dict[str, object]:
    firsts = itertools.accumulate((port.channels for port in layer.inputs), initial=0)
    sources = [
        Source(port, first, port.channels, layer.window, layer.reduce, sole_reader and layer.window.taps == 1)
        for port, first in zip(layer.inputs, firsts, strict=False)
    ]
    return epilogue(layer) | {"sources": sources}


def epilogue(layer: Layer, problem: Problem | None = None) -> dict[str, object]:
    height, width = layer.extent
    return {
        "channels": layer.channels,
        "columns": padded_columns(layer.channels),
        "height": height,
        "width": width,
        "steps": [*layer.steps, Step.END],
        "shortcut": Source(*layer.shortcut) if layer.shortcut else Source(),
        "values": layer.values,
        "bits": unpooled_bits(layer, problem) or layer.bits,
    }

"""plugins/cuda/kernels/rolling_block.cuh: where a block's tensors lie in shared memory, and how its teams share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bnnrt.core.layers import Array, Encoding, ceil_div, round_up
from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, ProductLayer, product_layer, specialised
from bnnrt.plugins.specialiser.problems import operands
from bnnrt.plugins.specialiser.problems.block import ALIGNMENT, Block
from bnnrt.plugins.specialiser.problems.product import Math, Problem, even_stage, whole_loads
from bnnrt.plugins.specialiser.target import Target

_LEAST_ROWS, _LEAST_TURNS = 64, 3  # of a crew


class Ring(NamedTuple):
    """`Ring` in plugins/cuda/mainloop/rolling.cuh."""

    offset: int = 0
    rows: int = 0
    guard: int = 0


@dataclass(frozen=True)
class RollingLayer(ProductLayer):
    lag: int
    task_tiles: int
    task_columns: int
    slices: int
    stage_slices: int
    input_ring: Ring
    shortcut_ring: Ring
    values_ring: Ring
    bits_ring: Ring
    stores_values: bool
    stores_bits: bool


@dataclass(frozen=True)
class RollingTile:
    crews: int
    teams: int  # of a crew
    band: int
    height: int
    width: int
    margin_y: int
    margin_x: int
    lag: int  # of the last layer
    lead: int  # the rows before a segment that its pool reads
    crew_bytes: int


class Task(NamedTuple):
    tiles: int
    columns: int


class Rolling(NamedTuple):
    """The choices that a block leaves open."""

    crews: int
    teams: int
    band: int

    def task(self, problem: Problem) -> Task:
        """The largest of which every team gets one."""
        channels = problem.layer.channels
        tasks = [Task(tiles, columns) for columns in (64, 32) for tiles in (2, 1)]
        tasks = [task for task in tasks if task.columns < channels + 32 and self.band % (64 * task.tiles) == 0]
        return next((task for task in tasks if self.tasks(task, channels) % self.teams == 0), tasks[-1])

    def tasks(self, task: Task, channels: int) -> int:
        return self.band // (64 * task.tiles) * ceil_div(channels, task.columns)

    def shared_bytes(self, block: Block) -> int:
        constants = sum(_constant_bytes(own.problem, self.task(own.problem).columns) for own in block.members)
        return constants + self.crews * _rings(block, self.band)[2] + 16

    def first_batch(self, block: Block, target: Target) -> int:
        """With fewer turns than this, filling the rings costs more than they save."""
        return ceil_div(_LEAST_TURNS * self.band * self.crews * target.multiprocessors, block.period)

    def constants(self, block: Block, target: Target) -> Array:
        """Words that are copied to shared memory as they are."""
        return np.concatenate(
            [_constants(own.problem, self.task(own.problem).columns, target) for own in block.members]
        )

    def kernel(self, block: Block, target: Target) -> Kernel:
        floats, bits, crew_bytes = _rings(block, self.band)
        tile = RollingTile(*self, *block.extent, *block.margins, block.lags[-1], block.lead, crew_bytes)
        layers = {
            f"Layer{index}": RollingLayer(
                **vars(product_layer(problem, target)),
                lag=block.lags[index],
                task_tiles=self.task(problem).tiles,
                task_columns=self.task(problem).columns,
                slices=problem.slices,
                stage_slices=_stage_slices(problem),
                input_ring=Ring() if input_from is None else bits[input_from],
                shortcut_ring=Ring() if shortcut_from is None else floats[shortcut_from],
                values_ring=floats[index],
                bits_ring=bits[index],
                stores_values=stores_values and not problem.pooled,
                stores_bits=stores_bits,
            )
            for index, (problem, input_from, shortcut_from, stores_values, stores_bits) in enumerate(block.members)
        }
        shape = BlockShape(128 * self.teams * self.crews, target.unit, self.shared_bytes(block))
        grid = Grid(block.period, _LEAST_ROWS * self.crews, persistent=True)
        return specialised("RollingBlock", shape, grid, f"FusedArguments<{len(layers)}>", Tile=tile, **layers)


def fitting(block: Block, target: Target) -> list[Rolling]:
    """Best first."""
    every = [Rolling(2, 2, 256), Rolling(1, 4, 512), Rolling(2, 2, 128), Rolling(1, 4, 256), Rolling(1, 4, 128)]
    return [own for own in every if own.shared_bytes(block) <= target.shared_bytes]


def options(block: Block, target: Target) -> list[Rolling]:
    """The shortest bands beat separate launches only on a stream of float32."""
    wide = any(block.layer(writers[0]).results[0].encoding is Encoding.FLOAT32 for writers, _ in block.streams)
    return [own for own in fitting(block, target) if wide or own.band * own.crews >= 256]


def _stage_slices(problem: Problem) -> int:
    return whole_loads(problem, even_stage(problem, 5 if problem.parts == 1 else 2))


def _constant_bytes(problem: Problem, task_columns: int) -> int:
    layer, columns = problem.layer, round_up(problem.layer.channels, task_columns)
    classes = problem.interiors[0].classes * problem.interiors[1].classes if problem.math is Math.BITS else 0
    rows = 0 if problem.integer_sign else len(layer.table) - 2 * bool(layer.bits)
    return round_up(columns * (problem.column_bytes + 4 * max(1, rows + classes)) + columns // 8, 128)


def _constants(problem: Problem, task_columns: int, target: Target) -> Array:
    layer, columns = problem.layer, round_up(problem.layer.channels, task_columns)
    rows = [] if problem.integer_sign else list(operands.table(layer))
    if layer.op.is_binary:
        rows += list(np.ldexp(operands.offsets(problem, problem.math_on(target)).astype(np.float32), -24))
    parts = [operands.arranged_filters(problem).ravel()[: columns * problem.column_bytes // 4]]
    parts += [row[:columns].view(np.int32) for row in rows]
    words = np.concatenate([*parts, operands.masks(layer)[0, : columns // 32]] if layer.bits else parts)
    return np.pad(words, (0, _constant_bytes(problem, task_columns) // 4 - words.size))


def _rings(block: Block, band: int) -> tuple[Sequence[Ring], Sequence[Ring], int]:
    """Each member's ring of values and of bits, and the bytes that they all take."""
    floats, bits, size = [Ring()] * len(block.members), [Ring()] * len(block.members), 0
    for writers, kept in block.streams:
        ring, values = Ring(size, round_up(band + kept, ALIGNMENT)), block.layer(writers[0]).results[0]
        size += ring.rows * round_up(values.channels, 32) * values.encoding.dtype.itemsize
        floats = [ring if index in writers else own for index, own in enumerate(floats)]
    for writer, kept, span in block.windows:
        guard = span and span + ALIGNMENT
        bits[writer] = ring = Ring(size, round_up(max(band + kept, guard), ALIGNMENT), guard)
        size += round_up((ring.rows + guard) * 4 * block.layer(writer).results[-1].depth + 12, 16)  # see RingGather
    return floats, bits, size

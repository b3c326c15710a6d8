"""Which kernel, with which tile, runs a problem at which batch sizes."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

from bnnrt.layers import Encoding, Layer, Op, ceil_div, round_up
from bnnrt.plugins.specialiser.operands import pools
from bnnrt.plugins.specialiser.problem import Math, Problem
from bnnrt.plugins.specialiser.target import Precision, Target

CHAIN_BATCH = 128  # past it, a launch for each layer is faster
_CHAIN_LAYERS = 8  # the executor's limit on a launch's pointers


@dataclass(frozen=True)
class Resident:
    """The configuration of resident_conv.cuh."""

    columns: int
    teams: int
    stage_steps: int
    waves: int = 1
    blocks_per_sm: int = 1
    overlap: bool = False  # prepare a stage while the one before it multiplies
    lookahead: int = 0  # tiles between a request to the L2 cache and its use
    slots: int = 0  # of a team's ring of input tiles; with none it reads global memory

    def shared_bytes(self, problem: Problem) -> int:
        ring = round_up(self.slots * (problem.tile_bytes + 8), 16) if self.slots else 16
        return self.columns * (problem.column_bytes + 4 * max(1, len(problem.layer.table))) + self.teams * ring + 16


@dataclass(frozen=True)
class Streamed:
    """The configuration of streamed_conv.cuh."""

    columns: int
    teams: int
    stage_steps: int
    slots: int
    paired: bool

    def shared_bytes(self, problem: Problem) -> int:
        return self.slots * (self.columns * 32 * self.stage_steps * problem.filter_parts + 16)


@dataclass(frozen=True)
class Split:
    """The configuration of split_conv.cuh."""

    warps: int
    stage_steps: int


Tile = Resident | Streamed | Split
Choices = list[tuple[int, Tile]]  # with the batch from which each applies, in rising order


def at(choices: Choices, batch: int) -> Tile:
    return next(tile for start, tile in reversed(choices) if start <= batch)


def widths(problem: Problem, target: Target) -> list[int]:
    """The tile widths whose filters fit in shared memory and whose epilogue fits in registers, widest first."""
    widest = problem.columns if problem.narrow or problem.math is not Math.BITS else 64
    return [
        columns
        for columns in (128, 64, 32)
        if columns <= min(widest, problem.columns)
        and Resident(columns, 4, 1).shared_bytes(problem) <= target.shared_bytes
    ]


def whole_loads(problem: Problem, steps: int) -> int:
    """`steps`, rounded up to a whole number of loads."""
    return round_up(steps, ceil_div(problem.vector, problem.step_elements))


def resident(problem: Problem, target: Target, columns: int) -> Resident:
    layer = problem.layer
    longest = 5 if problem.math is Math.BITS and problem.parts == 1 else 3 if problem.parts == 1 else 2
    stage_steps = ceil_div(problem.steps, ceil_div(problem.steps, longest))
    if stage_steps < problem.steps and whole_loads(problem, stage_steps) > stage_steps:
        stage_steps = max(2, stage_steps - 1)
    teams = 3 if columns == 128 or layer.shortcut else 4
    if columns == 128 and layer.shortcut:
        teams = 2
    return Resident(columns, teams, stage_steps, waves(problem, target, columns, teams))


def waves(problem: Problem, target: Target, columns: int, teams: int) -> int:
    """The fewest runs for each team (see schedule.cuh) that leave under a sixteenth of the teams idle."""
    period = problem.rows // gcd(problem.rows, 64)
    workers = teams * max(1, target.multiprocessors // ceil_div(problem.layer.channels, columns))

    def busy(count: int) -> float:
        runs = max(1, count * workers // period) * period
        return runs / round_up(runs, workers)

    return next((count for count in range(1, 9) if busy(count) >= 15 / 16), max(range(1, 9), key=busy))


def can_stage(problem: Problem, target: Target) -> bool:
    return target.sm >= 90 and problem.input.channels_last and problem.input.nbytes % 16 == 0


def streamed(problem: Problem, target: Target) -> Streamed | None:
    if (
        not target.wgmma
        or problem.math is not Math.BITS
        or problem.parts > 1
        or problem.steps % 4
        or problem.columns < 128
    ):
        return None
    return Streamed(256, 2, 4, 7, paired=True) if problem.columns % 256 == 0 else Streamed(128, 3, 4, 8, paired=True)


def split(problem: Problem) -> Split:
    stage_steps = whole_loads(problem, min(ceil_div(problem.steps, 8), 4 if problem.filter_parts == 1 else 1))
    return Split(min(8, ceil_div(problem.steps, stage_steps)), stage_steps)


def choose(problem: Problem, target: Target) -> Choices:
    layer, fitting = problem.layer, widths(problem, target)
    if layer.shortcut and layer.shortcut.port.encoding is Encoding.FLOAT32:
        fitting = [columns for columns in fitting if columns <= 64]
    if 128 in fitting and 64 in fitting and layer.channels % 128 in range(1, 65) and layer.channels < 384:
        fitting.remove(128)
    # Float sums depend on their order, so a float layer keeps to one kernel: any batch gives the same result.
    if not fitting or (problem.math is not Math.BITS and problem.flat):
        return [(1, split(problem))]

    def batch_that_fills(rows: int, columns: int, blocks: int) -> int:
        return ceil_div(blocks * rows, problem.rows * ceil_div(layer.channels, columns))

    sms = target.multiprocessors
    choices: dict[int, Tile] = {1: split(problem)} if problem.math is Math.BITS else {}
    start = batch_that_fills(16, 32, 2 * sms) if choices else 1
    choices[start] = resident(problem, target, fitting[-1])
    choices[max(start, batch_that_fills(64, fitting[0], sms))] = resident(problem, target, fitting[0])
    return list(choices.items())


def chains(layers: Sequence[Layer]) -> list[range]:
    """The runs of layers that are small enough for chain.cuh."""

    def is_small(layer: Layer) -> bool:
        if layer.extent != (1, 1) or layer.channels > 2048 or len(layer.inputs) > 1 or pools(layer):
            return False
        return layer.op is Op.PACK_BITS or (layer.op.is_binary and Problem(layer, Precision.EXACT).column_bytes <= 256)

    runs = (list(run) for small, run in itertools.groupby(range(len(layers)), lambda i: is_small(layers[i])) if small)
    pieces = (run[first : first + _CHAIN_LAYERS] for run in runs for first in range(0, len(run), _CHAIN_LAYERS))
    return [range(piece[0], piece[-1] + 1) for piece in pieces if len(piece) > 1]


def candidates(problem: Problem, target: Target, batch: int) -> list[Tile]:
    return [resident(problem, target, columns) for columns in widths(problem, target)]

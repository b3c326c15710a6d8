"""Which kernel, with which tile, runs a problem at which batch sizes."""

from dataclasses import dataclass, replace
from math import gcd

from bnnrt.layers import ceil_div, round_up
from bnnrt.plugins.specialiser import stem
from bnnrt.plugins.specialiser.problem import Compacted, Math, Problem
from bnnrt.plugins.specialiser.target import Target

_DEEPEST_RESIDENT = 36  # steps: past these, the unrolled loop outgrows the instruction cache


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
    stagger: bool = False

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


Tile = Resident | Streamed | Split | stem.Stem
Choices = list[tuple[int, Tile]]  # with the batch from which each applies, in rising order


def at(choices: Choices, batch: int) -> Tile:
    return next(tile for start, tile in reversed(choices) if start <= batch)


def widths(problem: Problem, target: Target) -> list[int]:
    """The tile widths whose filters fit in shared memory and whose epilogue fits in registers, widest first."""
    widest = 128 if problem.narrow or problem.math is not Math.BITS else 64
    if problem.integer_sign and problem.parts == 1 and target.wgmma and problem.columns % 256 == 0:
        widest = 256
    return [
        columns
        for columns in (256, 128, 64, 32)
        if columns <= min(widest, problem.columns)
        and Resident(columns, 4, 1).shared_bytes(problem) <= target.shared_bytes
    ]


def whole_loads(problem: Problem, steps: int) -> int:
    """`steps`, rounded up to a whole number of loads."""
    return round_up(steps, ceil_div(problem.vector, problem.step_elements))


def resident(problem: Problem, target: Target, columns: int) -> Resident:
    layer, binary = problem.layer, problem.math is Math.BITS and problem.parts == 1
    if columns == 256 or (columns == 128 and layer.shortcut):
        teams = 2
    else:
        teams = 3 if columns == 128 or layer.shortcut or (not binary and problem.steps > 4) else 4
    tile = Resident(columns, teams, _stage_steps(problem, columns), waves(problem, target, columns, teams))
    if layer.shortcut:  # a layer that streams whole images in and out already keeps the memory system full
        streams = layer.values and not isinstance(layer, Compacted) and layer.shortcut.span == layer.channels
        return replace(tile, lookahead=int(not streams or problem.rows % 64 != 0))
    if not problem.input.channels_last and not layer.values and problem.input.nbytes > 1 << 16:
        tile = replace(tile, lookahead=1)
    deep = problem.steps > tile.stage_steps
    tile = replace(tile, overlap=target.wgmma and deep and (columns == 256 or not binary), stagger=columns == 256)
    staged = replace(tile, slots=2)
    worth_staging = binary and deep and columns >= 128 and not problem.flat and target.wgmma
    fits = can_stage(problem, target) and staged.shared_bytes(problem) <= target.shared_bytes
    return staged if worth_staging and fits else tile


def _stage_steps(problem: Problem, columns: int) -> int:
    """Stages of even length, as long as the registers that the sums leave allow."""
    binary = problem.math is Math.BITS and problem.parts == 1
    if not binary:
        longest = 3 if problem.parts == 1 else 2
    elif columns == 256 and problem.steps > 5:
        longest = 4 if problem.flat else 2
    else:
        longest = 8 if problem.flat and columns <= 64 else 5
    steps = ceil_div(problem.steps, ceil_div(problem.steps, longest))
    if steps < problem.steps and whole_loads(problem, steps) > steps:
        return 4 if binary else max(2, steps - 1)
    return steps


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


def streamed(problem: Problem, target: Target, large: bool) -> Streamed | None:
    steps = next((steps for steps in (4, 2) if problem.steps % steps == 0), 0)
    if target.sm < 80 or problem.math is not Math.BITS or problem.parts > 1 or not steps or problem.columns < 128:
        return None
    if not target.wgmma:
        return Streamed(128, 4 if large else 2, steps, 3, paired=False)
    return Streamed(128, 4, steps, 6, paired=True) if large else Streamed(64, 4, steps, 10, paired=False)


def split(problem: Problem, warps: int = 8) -> Split:
    stage_steps = whole_loads(problem, min(ceil_div(problem.steps, warps), 4 if problem.filter_parts == 1 else 1))
    return Split(min(warps, ceil_div(problem.steps, stage_steps)), stage_steps)


def choose(problem: Problem, target: Target) -> Choices:
    if stem.applies(problem):
        return [(1, stem.options(problem, target.shared_bytes)[0])]
    layer, fitting, sms = problem.layer, widths(problem, target), target.multiprocessors
    if (
        layer.shortcut and layer.channels < 512
    ):  # it is bound by memory, and narrow tiles leave registers for more loads
        fitting = [columns for columns in fitting if columns <= 64]
    if layer.channels <= 192 and 64 in fitting and layer.channels % 128 in range(1, 65) and problem.steps < 8:
        fitting = fitting[fitting.index(64) :]

    def batch_that_fills(rows: int, columns: int, blocks: int) -> int:
        return ceil_div(blocks * rows, problem.rows * ceil_div(layer.channels, columns))

    # Float sums depend on their order, so a float layer keeps to one kernel: any batch gives the same result.
    if problem.math is not Math.BITS:
        if not fitting or problem.flat:
            return [(1, split(problem))]
        steps: list[tuple[int, Tile | None]] = [(1, resident(problem, target, fitting[-1]))]
    else:
        steps = [(1, split(problem)), (batch_that_fills(16, 32, 2 * sms), split(problem, 4))]
    if problem.math is Math.BITS and (not fitting or problem.steps > _DEEPEST_RESIDENT):
        small, large = (streamed(problem, target, large) for large in (False, True))
        fallback = resident(problem, target, fitting[0]) if fitting and fitting[0] >= 64 else None
        steps += [
            (batch_that_fills(128, 128, sms // 2), small or fallback),
            (batch_that_fills(256, 128, 2 * sms), large),
        ]
    else:
        steps.append((steps[-1][0], resident(problem, target, fitting[-1])))
        for columns in reversed(fitting[:2]):
            steps.append(
                (batch_that_fills(64, columns, sms * (2 if columns == 256 else 1)), resident(problem, target, columns))
            )
    choices: dict[int, Tile] = {}
    for start, tile in steps:
        if tile and tile not in choices.values():
            choices[max([start, *choices])] = tile
    return list(choices.items())


def candidates(problem: Problem, target: Target, batch: int) -> list[Tile]:
    """What `--tune` times beside the default. All resident tiles sum in one order, so a float layer keeps to those."""
    if stem.applies(problem):
        return [*stem.options(problem, target.shared_bytes)[:4]]
    binary = problem.math is Math.BITS
    if not binary and isinstance(at(choose(problem, target), batch), Split):
        return []
    options: list[Tile | None] = [split(problem), split(problem, 4)] if binary else []
    options += [streamed(problem, target, large) for large in (False, True) if problem.steps >= 16]
    for columns in widths(problem, target)[:3] if problem.steps <= 2 * _DEEPEST_RESIDENT else ():
        usual = resident(problem, target, columns)
        options += [usual, replace(usual, lookahead=1 - usual.lookahead), replace(usual, stagger=not usual.stagger)]
        if problem.steps > usual.stage_steps and target.wgmma:
            options.append(replace(usual, overlap=not usual.overlap))
        if columns < 256:
            teams = 3 if usual.teams != 3 else 2
            options.append(replace(usual, teams=teams, slots=0, waves=waves(problem, target, columns, teams)))
    return [tile for tile in options if tile]

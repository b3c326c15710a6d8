"""plugins/cuda/kernels/resident_conv.cuh, whose filters stay in shared memory, and its default tile at each width."""

from dataclasses import dataclass, replace

from bnnrt.core.expressions import varies
from bnnrt.core.layers import ceil_div, round_up
from bnnrt.plugins.specialiser.kernels import BlockShape, Grid, Kernel, product_layer, specialised
from bnnrt.plugins.specialiser.problems.product import Math, Problem, even_stage, whole_loads
from bnnrt.plugins.specialiser.target import Target

_GENERAL_WAVES = 4


@dataclass(frozen=True)
class ResidentTile:
    columns: int
    teams: int
    stage_slices: int
    waves: int = 1
    blocks_per_sm: int = 1
    overlap: bool = False  # prepare a stage while the one before it multiplies
    lookahead: int = 0  # tiles between a request to the L2 cache and its use
    slots: int = 0  # of a team's ring of input tiles; with none it reads global memory
    stagger: bool = False

    def shared_bytes(self, problem: Problem) -> int:
        ring = round_up(self.slots * (problem.tile_bytes + 8), 16) if self.slots else 16
        return self.columns * (problem.column_bytes + 4 * max(1, len(problem.layer.table))) + self.teams * ring + 16

    def kernel(self, problem: Problem, target: Target) -> Kernel:
        layer = product_layer(problem, target, problem.tile_bytes if self.slots else 0)
        block = BlockShape(128 * self.teams, target.unit, self.shared_bytes(problem), self.blocks_per_sm)
        grid = Grid(problem.rows, 64, ceil_div(layer.channels, self.columns), persistent=True)
        return specialised("ResidentConv", block, grid, Layer=layer, Tile=self)


def widths(problem: Problem, target: Target) -> list[int]:
    """The tile widths whose filters fit in shared memory and whose epilogue fits in registers, widest first."""
    widest = 128 if problem.narrow or problem.math is not Math.BITS else 64
    if problem.integer_sign and problem.parts == 1 and target.wgmma and problem.columns % 256 == 0:
        widest = 256
    allowed = (columns for columns in (256, 128, 64, 32) if columns <= min(widest, problem.columns))
    allowed = (columns for columns in allowed if problem.unrolls(target, columns))
    return [columns for columns in allowed if ResidentTile(columns, 4, 1).shared_bytes(problem) <= target.shared_bytes]


def resident(problem: Problem, target: Target, columns: int) -> ResidentTile:
    teams, stage_slices, lookahead = _teams(problem, columns), _stage_slices(problem, columns), _lookahead(problem)
    tile = ResidentTile(columns, teams, stage_slices, waves(problem, target, columns, teams), lookahead=lookahead)
    pipelined = target.wgmma and problem.slices > stage_slices and not problem.layer.shortcut
    if len(problem.terms()) == 1:  # several each end in a wait
        tile = replace(tile, overlap=pipelined and (columns == 256 or not problem.plain_bits), stagger=columns == 256)
    staged = replace(tile, slots=2)
    worth_staging = problem.plain_bits and not problem.flat and (problem.layer.gate or (pipelined and columns >= 128))
    fits = can_stage(problem, target) and staged.shared_bytes(problem) <= target.shared_bytes
    return staged if worth_staging and fits and not _is_long(problem) else tile


def _is_long(problem: Problem) -> bool:
    """Several deep terms, which two teams take best in long stages."""
    return len(problem.terms()) > 1 and problem.slices > 16


def _teams(problem: Problem, columns: int) -> int:
    """As many as the registers allow. Wide tiles or sums, shortcuts and deep float products each need more of those."""
    if columns == 256 or (columns == 128 and (problem.layer.shortcut or _is_long(problem))):
        return 2
    crowded = (not problem.plain_bits and problem.slices > 4) or (problem.layer.is_few_bit and not problem.narrow)
    crowded |= _is_long(problem)
    return 3 if columns == 128 or problem.layer.shortcut or crowded else 4


def _lookahead(problem: Problem) -> int:
    layer = problem.layer
    if layer.shortcut:  # a layer that streams whole images in and out already keeps the memory system full
        streams = layer.values and not problem.pooled and layer.shortcut.span == layer.channels
        return int(not streams or int(problem.rows) % 64 != 0 or layer.gate is not None)
    return int(not problem.input.channels_last and not layer.values and int(problem.input.nbytes) > 1 << 16)


def _stage_slices(problem: Problem, columns: int) -> int:
    """Stages of even length, as long as the registers that the sums leave allow."""
    if not problem.plain_bits:
        longest = 3 if problem.parts == 1 else 2
    elif columns == 256 and problem.slices > 5:
        longest = 4 if problem.flat else 2 if len(problem.terms()) == 1 else 3
    elif _is_long(problem):
        longest = 6
    else:
        longest = 8 if problem.flat and columns <= 64 else 5
    slices = even_stage(problem, longest)
    if slices < problem.slices and whole_loads(problem, slices) > slices:
        return 4 if problem.plain_bits else max(2, slices - 1)
    return slices


def waves(problem: Problem, target: Target, columns: int, teams: int) -> int:
    """The fewest runs for each team (see tile_scheduler.cuh) that leave under a sixteenth of the teams idle."""
    if varies(period := problem.raster.period):
        return _GENERAL_WAVES
    workers = teams * max(1, target.multiprocessors // ceil_div(problem.layer.channels, columns))

    def busy(count: int) -> float:
        runs = max(1, count * workers // period) * period
        return runs / round_up(runs, workers)

    return next((count for count in range(1, 9) if busy(count) >= 15 / 16), max(range(1, 9), key=busy))


def can_stage(problem: Problem, target: Target) -> bool:
    """A slot holds whole lines, so it needs to know their length."""
    return (
        target.sm >= 90
        and not problem.layer.is_general
        and problem.input.channels_last
        and problem.input.nbytes % 16 == 0
    )

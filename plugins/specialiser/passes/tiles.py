"""Which kernel, with which tile, runs a product at which batch sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from bnnrt.core.expressions import maximum
from bnnrt.core.layers import Layer, ceil_div
from bnnrt.plugins.specialiser.kernels import halo_conv, stem_conv, swept_stem
from bnnrt.plugins.specialiser.kernels.resident_conv import resident, waves, widths
from bnnrt.plugins.specialiser.kernels.split_conv import SplitTile, split
from bnnrt.plugins.specialiser.kernels.streamed_conv import streamed
from bnnrt.plugins.specialiser.problems.product import Math, Problem
from bnnrt.plugins.specialiser.schedule import Choices, Group, Schedule, Tile
from bnnrt.plugins.specialiser.target import Target

_DEEPEST_RESIDENT = 36  # slices: past these, the unrolled loop outgrows the instruction cache

Chooser = Callable[[Problem, Target], Choices]


def choose_tiles(schedule: Schedule, choose: Chooser) -> Schedule:
    def tiled(group: Group) -> Group:
        if group.family not in ("product", "pooled_stem"):
            return replace(group, fallback=tuple(map(tiled, group.fallback)))
        problem = schedule.problem(group.calls[0])
        pick = choose if group.family == "product" else partial(_under_pool, group.calls[1].layer)
        return replace(group, tiles={target: pick(problem, target) for target in schedule.targets})

    return replace(schedule, groups=list(map(tiled, schedule.groups)))


def at(choices: Choices, batch: int) -> Tile:
    return next(tile for start, tile in reversed(choices) if start <= batch)


def choose(problem: Problem, target: Target) -> Choices:
    """Each tile takes over at the batch that has enough of its blocks to fill the GPU."""
    if stem_conv.applies(problem):
        return [(1, stem_conv.options(problem, target.shared_bytes)[0])]
    if halo_conv.applies(problem, target):
        return [*halo_conv.defaults(problem, target)]
    fitting = _good_widths(problem, target)
    if problem.math is not Math.BITS:  # float sums depend on their order, so one kernel serves every batch
        stays_resident = fitting and not problem.flat
        return _rising(_residents(problem, target, fitting, 1)) if stays_resident else [(1, split(problem))]
    deep = not fitting or problem.slices > _DEEPEST_RESIDENT
    start = _batch_that_fills(problem, 16, 32, 2 * target.multiprocessors)
    return _rising([(1, split(problem)), *(_deep if deep else _residents)(problem, target, fitting, start)])


def _good_widths(problem: Problem, target: Target) -> list[int]:
    layer, fitting = problem.layer, widths(problem, target)
    bound_by_memory = layer.shortcut and layer.channels < 512  # narrow tiles leave registers for more loads
    half_empty = layer.channels <= 192 and layer.channels % 128 in range(1, 65) and problem.slices < 8
    return [columns for columns in fitting if columns <= 64] if bound_by_memory or half_empty else fitting


def _residents(problem: Problem, target: Target, fitting: list[int], start: int) -> Choices:
    """The narrowest tile, and then the two widest."""
    choices: Choices = [(start, resident(problem, target, fitting[-1]))]
    for columns in reversed(fitting[:2]):
        blocks = target.multiprocessors * (2 if columns == 256 else 1)
        choices.append((_batch_that_fills(problem, 64, columns, blocks), resident(problem, target, columns)))
    return choices


def _deep(problem: Problem, target: Target, fitting: list[int], start: int) -> Choices:
    """K split among fewer warps, and then streamed filters."""
    small, large = (streamed(problem, target, large) for large in (False, True))
    middle = small or (resident(problem, target, fitting[0]) if fitting and fitting[0] >= 64 else None)
    choices: Choices = [(start, split(problem, 4))]
    if middle:
        choices.append((_batch_that_fills(problem, 128, 128, target.multiprocessors // 2), middle))
    if large:
        choices.append((_batch_that_fills(problem, 256, 128, 2 * target.multiprocessors), large))
    return choices


def _under_pool(pool: Layer, problem: Problem, target: Target) -> Choices:
    """A band is one pooled line, until there are tall ones for half the GPU. Large batches keep the filters in
    registers."""
    tall = stem_conv.options(problem, target.shared_bytes, pooled=True)[0]
    bands = ceil_div(problem.layer.extent[0], tall.lines - 1) * ceil_div(problem.layer.channels, tall.columns)
    swept = [(own.first_batch(problem, pool, target), own) for own in swept_stem.options(problem, pool, target)[:1]]
    held = [(ceil_div(8 * target.multiprocessors, bands), own)] if (own := stem_conv.holding(problem, target)) else []
    return _rising([(1, replace(tall, lines=3)), (ceil_div(target.multiprocessors // 2, bands), tall), *swept, *held])


def _batch_that_fills(problem: Problem, rows: int, columns: int, blocks: int) -> int:
    return ceil_div(blocks * rows, problem.rows * ceil_div(problem.layer.channels, columns))


def _rising(choices: Choices) -> Choices:
    """Without repeats. A tile that would start no later than the one before it takes that one's place."""
    rising: dict[int, Tile] = {}
    for start, tile in choices:
        if tile not in rising.values():
            rising[maximum(start, *list(rising)[-1:])] = tile
    return list(rising.items())


def candidates(problem: Problem, target: Target, batch: int) -> list[Tile]:
    """What `--tune` times beside the default. All resident tiles sum in one order, so a float layer keeps to those."""
    if stem_conv.applies(problem):
        return [*stem_conv.options(problem, target.shared_bytes)[:4]]
    if halo_conv.applies(problem, target):
        return [*halo_conv.options(problem, target)]
    binary = problem.math is Math.BITS
    if not binary and isinstance(at(choose(problem, target), batch), SplitTile):
        return []
    options: list[Tile | None] = [split(problem), split(problem, 4)] if binary else []
    options += [streamed(problem, target, large) for large in (False, True) if problem.slices >= 16]
    for columns in widths(problem, target)[:3] if problem.slices <= 2 * _DEEPEST_RESIDENT else ():
        usual = resident(problem, target, columns)
        options += [usual, replace(usual, lookahead=1 - usual.lookahead), replace(usual, stagger=not usual.stagger)]
        if problem.slices > usual.stage_slices and target.wgmma:
            options.append(replace(usual, overlap=not usual.overlap))
        if columns < 256:
            teams = 3 if usual.teams != 3 else 2
            options.append(replace(usual, teams=teams, slots=0, waves=waves(problem, target, columns, teams)))
    return [tile for tile in options if tile]

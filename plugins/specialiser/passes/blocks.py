"""Layers of one size that pass on a residual stream share a launch, which keeps that stream and their bits on chip."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import takewhile
from typing import NamedTuple

from bnnrt.core.expressions import varies
from bnnrt.core.layers import round_up
from bnnrt.plugins.specialiser.kernels import MAX_LAYERS, halo_conv, rolling_plans, stem_conv
from bnnrt.plugins.specialiser.kernels.resident_conv import widths
from bnnrt.plugins.specialiser.kernels.rolling_block import Rolling
from bnnrt.plugins.specialiser.problems.block import LARGEST_IMAGE
from bnnrt.plugins.specialiser.problems.operands import pools
from bnnrt.plugins.specialiser.program import NULL
from bnnrt.plugins.specialiser.schedule import Group, Schedule
from bnnrt.plugins.specialiser.target import Target

_LARGEST_SPARE = 1 << 20  # bytes of a sample
_WHY = "the residual stream is read only at its own pixel, and stays on chip"


class _Candidate(NamedTuple):
    members: Sequence[Group]
    rolling: Mapping[Target, Rolling]
    saving: float  # cycles a sample, on the target where that is least
    widest: int


def fuse_blocks(schedule: Schedule) -> Schedule:
    """Chooses the blocks that save the most time together, working back from the last layer."""
    groups = schedule.groups
    best: dict[int, tuple[float, tuple[_Candidate, ...]]] = {len(groups): (0, ())}  # from each group on
    for first in reversed(range(len(groups))):
        run = list(takewhile(partial(_may_join, schedule, groups[first]), groups[first : first + MAX_LAYERS]))
        best[first] = best[first + 1]
        for count in range(2, len(run) + 1):
            candidate, (later, chosen) = _candidate(schedule, run[:count]), best[first + count]
            if candidate and candidate.saving + later > best[first][0]:
                best[first] = candidate.saving + later, (candidate, *chosen)
    return reduce(_fused, best[0][1], schedule)


def _fused(schedule: Schedule, candidate: _Candidate) -> Schedule:
    """Small batches keep the layers' own kernels, unless their tensors would swell the workspace at every batch.

    A general block has room for the likely width. A second one takes twice that, and the layers' own kernels the rest.
    """
    members, calls = candidate.members, tuple(group.calls[0] for group in candidate.members)
    inner, fallback = {key for call in calls for key in call.results} - schedule.boundary(calls), tuple(members)
    group = Group(calls, "block", rolling=candidate.rolling, why=_WHY, widest=candidate.widest)
    wider = _candidate(schedule, members, 2) if 0 < candidate.widest < LARGEST_IMAGE else None
    if wider and wider.saving > 0:
        fallback = (replace(group, rolling=wider.rolling, widest=wider.widest, fallback=fallback),)
    if calls[0].layer.is_general or all(schedule.tensors[key].layout.nbytes <= _LARGEST_SPARE for key in inner):
        return schedule.replacing(members, replace(group, fallback=fallback))
    for key in inner:
        schedule = schedule.storing(key, schedule.tensors[key]._replace(home=NULL))
    return schedule.replacing(members, group)


def _may_join(schedule: Schedule, first: Group, group: Group) -> bool:
    """Single pixels are left for a chain. A layer that stages halos sums in another order than a block would, and a
    gate needs all of an image before any of it."""
    layer, extent = group.calls[0].layer, first.calls[0].layer.extent
    if group.family != "product" or pools(layer) or layer.gate:
        return False
    if not schedule.are_equal(layer.extent, extent) or varies(*layer.extent) != varies(*extent):
        return False
    problem = schedule.problem(group.calls[0])
    resident = layer.op.is_binary or all(
        widths(problem, target) and not halo_conv.applies(problem, target) for target in schedule.targets
    )
    return layer.extent != (1, 1) and resident and not problem.flat and not stem_conv.applies(problem)


def _candidate(schedule: Schedule, members: Sequence[Group], times_likely: int = 1) -> _Candidate | None:
    block = schedule.block(calls := [group.calls[0] for group in members])
    if varies(width := block.extent[1]):
        block = replace(block, widest=times_likely * round_up(int(width), 2) if block.keeps_lines else LARGEST_IMAGE)
    if not block.is_possible:
        return None
    layouts = [layout for target in schedule.targets if (layout := rolling_plans.best(block, target))]
    if len(layouts) < len(schedule.targets):
        return None
    problems = list(map(schedule.problem, calls))
    saving = min(
        sum(rolling_plans.cycles_apart(problem, own.target) for problem in problems) - rolling_plans.cycles(own)
        for own in layouts
    )
    return _Candidate(members, {own.target: own.rolling for own in layouts}, saving, block.widest)

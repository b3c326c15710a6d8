"""Layers of one size that pass on a residual stream share a launch, which keeps that stream and their bits on chip."""

from collections.abc import Sequence
from dataclasses import replace

from bnnrt.plugins.specialiser.kernels import MAX_LAYERS, rolling_plans, stem_conv
from bnnrt.plugins.specialiser.kernels.resident_conv import widths
from bnnrt.plugins.specialiser.problems.operands import pools
from bnnrt.plugins.specialiser.program import NULL
from bnnrt.plugins.specialiser.schedule import Group, Schedule

_LARGEST_SPARE = 1 << 20  # bytes of a sample


def fuse_blocks(schedule: Schedule) -> Schedule:
    groups, first = list(schedule.groups), 0
    while first < len(groups):
        candidates = (groups[first : first + count] for count in range(MAX_LAYERS, 1, -1))
        members = next((own for own in candidates if len(own) > 1 and _fits(schedule, own)), None)
        first += len(members) if members else 1
        schedule = _fused(schedule, members) if members else schedule
    return schedule


def _fused(schedule: Schedule, members: Sequence[Group]) -> Schedule:
    """Small batches keep the layers' own kernels, unless their tensors would swell the workspace at every batch."""
    calls = tuple(group.calls[0] for group in members)
    inner = {key for call in calls for key in call.results} - schedule.boundary(calls)
    group = Group(calls, "block", why="the residual stream is read only at its own pixel, and stays on chip")
    if all(schedule.tensors[key].layout.nbytes <= _LARGEST_SPARE for key in inner):
        return schedule.replacing(members, replace(group, fallback=tuple(members)))
    for key in inner:
        schedule = schedule.storing(key, schedule.tensors[key]._replace(home=NULL))
    return schedule.replacing(members, group)


def _fits(schedule: Schedule, members: Sequence[Group]) -> bool:
    if any(group.family != "product" or pools(group.calls[0].layer) for group in members):
        return False
    calls = [group.calls[0] for group in members]
    if calls[0].layer.extent == (1, 1):  # single pixels are left for a chain
        return False
    problems = list(map(schedule.problem, calls))
    if any(own.flat or own.layer.extent != calls[0].layer.extent or stem_conv.applies(own) for own in problems):
        return False
    if not all(widths(own, target) for own in problems for target in schedule.targets):
        return False
    block = schedule.block(calls)
    return block.is_possible and all(rolling_plans.options(block, target) for target in schedule.targets)

"""Gives each tensor in the workspace its place.

A layer's results live from its first launch, and its operands to its last. A fused kernel's blocks pass through its
layers each at its own pace, so nothing is freed on the way.
"""

from dataclasses import replace
from itertools import groupby

from bnnrt.plugins.specialiser.kernels.winograd import multiplies_in_place, transforms_in_place
from bnnrt.plugins.specialiser.memory import Workspace
from bnnrt.plugins.specialiser.problems.winograd import Winograd
from bnnrt.plugins.specialiser.program import NULL, Space
from bnnrt.plugins.specialiser.schedule import Group, Schedule, scratch


def place_memory(schedule: Schedule) -> Schedule:
    workspace, tensors = Workspace(), dict(schedule.tensors)
    last_use = {key: call.results[0] for call in schedule.calls for key in (*call.results, *call.operands)}
    for _, launches in groupby(schedule.groups, lambda group: group.calls[0].results[0]):
        groups = list(launches)
        calls = groups[0].calls
        unpooled = [scratch(calls[0], "unpooled")] if groups[-1].family == "pool_bits" else []
        for key in (*(key for call in calls for key in call.results), *unpooled):
            if tensors[key].home.space is Space.WORKSPACE:
                tensors[key] = tensors[key]._replace(home=workspace.take(tensors[key].layout.nbytes))
        for group in groups:
            old, new, in_place = group.domain_in, group.domain_out, _works_in_place(schedule, group)
            before = tensors[old].home if old else NULL
            if new:
                home = before if in_place else workspace.exchange(before, tensors[new].layout.nbytes)
                tensors[new] = tensors[new]._replace(home=home)
            else:
                workspace.release(before)
        done = {call.results[0] for call in calls}
        for key in (*unpooled, *(key for key, user in last_use.items() if user in done)):
            workspace.release(tensors[key].home)
    return replace(schedule, tensors=tensors, workspace_per_sample=workspace.peak)


def _works_in_place(schedule: Schedule, group: Group) -> bool:
    """That halves the memory that a tower goes round, so that more of it stays in the L2 cache."""
    first, last = (Winograd(group.calls[end].layer, schedule.precision) for end in (0, -1))
    if group.family == "multiply":
        return all(multiplies_in_place(first, target) for target in schedule.targets)
    joins = bool(group.domain_in and group.domain_out)
    return joins and all(transforms_in_place(first, last, target) for target in schedule.targets)

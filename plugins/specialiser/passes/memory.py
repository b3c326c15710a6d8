"""Gives each tensor in the workspace its place.

A layer's results live from its first launch, and its operands to its last. A fused kernel's blocks pass through its
layers each at its own pace, so nothing that it touches is freed on the way. A layer that is the last to read its
shortcut, or a norm its input, writes over it, which halves the memory that a residual stream goes round.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import groupby

from bnnrt.core.layers import UNIT_WINDOW
from bnnrt.plugins.specialiser.kernels.winograd import multiplies_in_place, transforms_in_place
from bnnrt.plugins.specialiser.memory import Bins, Workspace
from bnnrt.plugins.specialiser.problems.winograd import Winograd
from bnnrt.plugins.specialiser.program import NULL, Space
from bnnrt.plugins.specialiser.schedule import Call, Group, Schedule, scratch


def place_memory(schedule: Schedule) -> Schedule:
    placer = _Placer(schedule)
    for _, launches in groupby(schedule.groups, lambda group: group.calls[0].results[0]):
        placer.place(list(launches))
    tensors = {key: own._replace(home=placer.workspace.address(own.home)) for key, own in placer.tensors.items()}
    return replace(schedule, tensors=tensors, workspace_per_sample=placer.workspace.peak)


class _Placer:
    def __init__(self, schedule: Schedule) -> None:
        self.workspace = Bins() if any(call.layer.is_general for call in schedule.calls) else Workspace()
        self.tensors, self._schedule = dict(schedule.tensors), schedule
        self._last_use = {key: call.results[0] for call in schedule.calls for key in (*call.results, *call.operands)}
        self._live: set[Hashable] = set()

    def place(self, groups: list[Group]) -> None:
        """The launches that begin with one layer."""
        calls = groups[-1].calls if groups[0].family == "range" else groups[0].calls
        results, dying = [key for call in calls for key in call.results], self._dying(calls)
        unpooled = [scratch(calls[0], "unpooled")] if groups[-1].family == "pool_bits" else []
        if groups[0].family == "block":  # only its fallback stores the inner tensors, one layer after another
            inner = {key for key in results if key in dying and self._schedule.readers(key)}
            self._take(key for key in results if key not in inner)
            for call in calls:
                self._take_results(call, inner)
                self._release(self._dying([call]))  # operands too, since only inner tensors are left to place
        elif groups[0].family == "product" or calls[0].layer.norm:
            self._take_results(calls[0], dying)
        self._take((*(key for key in results if groups[0].family != "block"), *unpooled))
        for group in groups:
            self._pass_on(group)
        self._release((*unpooled, *dying))

    def _dying(self, calls: Iterable[Call]) -> list[Hashable]:
        done = {call.results[0] for call in calls}
        return [key for key, user in self._last_use.items() if user in done]

    def _take(self, keys: Iterable[Hashable]) -> None:
        for key in keys:
            if key not in self._live and (tensor := self.tensors[key]).home.space is Space.WORKSPACE:
                self.tensors[key] = tensor._replace(home=self.workspace.take(tensor.layout.nbytes))
                self._live.add(key)

    def _release(self, keys: Iterable[Hashable]) -> None:
        for key in self._live.intersection(keys):
            self.workspace.release(self.tensors[key].home)
            self._live.remove(key)

    def _take_results(self, call: Call, spare: Iterable[Hashable]) -> None:
        """The values take the last operand's place, if it is `spare`: each thread writes just what it has read."""
        layer, (*inputs, old), (new, *_) = call
        tensor = self.tensors[new]
        alike = layer.shortcut and layer.shortcut[:4] == (tensor.layout, 0, layer.channels, UNIT_WINDOW)
        alike = alike or (layer.norm and layer.operands == (tensor.layout,))
        dead = old in self._live and old in spare and old not in inputs and self._last_use[old] == new
        if alike and dead and new not in self._live and tensor.home.space is Space.WORKSPACE:
            self.tensors[new] = tensor._replace(home=self.tensors[old].home)
            self._live ^= {old, new}
        self._take(call.results)

    def _pass_on(self, group: Group) -> None:
        old, new = group.domain_in, group.domain_out
        before = self.tensors[old].home if old else NULL
        if not new:
            return self.workspace.release(before)
        size = self.tensors[new].layout.nbytes
        home = before if _works_in_place(self._schedule, group) else self.workspace.exchange(before, size)
        self.tensors[new] = self.tensors[new]._replace(home=home)


def _works_in_place(schedule: Schedule, group: Group) -> bool:
    """That halves the memory that a tower goes round, so that more of it stays in the L2 cache."""
    first, last = (Winograd(group.calls[end].layer, schedule.precision) for end in (0, -1))
    if group.family == "multiply":
        return all(multiplies_in_place(first, target) for target in schedule.targets)
    joins = bool(group.domain_in and group.domain_out)
    return joins and all(transforms_in_place(first, last, target) for target in schedule.targets)

"""Small fully connected layers in a row share one launch, on the GPUs and at the batches where that pays."""

from itertools import groupby

from bnnrt.core.layers import Op
from bnnrt.plugins.specialiser.kernels import MAX_LAYERS
from bnnrt.plugins.specialiser.kernels.pointwise import pools_image
from bnnrt.plugins.specialiser.kernels.split_conv import SPLIT_BATCHES
from bnnrt.plugins.specialiser.problems.operands import pools
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.schedule import Group, Schedule

_WHY = "small layers share a launch from sm_90, at batches {} to {}; elsewhere, each has its own".format(*SPLIT_BATCHES)


def chain_small_layers(schedule: Schedule) -> Schedule:
    stretches = groupby(schedule.groups, lambda group: _is_small(schedule.problem(group.calls[0])))
    for stretch in [tuple(groups) for small, groups in stretches if small]:
        for first in range(0, len(stretch) - 1, MAX_LAYERS):  # a last layer by itself is no chain
            links = stretch[first : first + MAX_LAYERS]
            chain = Group(tuple(link.calls[0] for link in links), "chain", fallback=links, why=_WHY)
            schedule = schedule.replacing(links, chain)
    return schedule


def _is_small(problem: Problem) -> bool:
    layer = problem.layer
    if layer.extent != (1, 1) or layer.channels > 2048 or len(layer.inputs) > 1 or pools(layer) or pools_image(layer):
        return False
    return layer.op is Op.PACK_BITS or (layer.op.is_binary and problem.column_bytes <= 256)

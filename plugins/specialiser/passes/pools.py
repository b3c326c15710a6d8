"""A strided first layer takes the 3×3 max-pool after it, and its own result is never stored."""

from dataclasses import replace
from itertools import pairwise

from bnnrt.core.expressions import varies
from bnnrt.core.layers import Layer, Op, Reduce
from bnnrt.plugins.specialiser.kernels import stem_conv
from bnnrt.plugins.specialiser.problems.operands import pools
from bnnrt.plugins.specialiser.problems.product import Problem
from bnnrt.plugins.specialiser.program import NULL
from bnnrt.plugins.specialiser.schedule import Schedule


def fuse_pools(schedule: Schedule) -> Schedule:
    for first, second in pairwise(schedule.groups):
        stem, pool = first.calls[0], second.calls[0]
        image = stem.results[0]
        if pool.operands[0] == image and _suits(schedule.problem(stem), pool.layer) and schedule.is_private(image):
            why = "only the 3x3 max-pool reads the first layer's values"
            both = replace(first, calls=(stem, pool), family="pooled_stem", why=why)
            schedule = schedule.replacing([first, second], both)
            schedule = schedule.storing(image, schedule.tensors[image]._replace(home=NULL))
    return schedule


def _suits(stem: Problem, pool: Layer) -> bool:
    layer = stem.layer
    if layer.op is not Op.DIRECT_CONV or stem.pooled or layer.bits or layer.shortcut or pools(pool):
        return False
    if layer.gate or pool.gate or pool.picks:
        return False
    largest = pool.op is Op.POINTWISE and pool.reduce is Reduce.MAX and pool.inputs == (layer.values,)
    return (
        largest
        and not varies(*pool.window.y, *pool.window.x)
        and all(slide[:3] == (3, 2, 1) for slide in pool.window)
        and stem_conv.applies(stem)
    )

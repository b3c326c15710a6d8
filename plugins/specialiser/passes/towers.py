"""One F(4×4) layer's output transform is also the next one's input transform, so a tower stays in Winograd's domain."""

from dataclasses import replace
from itertools import pairwise

from bnnrt.plugins.specialiser.kernels.winograd import stays_in_domain
from bnnrt.plugins.specialiser.program import NULL
from bnnrt.plugins.specialiser.schedule import Schedule


def fuse_transforms(schedule: Schedule) -> Schedule:
    for leaving, entering in pairwise(group for group in schedule.groups if group.family != "pool_bits"):
        ending, beginning = leaving.calls[0], entering.calls[0]
        image = ending.results[0]
        if beginning.operands[0] == image and stays_in_domain(ending.layer, beginning.layer):
            why = "one F(4x4) layer reads the other's values"
            both = replace(leaving, calls=(ending, beginning), domain_out=entering.domain_out, why=why)
            schedule = schedule.replacing([leaving, entering], both)
            if schedule.is_private(image):
                schedule = schedule.storing(image, schedule.tensors[image]._replace(home=NULL))
    return schedule
